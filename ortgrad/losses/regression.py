"""Losses for a target of the output's shape."""

from dataclasses import dataclass, replace

from gradient_builders.core import Tensor, op
from ortgrad.arguments import require_positive
from ortgrad.losses.objective import Masked, Objective, masked


@dataclass(frozen=True)
class MSE(Masked):
    """The mean squared error."""

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        error = masked(scores - target, mask)
        return _with_mae(error * error, error, mask)


@dataclass(frozen=True)
class L1(Masked):
    """The mean absolute error."""

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        return Objective.mean_of(abs(masked(scores - target, mask)), mask)


@dataclass(frozen=True)
class Huber(Masked):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        require_positive("delta", self.delta)

    def objective(self, scores: Tensor, target: Tensor, mask: Tensor | None = None) -> Objective:
        error = masked(scores - target, mask)
        near = op.Clip(error, -self.delta, self.delta)
        return _with_mae(near * (error - 0.5 * near), error, mask)


def _with_mae(losses: Tensor, error: Tensor, mask: Tensor | None) -> Objective:
    mean = Objective.mean_of(losses, mask)
    return replace(mean, metrics={"mae": (abs(error).sum(), mean.weight)}, errors=["mae"])
