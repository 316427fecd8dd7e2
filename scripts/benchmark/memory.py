"""What recomputation saves, and whether memory stays flat. The status is 1 if a goal is missed."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import ortgrad
from models.architecture import Architecture
from models.zoo import ARCHITECTURES, MASK, token_ids, transformer
from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, report
from scripts.benchmark.measure import elsewhere
from scripts.benchmark.workloads import WORKLOADS

TWELVE_LAYERS = transformer(
    "BertForSequenceClassification",
    token_ids(1000),
    MASK,
    vocab_size=1000,
    hidden_size=384,
    intermediate_size=1536,
    num_hidden_layers=12,
    num_attention_heads=12,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def labelled(network: Architecture, rows: int, length: int, seed: int = 0) -> dict:
    target = np.random.default_rng(seed).integers(2, size=rows)
    return {**network.inputs(rows, length, seed), "target": target}


def activations_and_seconds(model: Path, recompute: str | None) -> tuple[float, float]:
    """The runtime keeps its peak, so activations are what a large batch adds to a tiny one."""
    trainer = ortgrad.Trainer(model, recompute=recompute, device="cpu", threads=THREADS)
    trainer.step(labelled(TWELVE_LAYERS, 1, 2))
    before, seconds = resident_mb(), []
    for seed in range(6):
        batch, start = labelled(TWELVE_LAYERS, 16, 64, seed), time.perf_counter()
        trainer.step(batch)
        seconds.append(time.perf_counter() - start)
    return resident_mb() - before, min(seconds)


def recomputation() -> Iterator[Figure]:
    model = TWELVE_LAYERS.export()
    (full, fast), (less, slow) = (
        elsewhere(activations_and_seconds, model, recompute) for recompute in (None, "auto")
    )
    what = f"Activations recomputed ({less:.0f} MB), over kept ({full:.0f} MB)"
    yield Figure(what, less / full, most=0.5)
    yield Figure(f"Step recomputed ({slow:.2f} s), over kept ({fast:.2f} s)", slow / fast, most=1.4)


def growth(network: Architecture, model: Path, most_rows: int, target_per_token: bool) -> float:
    """Resident memory after 1,000 steps over that after 100, with batches of many shapes."""
    trainer, rng, marks = ortgrad.Trainer(model, device="cpu"), np.random.default_rng(0), []
    for step in range(1000):
        rows, length = (most_rows, 16) if step == 0 else map(int, rng.integers(1, (most_rows, 16)))
        batch = labelled(network, rows, length, step)
        trainer.step(batch | {"target": batch["input_ids"]} if target_per_token else batch)
        if step in (99, 999):
            marks.append(resident_mb())
    return marks[1] / marks[0]


def flat() -> Iterator[Figure]:
    for name, network, rows, per_token in (
        ("the large MLP", WORKLOADS["mlp-large"].architecture, 256, False),
        ("a small GPT-2", ARCHITECTURES["gpt2"], 64, True),
    ):
        ratio = elsewhere(growth, network, network.export(), rows, per_token)
        yield Figure(f"Memory of {name} after 1,000 steps, over that after 100", ratio, most=1.02)


if __name__ == "__main__":
    raise SystemExit(report(__doc__, recomputation, flat))
