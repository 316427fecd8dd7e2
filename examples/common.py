"""What the fine-tuning examples share: running a command, and evaluating a file without ortgrad."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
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


def result_of(*words: object) -> dict[str, Any]:
    """Show a command, and give what it prints with `--json`."""
    command = ["ortgrad", *map(str, words), "--json"]
    print("$", shlex.join(command), flush=True)
    done = subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def flags(**values: object) -> list[object]:
    """`batch_size=8` as `--batch-size 8`, and `qat=True` as `--qat`."""
    pairs = ((f"--{name.replace('_', '-')}", x) for name, x in values.items())
    return [word for word in chain(*pairs) if word is not True]


def write_json_lines(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def token_inputs(encodings: Sequence[Any]) -> dict[str, np.ndarray]:
    """What BERT takes, from a padded batch of a `tokenizers.Tokenizer`."""
    rows = [(x.ids, x.attention_mask, x.type_ids) for x in encodings]
    ids, mask, types = np.array(rows, np.int64).transpose(1, 0, 2)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def embedded(session: onnxruntime.InferenceSession, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Each text's mean token embedding, normalised."""
    sums = np.einsum("btf,bt->bf", session.run(None, inputs)[0], inputs["attention_mask"])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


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
    classes = classes_of(session)
    after = accuracy(run(session, logits, held_out))

    session = plain_session(original)
    means = class_means(run(session, features, train), [label for _, label in train], classes)
    return report(accuracy(run(session, features, held_out) @ means.T), after, len(held_out))


def classes_of(session: onnxruntime.InferenceSession) -> np.ndarray:
    return np.array(json.loads(session.get_modelmeta().custom_metadata_map["ortgrad.classes"]))


def class_means(vectors: np.ndarray, labels: Sequence[str], classes: np.ndarray) -> np.ndarray:
    means = np.array([vectors[np.array(labels) == name].mean(axis=0) for name in classes])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def report(before: float, after: float, rows: int, figure: str = "Accuracy") -> tuple[float, float]:
    print(f"{figure} on {rows} held-out examples: {before:.1%} before, {after:.1%} after")
    return before, after
