"""Losses for classes that are rare, as objects in an image are."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

from gradient_builders.core import Tensor, arange, constant, op
from gradient_builders.formulas import softplus
from ortgrad.arguments import check_number, require
from ortgrad.losses.classification import BCEWithLogits, CrossEntropy
from ortgrad.losses.logits import label_axis
from ortgrad.losses.objective import IGNORED, Masked, Objective, OnLogits, Target, masked, nonzero


@dataclass(frozen=True, kw_only=True)
class _ClassesOrLabels(OnLogits, Masked):
    """Cross entropy's scores and target, or for independent labels those of its binary form."""

    axis: int | None = None
    ignore_index: int = IGNORED
    multilabel: bool = False

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        axes = (1, -1) if self.axis is None else (self.axis,)
        if self.multilabel or output.rank < 2 or any(output.shape[axis] == 1 for axis in axes):
            axis = label_axis(output) if self.axis is None else self.axis % output.rank
            loss = replace(self, axis=axis, multilabel=True)
            return loss, loss._plain.prepared(output)[1]
        plain, scores = self._plain.prepared(output)
        assert isinstance(plain, CrossEntropy)
        return replace(self, axis=plain.axis), scores

    def target(self, scores: Tensor) -> Target:
        return self._plain.target(scores)

    def taught(self, teacher: Tensor) -> Tensor:
        return self._plain.taught(teacher)

    def channels(self, scores: Tensor) -> int | None:
        return self.axis

    def positions(self, scores: Tensor) -> list[int]:
        return self._plain.positions(scores)

    def _counted(self, target: Tensor, mask: Tensor | None) -> Tensor:
        plain = self._plain
        return (
            plain.counted(target, mask) if isinstance(plain, CrossEntropy) else masked(target, mask)
        )

    @property
    def _plain(self) -> Masked:
        if self.multilabel:
            return BCEWithLogits(from_logits=self.from_logits)
        return CrossEntropy(
            axis=self.axis, ignore_index=self.ignore_index, from_logits=self.from_logits
        )


@dataclass(frozen=True, kw_only=True)
class Dice(_ClassesOrLabels):
    """One minus the soft Dice score of each class over the whole batch, averaged.

    Attributes:
        axis, ignore_index: As for `CrossEntropy`.
        multilabel: Each score has a target of its own, from 0 to 1. Implied by a single score.
        smooth: Added to both sides of the fraction.
        cross_entropy: How much of that loss is added.
    """

    smooth: float = 1e-5
    cross_entropy: float = 0.0

    def __post_init__(self) -> None:
        check_number("smooth", self.smooth)
        check_number("cross_entropy", self.cross_entropy)

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        plain, target = self._plain.objective(scores, target, mask), self._counted(target, mask)
        if self.multilabel:
            p, truth = masked(op.Sigmoid(scores), mask), target
        else:
            assert self.axis is not None
            given = target.unsqueeze(self.axis)
            classes = arange(scores.size(self.axis))
            is_counted = ~given.equal(self.ignore_index)
            truth = given.equal(classes.unsqueeze(range(1, scores.rank - self.axis))) & is_counted
            truth = truth.cast(scores.dtype)
            p = op.Softmax(scores, axis=self.axis) * is_counted.cast(scores.dtype)
        others = [axis for axis in range(scores.rank) if axis != self.axis]
        both, either = (p * truth).sum(others), (p + truth).sum(others)
        loss = (1 - (2 * both + self.smooth) / nonzero(either + self.smooth)).mean()
        if self.cross_entropy:
            loss += self.cross_entropy * plain.loss
        return replace(plain, loss=op.Where(plain.weight > 0, loss, 0.0))


@dataclass(frozen=True, kw_only=True)
class Focal(_ClassesOrLabels):
    """Cross entropy times `(1 - p) ** gamma`, where `p` is the probability of the truth.

    Attributes:
        axis, ignore_index: As for `CrossEntropy`.
        multilabel: Each score has a target of its own, from 0 to 1. Implied by a single score.
        alpha: For such scores, the weight of positives. Negatives get `1 - alpha`.
    """

    gamma: float = 2.0
    alpha: float | None = None

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)
        is_share = self.alpha is None or (isinstance(self.alpha, Real) and 0 <= self.alpha <= 1)
        require(is_share, "alpha", self.alpha, "a number from 0 to 1")

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        plain, target = self._plain.objective(scores, target, mask), self._counted(target, mask)
        if self.multilabel:
            losses = masked((1 - target) * scores + softplus(-scores), mask)
            miss = target * op.Sigmoid(-scores) + (1 - target) * op.Sigmoid(scores)
            if self.alpha is not None:
                losses *= self.alpha * target + (1 - self.alpha) * (1 - target)
        else:
            require(self.alpha is None, "alpha", self.alpha, "None, unless multilabel is set")
            assert self.axis is not None
            given = target.unsqueeze(self.axis)
            ignored = given.equal(self.ignore_index)
            log_p = op.LogSoftmax(scores, axis=self.axis)
            picked = op.GatherElements(log_p, op.Where(ignored, 0, given), axis=self.axis)
            losses = op.Where(ignored, constant(0, scores.dtype), -picked)
            miss = 1 - op.Exp(-losses)
        # Below a gamma of 1, the power's slope at 0 is infinite.
        focused = losses * miss.clip(1e-30) ** self.gamma
        return replace(plain, loss=focused.sum() / nonzero(plain.weight))
