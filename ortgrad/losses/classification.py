"""Losses that read the output as logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, Self

import numpy as np

from gradient_builders.core import Tensor, constant, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import softplus, widened
from gradient_builders.rules.cross_entropy import cross_entropy
from ortgrad.arguments import require, require_choice, require_positive
from ortgrad.losses.logits import binary_logits, class_axis, class_logits, label_axis
from ortgrad.losses.objective import (
    IGNORED,
    ExampleSpec,
    Loss,
    LossContext,
    Masked,
    Objective,
    OnLogits,
    Predictions,
    Target,
    masked,
    nonzero,
)
from ortgrad.losses.tokens import needed_logits, next_labels, token_labels
from ortgrad.losses.unpadded import at_positions

_NEVER = -1e30  # log 0, but finite, so that no gradient is NaN


@dataclass(frozen=True, kw_only=True)
class _OverClasses(OnLogits, Masked):
    axis: int | None = None

    @property
    def _takes_class_numbers(self) -> bool:
        return False

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        axis = self.axis
        if axis is None:
            axis = class_axis(output, is_checked=self._takes_class_numbers)
        if not -output.rank <= axis < output.rank or output.shape[axis] == 1:
            raise OrtgradError(
                f"{type(self).__name__} needs a score for each of several classes along axis "
                f"{axis}, but {output.label} is {output.spec}. Give the right axis, or use "
                "bce_with_logits for one score and mse for a number."
            )
        axis %= output.rank
        return replace(self, axis=axis), class_logits(output, axis, self.from_logits)

    @property
    def _axis(self) -> int:
        assert self.axis is not None
        return self.axis

    def positions(self, scores: Tensor) -> list[int]:
        return [axis for axis in range(scores.rank) if axis != self._axis]

    def _among_real(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Where the classes are tokens, as for an answer's start, padding is no class."""
        return (
            logits if mask is None or mask.shape[self._axis] == 1 else masked(logits, mask, _NEVER)
        )

    def _agreeing(
        self, name: str, losses: Tensor, scores: Tensor, target: Tensor, mask: Tensor | None
    ) -> Objective:
        """The mean of `losses`, and how often both sides have the same likeliest class."""
        axis = self._axis
        counted = None if mask is None else mask.any(axis)
        mean, labels = Objective.mean_of(losses, counted), target.argmax(axis)
        hits = masked(scores.argmax(axis).equal(labels).cast(scores.dtype), counted)
        metrics, predictions = {name: (hits.sum(), mean.weight)}, Predictions(scores, labels, axis)
        return replace(mean, metrics=metrics, predictions=predictions, mask=mask)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_OverClasses):
    """PyTorch's cross entropy, for one label per row, token or pixel.

    Attributes:
        axis: The class axis. By default it is inferred from the output's shape.
        weight: One weight for each class.
        ignore_index: A label that does not count.
        label_smoothing: The share of each label that is spread evenly over the classes.
        soft_targets: Whether the target holds class probabilities, in the output's shape.
    """

    weight: Sequence[float] | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    soft_targets: bool = False

    def __post_init__(self) -> None:
        is_share = isinstance(self.label_smoothing, Real) and 0 <= self.label_smoothing <= 1
        require(is_share, "label_smoothing", self.label_smoothing, "a number from 0 to 1")
        if self.weight is not None:
            weights = np.asarray(self.weight, float)
            is_valid = weights.ndim == 1 and bool((weights >= 0).all())
            require(is_valid, "weight", self.weight, "a list of numbers that are not negative")
            object.__setattr__(self, "weight", tuple(weights.tolist()))

    @property
    def _takes_class_numbers(self) -> bool:
        return not self.soft_targets

    def taught(self, teacher: Tensor) -> Tensor:
        return op.Softmax(class_logits(teacher, self._axis), axis=self._axis)

    def channels(self, scores: Tensor) -> int | None:
        return self._axis

    def target(self, scores: Tensor) -> Target:
        if self.soft_targets:
            return super().target(scores)
        shape = list(scores.shape)
        classes = shape.pop(self._axis)
        valid = range(classes) if isinstance(classes, int) else None
        return Target(np.int64, shape, valid, self.ignore_index)

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        if self.soft_targets:
            return self._of_probabilities(
                self._among_real(scores, mask), masked(target, mask), mask
            )
        axis, smoothing = self._axis, self.label_smoothing
        target = self.counted(target, mask)
        given = target.unsqueeze(axis)
        ignored = given.equal(self.ignore_index)
        labels = op.Where(ignored, 0, given)
        counted = op.Where(ignored, constant(0, scores.dtype), 1.0)
        weights = counted
        if self.weight is not None:
            weights = counted * op.Gather(self._class_weights(scores).reshape([-1]), labels)
        total = weights.sum()
        share = weights / nonzero(total)
        loss, argmax = cross_entropy(scores, labels, ignored, -share, axis)
        if smoothing:
            spread = op.Where(ignored, 0.0, self._weighted(scores).mean(axis, keepdims=True))
            loss = (1 - smoothing) * loss - smoothing * spread.sum() / nonzero(total)
        hits = argmax.equal(given).cast(scores.dtype) * counted
        predictions = Predictions(scores, target, axis, self.ignore_index)
        metrics = {"accuracy": (hits.sum(), counted.sum())}
        class_weight = None if self.weight is None else total / nonzero(counted.sum())
        return Objective(loss, total, metrics, predictions=predictions, class_weight=class_weight)

    def counted(self, labels: Tensor, mask: Tensor | None) -> Tensor:
        """The labels, with `ignore_index` where the mask is False."""
        return labels if mask is None else masked(labels, mask.any(self._axis), self.ignore_index)

    def _of_probabilities(self, scores: Tensor, target: Tensor, mask: Tensor | None) -> Objective:
        axis, smoothing = self._axis, self.label_smoothing
        losses = self._weighted(scores, target).sum(axis)
        if smoothing:
            spread = masked(self._weighted(scores), mask).mean(axis)
            if mask is not None:
                spread /= nonzero(mask.cast(scores.dtype).mean(axis))
            losses = (1 - smoothing) * losses + smoothing * spread
        return self._agreeing("accuracy", -losses, scores, target, mask)

    def _weighted(self, scores: Tensor, shares: Tensor | None = None) -> Tensor:
        """Log probabilities times `shares` and the class weights, where 0 × log 0 is 0."""
        log_p = op.LogSoftmax(scores, axis=self._axis)
        if self.weight is not None:
            weights = self._class_weights(scores)
            shares = weights if shares is None else shares * weights
        if shares is None:
            return log_p
        # Both conditions, since a share of 0 has a gradient too if it is trained.
        return op.Where(shares.equal(0) & log_p.equal(-math.inf), 0, log_p) * shares

    def _class_weights(self, scores: Tensor) -> Tensor:
        weights, classes = np.asarray(self.weight), scores.shape[self._axis]
        if isinstance(classes, int):
            require(len(weights) == classes, "weight", self.weight, f"{classes} numbers long")
        return constant(weights.reshape(-1, *[1] * (scores.rank - self._axis - 1)), scores.dtype)


