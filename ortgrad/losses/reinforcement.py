"""GRPO: a loss on answers that the model has just written, and on the rewards that they earned."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Literal

import numpy as np

from gradient_builders.core import Tensor, op
from gradient_builders.errors import OrtgradError
from gradient_builders.rules.detach import detach
from ortgrad.arguments import check_count, check_number, require, require_choice, require_positive
from ortgrad.graph.names import Namer
from ortgrad.losses.objective import (
    IGNORED,
    ExampleSpec,
    Loss,
    LossContext,
    Objective,
    Target,
    nonzero,
)
from ortgrad.losses.tokens import needed_logits, token_labels, token_log_probabilities

Reward = Callable[..., Sequence[float | None]]

REWARDS = "rewards"
"""The key of a batch that holds [answers, reward functions], with NaN where one gave None."""

_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class GRPO(Loss):
    """Group relative policy optimization: of each prompt's answers, the better ones get likelier.

    Every answer serves for one update, so the policy's ratio is 1 and needs no clipping.

    Attributes:
        reward: A function, or a list of them. As in TRL, it takes the keywords `prompts`,
            `completions`, `completion_ids` and the data's other keys, each with a value for every
            answer, and gives a number for each, or None where it does not apply.
        generations: The answers that are sampled for each prompt.
        max_new_tokens, temperature, top_k, top_p: How they are sampled.
        beta: The weight of a KL penalty against the `teacher`, or the model as it loaded.
        loss_type: What the sum over tokens is divided by: all answers' tokens ("dapo"), each
            answer's own ("grpo"), or `max_new_tokens` for each ("dr_grpo").
        scale_rewards: Divide advantages by the standard deviation of their prompt's rewards.
        reward_weights: One for each function, in their sum.
        mask_truncated: Do not learn from an answer that `max_new_tokens` has cut off.
    """

    reward: Reward | Sequence[Reward] = ()
    generations: int = 8
    _: KW_ONLY
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    beta: float = 0.0
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: bool = True
    reward_weights: Sequence[float] | None = None
    mask_truncated: bool = False

    def __post_init__(self) -> None:
        functions, weights = self.rewards.values(), self.reward_weights
        require(all(map(callable, functions)), "reward", self.reward, "a function, or a list")
        check_count("generations", self.generations, least=2)
        check_count("max_new_tokens", self.max_new_tokens)
        require_positive("temperature", self.temperature)
        check_number("beta", self.beta)
        require_choice("loss_type", self.loss_type, ["dapo", "grpo", "dr_grpo"])
        require(isinstance(self.scale_rewards, bool), "scale_rewards", self.scale_rewards, "a bool")
        if weights is not None:
            are_numbers = all(isinstance(x, Real) and math.isfinite(x) for x in weights)
            fits = are_numbers and len(weights) == len(functions)
            require(fits, "reward_weights", weights, "a number for each reward function")

    @property
    def rewards(self) -> dict[str, Reward]:
        """Each function, by a name of its own."""
        functions = self.reward if isinstance(self.reward, Sequence) else [self.reward]
        unique = Namer([])
        return {unique(getattr(f, "__name__", type(f).__name__)): f for f in functions}

    @property
    def weights(self) -> list[float]:
        return [*map(float, self.reward_weights or [1] * len(self.rewards))]

    @property
    def example(self) -> ExampleSpec:
        return ExampleSpec(rows=self.generations, causal_lm=True)

    def bind(self, ctx: LossContext) -> Objective:
        if not self.rewards:
            raise OrtgradError(
                "GRPO needs a reward function. Give ortgrad.losses.GRPO(reward) as the loss, or "
                "--reward FILE.py:FUNCTION."
            )
        labels = token_labels(ctx)
        logits = needed_logits(ctx, labels, ctx.output(), *([ctx.reference()] if self.beta else []))
        log_p, *reference = (
            ctx.real_rows(token_log_probabilities(x, labels, self.temperature)) for x in logits
        )
        dtype, shape = log_p.dtype, [labels.shape[0], len(self.rewards)]
        counts = (~ctx.real_rows(labels).equal(IGNORED)).cast(dtype)
        rewards = ctx.real_rows(ctx.labels(Target(dtype.numpy(), shape), REWARDS))
        is_missing = op.IsNaN(rewards)
        rewards, given = op.Where(is_missing, 0.0, rewards), (~is_missing).cast(dtype)
        total, scored = (rewards * np.array(self.weights, dtype.numpy())).sum(1), given.max(1)

        losses = -self._advantages(total, scored)[:, None]
        metrics = {"reward": (total.sum(), scored.sum())}
        if reference:
            gap = reference[0] - log_p
            divergence = op.Exp(gap) - gap - 1
            losses += self.beta * divergence
            metrics["kl"] = divergence.sum(), counts.sum()
        for i, name in enumerate(self.rewards if shape[1] != 1 else ()):
            metrics[f"reward_{name}"] = rewards[:, i].sum(), given[:, i].sum()
        lengths, answers = counts.sum(1), ctx.row_count(dtype)
        metrics["completion_length"] = lengths.sum(), answers

        # The ratio's value is 1, and its gradient that of the log-probability.
        sums = (op.Exp(log_p - detach(log_p)) * losses * counts).sum(1)
        if self.loss_type == "dapo":
            mean = Objective(sums.sum() / nonzero(lengths.sum()), lengths.sum())
        else:
            is_own = self.loss_type == "grpo"
            mean = Objective.mean_of(
                sums / (op.Max(lengths, 1.0) if is_own else self.max_new_tokens)
            )
        return replace(mean, metrics=metrics, errors=["kl"], monitor="reward")

    def _advantages(self, rewards: Tensor, scored: Tensor) -> Tensor:
        """An answer that no function has scored gets 0, and is left out of its group."""
        rewards, scored = (x.reshape(-1, self.generations) for x in (rewards, scored))
        count = scored.sum(1, keepdims=True)
        # Equal rewards must give exactly 0, which their rounded mean would not.
        best = op.Where(scored > 0, rewards, rewards.min(1, keepdims=True)).max(1, keepdims=True)
        rewards = (rewards - best) * scored
        advantages = (rewards - rewards.sum(1, keepdims=True) / op.Max(count, 1.0)) * scored
        if self.scale_rewards:
            variance = (advantages * advantages).sum(1, keepdims=True) / op.Max(count - 1, 1.0)
            advantages /= op.Sqrt(variance) + _LEAST_SPREAD
        return advantages.flatten()

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        raise OrtgradError("GRPO samples from the model. Give it to Trainer as the loss.")
