"""Losses for a target of the output's shape."""

from dataclasses import dataclass, replace

from gradient_builders.core import Tensor, op
from ortgrad.arguments import require_positive
from ortgrad.losses.objective import Loss, Objective


@dataclass(frozen=True)
class MSE(Loss):
    """The mean squared error."""

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        error = scores - target
        return _with_mae(error * error, error)


@dataclass(frozen=True)
class L1(Loss):
    """The mean absolute error."""

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        return Objective.mean_of(abs(scores - target))


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        require_positive("delta", self.delta)

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        error = scores - target
        near = op.Clip(error, -self.delta, self.delta)
        return _with_mae(near * (error - 0.5 * near), error)


def _with_mae(losses: Tensor, error: Tensor) -> Objective:
    mean = Objective.mean_of(losses)
    return replace(mean, metrics={"mae": (abs(error).sum(), mean.weight)}, errors=["mae"])
