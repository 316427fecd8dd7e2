"""What the fine-tuning examples share: running a command, and judging a file without ortgrad."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Rows = Sequence[tuple[Any, str]]
"""Examples with their labels."""
Reader = Callable[[onnxruntime.InferenceSession, list[Any]], np.ndarray]
"""Runs a model on some examples, and gives a vector for each."""


def options(description: str | None, data: str) -> argparse.ArgumentParser:
    """The options of an example whose own `data` can be replaced by the user's."""
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Any other option goes to `ortgrad train`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--folder", type=Path, default=Path("out"), help="where files are written")
    parser.add_argument(
        "--data", type=Path, nargs=2, metavar=("TRAIN", "HELD_OUT"), help=f"your own {data}"
    )
    return parser


def ortgrad(*words: object) -> None:
    """Show a command, and run it."""
    command = ["ortgrad", *map(str, words)]
    print("$", shlex.join(command), flush=True)
    if status := subprocess.run([sys.executable, "-m", *command]).returncode:
        sys.exit(status)


def flags(**values: object) -> list[object]:
    """`batch_size=8` as `--batch-size 8`."""
    return list(chain(*((f"--{name.replace('_', '-')}", x) for name, x in values.items())))


def plain_session(model: Path) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # shares the cores
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def accuracies(
    original: Path, trained: Path, features: Reader, logits: Reader, train: Rows, held_out: Rows
) -> tuple[float, float]:
    """The held-out accuracy before and after a model got a new head.

    An untrained head only guesses. The fair "before" is what the original file does as it is: an
    example gets the class whose mean output, over the training set, is nearest in angle to its own.
    """

    def run(session: onnxruntime.InferenceSession, read: Reader, rows: Rows) -> np.ndarray:
        batches = (rows[start : start + 32] for start in range(0, len(rows), 32))
        return np.concatenate([read(session, [x for x, _ in batch]) for batch in batches])

    def accuracy(scores: np.ndarray) -> float:
        return float(np.mean(classes[scores.argmax(axis=1)] == [label for _, label in held_out]))

    session = plain_session(trained)
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["ortgrad.classes"]))
    after = accuracy(run(session, logits, held_out))

    session = plain_session(original)
    known, labels = run(session, features, train), np.array([label for _, label in train])
    means = np.array([known[labels == name].mean(axis=0) for name in classes])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    return report(accuracy(run(session, features, held_out) @ means.T), after, len(held_out))


def report(before: float, after: float, rows: int) -> tuple[float, float]:
    print(f"Accuracy on {rows} held-out examples: {before:.1%} before, {after:.1%} after")
    return before, after
