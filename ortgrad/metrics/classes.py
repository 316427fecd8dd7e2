"""Each class's figures, from counts that do not grow with the data."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gradient_builders.core import Array
from ortgrad.losses.logits import label_axis
from ortgrad.losses.objective import Predictions
from ortgrad.metrics.base import Scored
from ortgrad.metrics.counts import class_counts


def class_names(classes: Sequence[str] | None, count: int) -> list[str]:
    """A different name for each class. ImageNet has two that are called "crane"."""
    names = [*(classes or ())] if len(classes or ()) <= count else []
    names += map(str, range(len(names), count))
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


class ClassCounts:
    """Adds up batches. A single score counts as a choice between two classes.

    Attributes:
        has_matrix: Whether each row has one class, and not several independent labels.
    """

    def __init__(self, compared: Predictions, classes: Sequence[str] | None) -> None:
        self._classes = classes
        axis = label_axis(compared.scores) if compared.axis is None else compared.axis
        is_single = compared.axis is None and (axis is None or compared.scores.shape[axis] == 1)
        self.has_matrix = is_single or compared.axis is not None
        self._is_single = is_single
        self._counts = np.zeros((3, 0), np.int64)  # hits, predictions and occurrences
        self._pairs: Counter[int] = Counter()  # sparse, since classes may be many thousands

    def add(self, batch: Scored) -> None:
        if self._is_single:
            logits, truth = batch.logits.ravel(), batch.truth().ravel().astype(np.int64)
            batch = Scored(np.column_stack([-logits, logits]), truth, batch.examples, None)
        counts = class_counts(batch)
        self._counts = self._counts + counts if self._counts.size else counts
        if self.has_matrix:
            cells = batch.target * counts.shape[1] + batch.scores.argmax(1)
            found, times = np.unique(cells, return_counts=True)
            self._pairs.update(dict(zip(found.tolist(), times.tolist(), strict=True)))

    @property
    def _names(self) -> list[str]:
        is_of_the_score = self._is_single and len(self._classes or ()) == 1
        return class_names(None if is_of_the_score else self._classes, self._counts.shape[1])

    def figures(self) -> dict[str, dict[str, float]]:
        """As scikit-learn's, a share of nothing is 0."""
        return {
            name: {
                "precision": hits / max(chosen, 1),
                "recall": hits / max(true, 1),
                "f1": 2 * hits / max(chosen + true, 1),
                "support": true,
            }
            for name, (hits, chosen, true) in zip(self._names, self._counts.T.tolist(), strict=True)
        }

    def matrix(self) -> Array | None:
        return self._matrix_of(np.arange(self._counts.shape[1])) if self.has_matrix else None

    def occurring(self) -> tuple[Array, list[str]]:
        """The matrix and the names of the classes that are present or predicted."""
        numbers, names = np.flatnonzero(self._counts.any(0)), self._names
        return self._matrix_of(numbers), [names[number] for number in numbers]

    def _matrix_of(self, numbers: Array) -> Array:
        matrix = np.zeros((len(numbers), len(numbers)), np.int64)
        cells = np.divmod(np.array([*self._pairs], np.int64), self._counts.shape[1])
        matrix[tuple(map(numbers.searchsorted, cells))] = [*self._pairs.values()]
        return matrix
