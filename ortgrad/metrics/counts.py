"""Metrics of each class's true positives, predictions and occurrences."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import require_choice
from ortgrad.metrics.base import Metric, Scored

Average = Literal["auto", "macro", "micro", "weighted"]


def class_counts(batch: Scored) -> Array:
    """[3, classes]: how often each class is rightly predicted, is predicted, and occurs."""
    if batch.has_classes:
        chosen, truth = batch.scores.argmax(1), batch.target
        parts = truth[chosen == truth], chosen, truth
        return np.stack([np.bincount(part, minlength=batch.scores.shape[1]) for part in parts])
    chosen, truth = batch.logits > 0, batch.truth()
    return np.stack([part.sum(0) for part in (chosen & truth, chosen, truth)])


@dataclass(frozen=True)
class _OfCounts(Metric):
    average: Average = "auto"

    _of_the_positive_class: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("average", self.average, get_args(Average))

    def collect(self, batch: Scored) -> Array:
        is_binary = batch.has_classes and batch.scores.shape[1] == 2
        first = int(is_binary and self.average == "auto" and self._of_the_positive_class)
        return class_counts(batch)[:, first:].reshape(1, -1)

    def compute(self, table: Array) -> float:
        counts = table.sum(0).reshape(3, -1)
        counts = counts[:, counts.any(0)]  # a class that never comes up says nothing
        if not counts.size:
            return 0.0
        if self.average == "micro":
            counts = counts.sum(1, keepdims=True)
        part, whole = self._fraction(*counts)
        weights = counts[2] if self.average == "weighted" and counts[2].any() else None
        return float(np.average(part / np.maximum(whole, 1), weights=weights))

    @abstractmethod
    def _fraction(self, hits: Array, chosen: Array, true: Array) -> tuple[Array, Array]: ...


class F1(_OfCounts):
    """The harmonic mean of precision and recall.

    Attributes:
        average: Over the classes, as in scikit-learn: "macro", "micro" or "weighted". "auto" takes
            the second of two classes alone, and is otherwise "macro".
    """

    default_name = "f1"

    def _fraction(self, hits: Array, chosen: Array, true: Array) -> tuple[Array, Array]:
        return 2 * hits, chosen + true


class Precision(_OfCounts):
    """The share of a class's predictions that are right, averaged as `F1` is."""

    default_name = "precision"

    def _fraction(self, hits: Array, chosen: Array, true: Array) -> tuple[Array, Array]:
        return hits, chosen


class Recall(_OfCounts):
    """The share of a class that is found, averaged as `F1` is."""

    default_name = "recall"

    def _fraction(self, hits: Array, chosen: Array, true: Array) -> tuple[Array, Array]:
        return hits, true


class IoU(_OfCounts):
    """Intersection over union, averaged over all classes that come up."""

    default_name = "iou"
    _of_the_positive_class = False

    def _fraction(self, hits: Array, chosen: Array, true: Array) -> tuple[Array, Array]:
        return hits, chosen + true - hits


class EntityF1(Metric):
    """CoNLL's F1 over whole entities, for classes such as "O", "B-PER" and "I-PER"."""

    default_name = "entity_f1"
    needs = "classes"

    def collect(self, batch: Scored) -> Array:
        if not are_entity_tags(batch.classes or ()):
            raise OrtgradError(
                'entity_f1 needs classes such as "B-PER" and "I-PER". Name them with classes.'
            )
        chosen, true = (
            set(entities(tags, batch.classes or (), batch.examples))
            for tags in (batch.scores.argmax(1), batch.target)
        )
        return np.array([[len(chosen & true), len(chosen) + len(true)]])

    def compute(self, table: Array) -> float:
        hits, both = table.sum(0)
        return float(2 * hits / max(both, 1))


def are_entity_tags(classes: Iterable[str]) -> bool:
    return any(tag.startswith(("B-", "I-")) for tag in classes)


def entities(tags: Array, classes: Sequence[str], examples: Array) -> list[tuple[int, int, str]]:
    """The first row, the last row and the type of each."""
    names, before = dict(enumerate(classes)), None
    found: list[tuple[int, int, str]] = []
    for row, (example, tag) in enumerate(zip(examples, tags, strict=True)):
        prefix, _, kind = names.get(tag, "O").partition("-")
        if kind:
            goes_on = prefix in "IEL" and before == (example, kind)
            found.append((found.pop()[0] if goes_on else row, row, kind))
        before = (example, kind) if prefix in "BI" else None
    return found
