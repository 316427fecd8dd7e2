"""Losses on a chosen and a rejected answer, which are two rows that follow one another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gradient_builders.core import Tensor, composite, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import softplus, widened
from ortgrad.arguments import check_number, require, require_choice, require_positive
from ortgrad.losses.objective import IGNORED, ExampleSpec, Loss, LossContext, Objective, Target
from ortgrad.losses.tokens import needed_logits, token_labels, token_log_probabilities

REMEMBERED = "Remembered"
"""The composite around a number for each row, which training does not change. Its attribute
`labels` names the target. The number depends on nothing after that row's last label."""


class _Pair(NamedTuple):
    chosen: Tensor
    rejected: Tensor

    @staticmethod
    def of(rows: Tensor) -> "_Pair":
        pairs = rows.reshape(-1, 2)
        return _Pair(pairs[:, 0], pairs[:, 1])

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def is_right(self) -> Tensor:
        return (self.chosen > self.rejected).cast(self.chosen.dtype)


def _mean(losses: Tensor, metrics: Mapping[str, Tensor]) -> Objective:
    mean = Objective.mean_of(losses)
    return replace(mean, metrics={name: (x.sum(), mean.weight) for name, x in metrics.items()})


# Each pair's loss, from its rewards, `beta` and `label_smoothing`.
_LOSS_TYPES: dict[str, Callable[[_Pair, float, float], Tensor]] = {
    "sigmoid": lambda r, _, e: softplus(-r.margin) + e * r.margin,
    "robust": lambda r, _, e: softplus(-r.margin) - e / (1 - 2 * e) * r.margin,
    "hinge": lambda r, *_: op.Relu(1 - r.margin),
    "ipo": lambda r, beta, _: ((r.margin - 0.5) / beta) ** 2,
    "sigmoid_norm": lambda r, _, e: softplus(-r.margin) + e * r.margin,
    "apo_zero": lambda r, *_: op.Sigmoid(-r.chosen) + op.Sigmoid(r.rejected),
    "apo_down": lambda r, *_: op.Sigmoid(r.chosen) + op.Sigmoid(-r.margin),
}
_PER_TOKEN = "ipo", "sigmoid_norm"
_SMOOTHED = "sigmoid", "robust", "sigmoid_norm"


@dataclass(frozen=True, kw_only=True)
class DPO(Loss):
    """Direct preference optimization. The reference is the `teacher`, or the model as it loaded.

    An answer's reward is `beta` times its log-probability less that under the reference.

    Attributes:
        beta: The higher it is, the closer the model stays to the reference.
        loss_type: As in TRL. "ipo" and "sigmoid_norm" divide each reward by the answer's length.
        label_smoothing: The share of pairs that are taken to be labelled the wrong way round.
        sft_weight: The weight of an added cross entropy of the chosen answers' tokens.
    """

    beta: float = 0.1
    loss_type: Literal[
        "sigmoid", "robust", "hinge", "ipo", "sigmoid_norm", "apo_zero", "apo_down"
    ] = "sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0

    example = ExampleSpec(rows=2, causal_lm=True, preferences=True)

    def __post_init__(self) -> None:
        require_positive("beta", self.beta)
        require_choice("loss_type", self.loss_type, [*_LOSS_TYPES])
        check_number("label_smoothing", self.label_smoothing, below=0.5)
        check_number("sft_weight", self.sft_weight)
        is_used = self.loss_type in _SMOOTHED or not self.label_smoothing
        require(is_used, "label_smoothing", self.label_smoothing, f"0 for {self.loss_type}")

    def bind(self, ctx: LossContext) -> Objective:
        labels = token_labels(ctx)
        own, reference = (
            token_log_probabilities(logits, labels).sum(1)
            for logits in needed_logits(ctx, labels, ctx.output(), ctx.reference())
        )
        (reference,) = composite(
            REMEMBERED, lambda x: [op.Identity(x)], reference, labels=ctx.target_name
        )
        lengths = (~labels.equal(IGNORED)).cast(own.dtype).sum(1)
        own, reference, lengths = map(ctx.real_rows, (own, reference, lengths))

        rewards = self.beta * (own - reference)
        scores = rewards / op.Max(lengths, 1.0) if self.loss_type in _PER_TOKEN else rewards
        losses = _LOSS_TYPES[self.loss_type](_Pair.of(scores), self.beta, self.label_smoothing)
        reward, log_p = _Pair.of(rewards), _Pair.of(own)
        if self.sft_weight:
            tokens = op.Max(_Pair.of(lengths).chosen.sum(), 1.0)
            losses -= self.sft_weight * log_p.chosen.sum() / tokens
        metrics = {
            "reward_accuracy": reward.is_right,
            "reward_margin": reward.margin,
            "reward_chosen": reward.chosen,
            "reward_rejected": reward.rejected,
            "logp_accuracy": log_p.is_right,
            "logp_chosen": log_p.chosen,
            "logp_rejected": log_p.rejected,
        }
        return replace(_mean(losses, metrics), errors=["reward_rejected", "logp_rejected"])

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        raise OrtgradError("DPO needs the model and its reference. Give it to Trainer as the loss.")


@dataclass(frozen=True, kw_only=True)
class BradleyTerry(Loss):
    """A reward model's loss: the chosen answer should score higher than the rejected one.

    Both rows of a pair have as their target the margin by which it should, which is usually 0.

    Attributes:
        center_rewards: The weight of a penalty that keeps the mean of each pair's scores near 0.
    """

    center_rewards: float = 0.0

    example = ExampleSpec(rows=2, preferences=True)

    def __post_init__(self) -> None:
        check_number("center_rewards", self.center_rewards)

    def bind(self, ctx: LossContext) -> Objective:
        objective = super().bind(ctx)
        ctx.label = None  # a margin is nothing for a metric to compare the scores with
        return objective

    def prepared(self, output: Tensor) -> tuple["BradleyTerry", Tensor]:
        if output.shape[1:] not in ((), (1,)) or not output.rank:
            raise OrtgradError(
                f"A reward model gives one score for each text, but {output.label} is "
                f'{output.spec}. Add head=Head(1, pooling="last") (--head 1 --pooling last).'
            )
        return self, widened(output)

    def target(self, scores: Tensor) -> Target:
        return Target(scores.dtype.numpy(), scores.shape[:1])

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        reward = _Pair.of(scores)
        losses = softplus(_Pair.of(target).chosen - reward.margin)
        if self.center_rewards:
            losses += self.center_rewards * (reward.chosen + reward.rejected) ** 2
        return _mean(losses, {"accuracy": reward.is_right, "margin": reward.margin})
