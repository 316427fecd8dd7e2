"""The gradient transformations that optimizers are chained from.

Each turns an `Update` into another. An update's time goes into passes over memory, so whatever is
a scalar stays one: it joins `scale` or `keep`, which are applied once. Most are elementwise, and
see a group's weights as one vector. Those that take means need `Optimizer.is_elementwise` off.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from gradient_builders.core import Spec, Tensor, op, placeholder

_Size = TypeVar("_Size")


@dataclass(frozen=True)
class Update:
    """The weight becomes `keep * weight - scale * direction`."""

    direction: Tensor  # at first, the gradient
    scale: Tensor  # at first, the learning rate
    keep: Tensor | None = None


@dataclass
class Slots:
    """Named state, which is carried from each step to the next.

    Attributes:
        reduced: For each slot that is smaller than `spec`, the axis on which it has one element.
    """

    spec: Spec
    initial: dict[str, float] = field(default_factory=dict)
    now: dict[str, Tensor] = field(default_factory=dict)
    next: dict[str, Tensor] = field(default_factory=dict)
    reduced: dict[str, int] = field(default_factory=dict)

    def read(self, name: str, initial: float = 0.0, *, reduced: int | None = None) -> Tensor:
        if name not in self.now:
            if reduced is not None:
                self.reduced[name] = reduced
            spec = Spec(self.spec.dtype, self.shape(name, self.spec.shape or ()))
            self.initial[name], self.now[name] = initial, placeholder(spec, name)
        return self.now[name]

    def shape(self, name: str, whole: Sequence[_Size]) -> tuple[_Size | int, ...]:
        """A slot's shape, beside a weight of the shape `whole`."""
        sizes: list[_Size | int] = [*whole]
        if name in self.reduced:
            sizes[self.reduced[name]] = 1
        return tuple(sizes)

    def write(self, name: str, value: Tensor) -> Tensor:
        """Slots are overwritten in place, so `value` must come of every use of the old one."""
        self.next[name] = value
        return value

    def decayed_sum(self, name: str, decay: float, term: Tensor | float) -> Tensor:
        """A moving average times 1 / (1 - decay), which saves a multiplication."""
        return self.write(name, self.read(name) * decay + term)


@dataclass(frozen=True)
class OptimizerState:
    weight: Tensor
    slots: Slots  # shaped like the weight
    scalars: Slots  # shared by the weight's group


Transformation = Callable[[Update, OptimizerState], Update]


def ascend(update: Update, _: OptimizerState) -> Update:
    return replace(update, direction=-update.direction)


def l2_penalty(strength: float) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        return replace(update, direction=update.direction + state.weight * strength)

    return transform


def decoupled_decay(strength: float) -> Transformation:
    def transform(update: Update, _: OptimizerState) -> Update:
        return replace(update, keep=1 - update.scale * strength)

    return transform


def momentum(decay: float, dampening: float = 0.0, *, nesterov: bool = False) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        term = gradient = update.direction
        if dampening:  # PyTorch does not dampen the first gradient
            share = state.scalars.read("share", 1.0)
            term = gradient * share
            state.scalars.write("share", op.Min(share, 1 - dampening))
        velocity = state.slots.decayed_sum("velocity", decay, term)
        return replace(update, direction=gradient + velocity * decay if nesterov else velocity)

    return transform


def adam(
    betas: tuple[float, float], eps: float, *, amsgrad: bool = False, raw_eps: bool = False
) -> Transformation:
    """With `raw_eps`, epsilon is added before the second moment's bias is corrected."""

    def transform(update: Update, state: OptimizerState) -> Update:
        gradient, slots = update.direction, state.slots
        # A decayed sum divided by the same sum of ones is an average that has no bias.
        first_count = state.scalars.decayed_sum("first_count", betas[0], 1.0)
        root_count = op.Sqrt(state.scalars.decayed_sum("second_count", betas[1], 1.0))
        second = slots.decayed_sum("second_moment", betas[1], gradient * gradient)
        if amsgrad:
            second = slots.write("largest_moment", op.Max(slots.read("largest_moment"), second))
        floor = eps / math.sqrt(1 - betas[1]) if raw_eps else root_count * eps
        first = slots.decayed_sum("first_moment", betas[0], gradient)
        scale = update.scale * root_count / first_count
        return replace(update, direction=first / (op.Sqrt(second) + floor), scale=scale)

    return transform