@dataclass(frozen=True, kw_only=True)
class CausalLM(CrossEntropy):
    """Cross entropy of each token's logits with the next token. The target is not shifted."""

    axis: int | None = -1

    example = ExampleSpec(causal_lm=True)

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        if self.soft_targets or self._axis != scores.rank - 1 or scores.rank < 3:
            raise OrtgradError(
                "CausalLM needs logits of the shape [batch, tokens, vocabulary] and token ids, but "
                f"the output is {scores.spec}. Name the logits with output, or use cross_entropy."
            )
        return super().objective(scores, next_labels(self.counted(target, mask), self.ignore_index))


@dataclass(frozen=True, kw_only=True)
class KLDivergence(_OverClasses):
    """The divergence from a teacher's distribution, times `temperature` squared.

    Attributes:
        axis: The class axis. The mean is over all the others.
        temperature: What both sides' logits are divided by.
        teacher: Whether the data's target holds the teacher's "logits" or its "probabilities".
    """

    temperature: float = 1.0
    teacher: Literal["logits", "probabilities"] = "logits"

    def __post_init__(self) -> None:
        require_positive("temperature", self.temperature)
        require_choice("teacher", self.teacher, ("logits", "probabilities"))

    def __call__(self, output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._called(output, target, mask=mask).loss  # a teacher is no truth for metrics

    def for_model(self, ctx: LossContext) -> Loss:
        settings = ctx.settings
        writes = settings.job.loss in ("causal_lm", "dpo") or settings.text.chat_templates
        if not (
            ctx.teacher and writes and self.mask is None and not (ctx.model and ctx.model.head)
        ):
            return self
        y = ctx.output()
        is_logits = y is ctx.graph.outputs.get("logits") and len(y.spec.shape or ()) == 3
        return _OnAnswers(replace(self, axis=1)) if is_logits and not settings.classes else self

    def target(self, scores: Tensor) -> Target:
        return replace(super().target(scores), logits=self.teacher == "logits")

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        axis, temperature = self._axis, self.temperature
        if self.teacher == "logits":  # a teacher's model may end in a softmax too
            target = class_logits(target, axis)
        target = masked(target, mask, 1.0)
        teacher = target if self.teacher == "logits" else op.Log(target)
        scores, teacher = (self._among_real(x, mask) for x in (scores, teacher))
        log_p = op.LogSoftmax(teacher / temperature, axis=axis)
        log_q = op.LogSoftmax(scores / temperature, axis=axis)
        p = op.Exp(log_p)
        terms = p * op.Where(p.equal(0.0), 0.0, log_p - log_q)
        return self._agreeing("agreement", terms.sum(axis) * temperature**2, scores, teacher, mask)


@dataclass(frozen=True)
class _OnAnswers(Loss):
    """A language model's divergence from its teacher, where `CausalLM` would predict a token."""

    divergence: KLDivergence

    example = ExampleSpec(causal_lm=True)

    def bind(self, ctx: LossContext) -> Objective:
        labels = token_labels(ctx, is_optional=True)
        places = op.NonZero(ctx.real_rows(~next_labels(labels).equal(IGNORED)).flatten()).flatten()
        logits = needed_logits(ctx, labels, ctx.output(), ctx.reference())
        return self.objective(*(widened(at_positions(y, places)) for y in logits))

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        return self.divergence.objective(scores, target)


@dataclass(frozen=True, kw_only=True)
class BCEWithLogits(OnLogits, Masked):
    """Binary cross entropy of each score with a target between 0 and 1.

    Attributes:
        pos_weight: The weight of positive examples: one number, or one for each label.
    """

    pos_weight: float | Sequence[float] | None = None

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        return self, binary_logits(output, self.from_logits)

    def taught(self, teacher: Tensor) -> Tensor:
        return op.Sigmoid(binary_logits(teacher))

    def channels(self, scores: Tensor) -> int | None:
        try:
            return label_axis(scores)
        except OrtgradError:  # this loss needs no axis, if the target has the scores' own shape
            return None

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        target, if_positive = masked(target, mask), softplus(-scores)
        if self.pos_weight is not None:
            weights = np.asarray(self.pos_weight, float)
            fits = weights.size == 1 or weights.shape == scores.shape[-1:]
            require(fits, "pos_weight", self.pos_weight, f"one number or {scores.shape[-1:]}")
            weights = weights.reshape(()) if weights.size == 1 else weights
            if_positive = if_positive * (1 + target * (weights - 1))
        mean = Objective.mean_of((1 - target) * scores + if_positive, mask)
        hits = masked((scores > 0).equal(target > 0.5).cast(scores.dtype), mask)
        metrics = {"accuracy": (hits.sum(), mean.weight)}
        return replace(mean, metrics=metrics, predictions=Predictions(scores, target))
