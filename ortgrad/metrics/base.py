"""What a metric is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.axes import layer_axis
from ortgrad.graph.probabilities import Holds
from ortgrad.losses.objective import Predictions


@dataclass(frozen=True)
class Scored:
    """A batch, with a row for each example, token or pixel that counts.

    Attributes:
        scores: [rows, classes]. For a decoded text, each example's tokens among ignored ones.
        target: [rows] of class numbers, or else a matrix like `scores`.
        examples: The number of the example that each row belongs to.
        are_probabilities: Whether `scores` are probabilities and not logits.
    """

    scores: Array
    target: Array
    examples: Array
    classes: Sequence[str] | None
    are_probabilities: bool = False

    @staticmethod
    def of(
        kind: Predictions, scores: Array, target: Array, classes: Sequence[str] | None
    ) -> Scored:
        examples = np.arange(len(scores))
        if kind.decoded:
            return Scored(scores, target, examples, classes)
        axis = kind.axis
        if axis is None:  # independent scores, with a label for each of the last layer's channels
            if scores.ndim == 1:
                scores = scores[:, None]
            is_image = scores.ndim > 3 and scores.shape[1] <= scores.shape[-1]
            axis = layer_axis(kind.scores) or (1 if is_image else -1)
            target = np.moveaxis(target.reshape(scores.shape), axis, -1)
        scores = np.moveaxis(scores, axis, -1)
        examples = examples.repeat(np.prod(scores.shape[1:-1], dtype=int))
        scores = scores.reshape(len(examples), -1)
        if kind.axis is None:
            target = target.reshape(scores.shape)
        else:
            counts = target.ravel() != kind.ignore_index
            scores, target, examples = scores[counts], target.ravel()[counts], examples[counts]
        return Scored(scores, target, examples, classes, kind.holds is Holds.PROBABILITIES)

    @property
    def logits(self) -> Array:
        if not self.are_probabilities:
            return self.scores
        p = self.scores.astype(np.float64).clip(1e-300, 1 - 2**-53)
        logits: Array = np.log(p if self.has_classes else p / (1 - p))
        return logits

    @property
    def has_classes(self) -> bool:
        return self.target.ndim == 1

    def truth(self) -> Array:
        """Whether each row has each class or label."""
        truth: Array = self.target > 0.5
        return (
            self.target[:, None] == np.arange(self.scores.shape[1]) if self.has_classes else truth
        )


@dataclass(frozen=True)
class Metric(ABC):
    """`collect` makes a table of each batch, and `compute` reduces the rows of all batches.

    Attributes:
        name: Its key in the results, and for `monitor`.
    """

    name: str = field(default="", kw_only=True)

    default_name: ClassVar[str]
    needs: ClassVar[str] = "scores"  # or only "classes", or "text"
    higher_is_better: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.default_name)

    def check(self, given: Predictions) -> None:
        has = "text" if given.decoded else "scores" if given.axis is None else "classes"
        if self.needs != has and (self.needs, has) != ("scores", "classes"):
            wanted = {"text": "the ctc loss", "classes": "class numbers as the target"}
            raise OrtgradError(
                f"The metric {quoted(self.name)} needs "
                f"{wanted.get(self.needs, 'a target for each score')}. Choose another."
            )
        if given.holds is Holds.UNCLEAR and not isinstance(self, Custom):
            raise OrtgradError(
                f"The metric {quoted(self.name)} needs logits or probabilities, and it is unclear "
                f"which {given.scores.label} holds. Name one of those with output, or give a "
                "function as the metric."
            )

    @abstractmethod
    def collect(self, batch: Scored) -> Array: ...

    @abstractmethod
    def compute(self, table: Array) -> float: ...


@dataclass(frozen=True)
class Custom(Metric):
    """`function(scores, target)`, called once with NumPy arrays of all the rows that count.

    Attributes:
        higher_is_better: By default so, unless its name ends in "loss" or "error".
    """

    function: Callable[[Array, Array], float]
    higher_is_better: bool = field(default=None, kw_only=True)  # type: ignore[assignment, misc]

    def __post_init__(self) -> None:
        own = getattr(self.function, "__name__", "metric")
        object.__setattr__(self, "name", self.name or own.strip("<>"))
        if self.higher_is_better is None:
            object.__setattr__(self, "higher_is_better", not self.name.endswith(("loss", "error")))

    def collect(self, batch: Scored) -> Array:
        # The first column says where the scores end, and by its sign whether classes follow.
        width = batch.scores.shape[1] * (-1 if batch.has_classes else 1)
        return np.column_stack([np.full(len(batch.scores), width), batch.scores, batch.target])

    def compute(self, table: Array) -> float:
        scores, target = np.split(table[:, 1:], [abs(int(table[0, 0]))], axis=1)
        return self.function(scores, target[:, 0].astype(np.int64) if table[0, 0] < 0 else target)