def root_mean_square(decay: float, eps: float, *, centered: bool = False) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        gradient = update.direction
        variance = state.slots.decayed_sum("second_moment", decay, gradient * gradient)
        variance = variance * (1 - decay)
        if centered:
            mean = state.slots.decayed_sum("first_moment", decay, gradient) * (1 - decay)
            variance = op.Max(variance - mean * mean, 0.0)  # rounding can take it below zero
        return replace(update, direction=gradient / (op.Sqrt(variance) + eps))

    return transform


def root_sum_square(initial: float, eps: float) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        gradient = update.direction
        total = state.slots.read("square_sum", initial) + gradient * gradient
        state.slots.write("square_sum", total)
        return replace(update, direction=gradient / (op.Sqrt(total) + eps))

    return transform


def inverse_time_decay(rate: float) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        count = state.scalars.read("count")
        state.scalars.write("count", count + 1)
        return replace(update, scale=update.scale / (1 + count * rate))

    return transform


def sign_momentum(betas: tuple[float, float]) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        # The slot is Lion's moving average times first / (1 - first), which keeps every sign.
        gradient, (first, second) = update.direction, betas
        mixed = state.slots.read("momentum") + gradient
        state.slots.write("momentum", mixed * second + gradient * ((first - second) / (1 - first)))
        return replace(update, direction=op.Sign(mixed))

    return transform


def inverse_sqrt_cap(update: Update, state: OptimizerState) -> Update:
    """The rate of step n is at most 1 / sqrt(n)."""
    return replace(update, scale=op.Min(update.scale, 1 / op.Sqrt(_step_number(state))))


def factored_root_mean_square(decay_power: float, eps: float | None) -> Transformation:
    """A matrix's second moment is estimated from its rows' and its columns' alone."""

    def transform(update: Update, state: OptimizerState) -> Update:
        gradient, slots = update.direction, state.slots
        floor = float(np.finfo(gradient.dtype.numpy()).eps) if eps is None else eps
        squares, share = gradient * gradient, _step_number(state) ** decay_power

        def average(name: str, axis: int | None = None) -> Tensor:
            new = squares if axis is None else _mean(squares, axis)
            return slots.write(name, slots.read(name, reduced=axis) * (1 - share) + new * share)

        if gradient.rank < 2:
            variance = average("variance")
        else:
            rows, columns = average("row_variance", -1), average("column_variance", -2)
            variance = rows / op.Max(_mean(rows, -2), floor) * columns
        return replace(update, direction=gradient / op.Sqrt(op.Max(variance, floor * floor)))

    return transform


def clip_by_rms(limit: float) -> Transformation:
    def transform(update: Update, _: OptimizerState) -> Update:
        return replace(update, scale=update.scale / op.Max(_rms(update.direction) / limit, 1.0))

    return transform


def scale_by_weight_rms(least: float) -> Transformation:
    def transform(update: Update, state: OptimizerState) -> Update:
        return replace(update, scale=update.scale * op.Max(_rms(state.weight), least))

    return transform


def _step_number(state: OptimizerState) -> Tensor:
    """The first step's is 1."""
    return state.scalars.write("count", state.scalars.read("count") + 1)


def _rms(x: Tensor) -> Tensor:
    return op.Sqrt(op.ReduceMean(x * x, keepdims=1))


def _mean(x: Tensor, axis: int) -> Tensor:
    """The axis stays negative, since a converted step applies the formula at every rank."""
    return op.ReduceMean(x, [axis], keepdims=1)
