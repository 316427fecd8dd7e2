"""Metrics that are a mean over rows, or that rank them."""

import math
from dataclasses import dataclass

import numpy as np

from gradient_builders.core import Array
from ortgrad.arguments import check_count
from ortgrad.losses.objective import IGNORED
from ortgrad.metrics.base import Metric, Scored


class _Mean(Metric):
    """`collect` gives a sum and its count."""

    def compute(self, table: Array) -> float:
        total, count = table.sum(0)
        return float(total / count) if count else math.nan


class Accuracy(_Mean):
    """The share of rows whose class is chosen, or of independent logits on the right side of 0."""

    default_name = "accuracy"

    def collect(self, batch: Scored) -> Array:
        if batch.has_classes:
            return _summed(batch.scores.argmax(1) == batch.target)
        return _summed((batch.logits > 0) == batch.truth())


@dataclass(frozen=True)
class TopK(_Mean):
    """The share of rows whose class is among the `k` highest. Its name is "top5", for 5."""

    k: int = 5

    needs = "classes"

    def __post_init__(self) -> None:
        check_count("k", self.k)
        object.__setattr__(self, "name", self.name or f"top{self.k}")

    def collect(self, batch: Scored) -> Array:
        # A tie or a NaN counts against it.
        return _summed((~(batch.scores < _own(batch.scores, batch))).sum(1) <= self.k)


class Perplexity(_Mean):
    """e to the mean cross entropy of a token, without smoothing or class weights."""

    default_name = "perplexity"
    needs = "classes"
    higher_is_better = False

    def collect(self, batch: Scored) -> Array:
        logits = batch.logits
        top = logits.max(1, keepdims=True)
        total = np.exp(logits - top).sum(1, np.float64, keepdims=True)
        return _summed(np.log(total) + (top - _own(logits, batch)))

    def compute(self, table: Array) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().compute(table)))


class ErrorRate(_Mean):
    """CTC's edits for each true token: the character error rate, where tokens are letters."""

    default_name = "error_rate"
    needs = "text"
    higher_is_better = False

    def collect(self, batch: Scored) -> Array:
        found, true = ([row[row != IGNORED] for row in x] for x in (batch.scores, batch.target))
        return np.array([[sum(map(edit_distance, found, true)), sum(map(len, true))]])


class AUROC(Metric):
    """The area under the ROC curve of each class against the rest, averaged."""

    default_name = "auroc"

    def collect(self, batch: Scored) -> Array:
        scores = batch.logits.astype(np.float64)
        if batch.has_classes:
            scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
        return np.column_stack([scores, batch.truth()])

    def compute(self, table: Array) -> float:
        columns = zip(*np.split(table.T, 2), strict=True)
        areas = [_area(x[truth > 0], x[truth == 0]) for x, truth in columns if np.ptp(truth)]
        return float(np.mean(areas)) if areas else math.nan


def _area(positives: Array, negatives: Array) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    ordered = np.sort(negatives)
    below = ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def edit_distance(a: Array, b: Array) -> int:
    row = places = np.arange(len(b) + 1)
    for token in a:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (b != token))])
        row = np.minimum.accumulate(row - places) + places  # insertions
    return int(row[-1])


def _own(scores: Array, batch: Scored) -> Array:
    return np.take_along_axis(scores, batch.target[:, None], 1)


def _summed(values: Array) -> Array:
    return np.array([[values.sum(), values.size]])
