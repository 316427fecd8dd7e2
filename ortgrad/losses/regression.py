"""Losses for a target of the output's shape."""

from dataclasses import dataclass

from gradient_builders.core import Tensor, op
from ortgrad.arguments import require_positive
from ortgrad.losses.objective import Loss, Objective


@dataclass(frozen=True)
class MSE(Loss):
    """The mean squared error."""

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        error = scores - target
        mean = Objective.mean_of(error * error)
        return Objective(mean.loss, mean.weight, {"mae": (abs(error).sum(), mean.weight)})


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
        mean = Objective.mean_of(near * (error - 0.5 * near))
        return Objective(mean.loss, mean.weight, {"mae": (abs(error).sum(), mean.weight)})
