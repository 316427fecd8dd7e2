"""What a batch's gradients do to the state, as symbolic tensors.

`Transition` starts as the bare optimizer. Each of the functions after it wraps whatever the
transition does so far, as optax's wrappers do, so the features combine. An executor only places the
result: whole in one graph, or cut at the norm, with the host deciding `is_finite` and `is_due`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradient_builders.core import DataType, Rewriter, Spec, Tensor, constant, dims, op, placeholder
from ortgrad.optim import transformations
from ortgrad.optim.base import Optimizer
from ortgrad.optim.transformations import OptimizerState, Slots, Update
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.update import WEIGHT, Formula, rewritten, with_zero_for

AVERAGE, ACCUMULATED = "average", "accumulated"  # slots
TOTAL_STEPS, ACCUMULATED_WEIGHT = "schedule.total_steps", "accumulated_weight"  # scalars
RUN_START, RUN_STEPS = "schedule.run_start", "schedule.run_steps"  # scalars that `fit` sets
UPDATES, PENDING = "updates", "pending"  # counters


def rate_name(group: int) -> str:
    return f"group{group}.learning_rate" if group else "learning_rate"


def by_formula(
    optimizer: Optimizer, parameters: Sequence[str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[int, list[str]]:
    """A group's parameters by their formula's rank: 1 for vectors, 3 for stacks of matrices."""
    found: dict[int, list[str]] = {}
    for name in parameters:
        is_vector = optimizer.is_elementwise or len(shapes[name]) < 2
        found.setdefault(1 if is_vector else 3, []).append(name)
    return found


class Outcome(NamedTuple):
    """What the host learns of a batch."""

    loss: float = 0.0
    weight: float = 0.0
    rate: float = 0.0  # the first group's learning rate, after the schedule
    health: float = 0.0  # finite only if the loss and all gradients are
    overflowed: float = 0.0  # whether it was skipped for a loss scale that has now been lowered

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.health)


class Transition:
    """A formula for each parameter group, and the scalars that they share.

    Attributes:
        loss, weight: Inputs: the batch's loss, and what its mean was divided by.
        squared_norm: An input: the sum of the formulas' squared norms over all parameters.
        counters: Inputs, where they are needed: the number of `UPDATES` so far, and of the batches
            that are `PENDING` for the next one.
        scalars: Learning rates and the like. Those without a next value are the user's to change.
        report: The fields of an `Outcome`, as far as they apply.
        is_finite, is_due: Whether the batch is taken, and whether the parameters then move.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Sequence[tuple[Optimizer, Sequence[str]]],
        dtype: DataType,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._optimizer, self.dtype = optimizer, dtype
        self.scalars, self.counters = Slots(Spec(dtype, ())), Slots(Spec(DataType.INT64, ()))
        self.loss, self.weight, self.squared_norm = (placeholder(Spec(dtype, ())) for _ in range(3))
        self.is_finite = self.is_due = constant(True)
        rates = [self.scalars.read(rate_name(i), own.lr) for i, (own, _) in enumerate(groups)]
        if schedule := optimizer.schedule:
            step = self.count(UPDATES)
            if schedule.per_run:
                step, total = step - self.scalars.read(RUN_START), self.scalars.read(RUN_STEPS)
            else:
                total = self.scalars.read(TOTAL_STEPS, schedule.total_steps or 0)
            factor = schedule.factor(step, total)
            rates = [rate * factor for rate in rates]
        self.report = [self.loss, self.weight, rates[0]]
        self.formulas: list[Formula] = []
        for i, (own, parameters) in enumerate(groups):
            scalars = Slots(self.scalars.spec)
            for rank, names in by_formula(own, parameters, shapes).items():
                self.formulas.append(self._formula(own, names, rank, rates[i], scalars))
            for name, x in scalars.now.items():
                key = f"group{i}.{name}" if i else f"optimizer.{name}"
                self.scalars.initial[key], self.scalars.now[key] = scalars.initial[name], x
                self.scalars.write(key, scalars.next[name])

    @property
    def is_elementwise(self) -> bool:
        return all(formula.is_elementwise for formula in self.formulas)

    def count(self, counter: str) -> Tensor:
        return self.counters.read(counter).cast(self.dtype)

    def only_if(self, condition: Tensor) -> None:
        """Keep all state as it is unless `condition` holds."""
        changes = [(self.scalars.now, self.scalars.next)]
        for formula in self.formulas:
            changes += [(formula.slots.now, formula.slots.next), (formula.slots.now, formula.idle)]
        for now, following in changes:
            following |= {name: op.Where(condition, y, now[name]) for name, y in following.items()}

    def fed(
        self,
        loss: Tensor,
        weight: Tensor,
        counters: Mapping[str, Tensor],
        squared_norms: Sequence[Tensor],
    ) -> Rewriter:
        """Joins the transition to the backward pass, for an executor that places it whole."""
        given = {self.loss: loss, self.weight: weight}
        given |= {x: counters[name] for name, x in self.counters.now.items()}
        first, *others = Rewriter(given)(squared_norms)
        return Rewriter({**given, self.squared_norm: sum(others, first)})

    def _formula(
        self, optimizer: Optimizer, names: Sequence[str], rank: int, rate: Tensor, scalars: Slots
    ) -> Formula:
        slots = Slots(Spec(self.dtype, tuple(dims.fresh() for _ in range(rank))))
        state = OptimizerState(slots.read(WEIGHT), slots, scalars)
        gradient = placeholder(slots.spec)
        update = Update(self._clipped(gradient), rate)
        for transform in [transformations.ascend] * optimizer.maximize + optimizer.chain():
            update = transform(update, state)
        change = update.direction * update.scale
        kept = state.weight if update.keep is None else state.weight * update.keep
        slots.write(WEIGHT, kept - change)
        has_idle = optimizer.is_elementwise and not optimizer.leaves_other_rows
        idle = rewritten(slots.next, with_zero_for(gradient)) if has_idle else {}
        return Formula(names, gradient, gradient, slots, idle, optimizer.is_elementwise)

    def _clipped(self, gradient: Tensor) -> Tensor:
        if limit := self._optimizer.clip_norm:
            gradient = gradient * op.Min(limit / (op.Sqrt(self.squared_norm) + 1e-6), 1.0)
        if limit := self._optimizer.clip_value:
            gradient = op.Clip(gradient, -limit, limit)
        return gradient


def keep_moving_average(transition: Transition, decay: float) -> None:
    """Its bias is corrected as Adam's moments are, so the untrained weights have no part in it."""
    # 1 - decay ** n, by way of tanh: in float32 the subtraction would cancel most digits.
    tanh = op.Tanh((transition.count(UPDATES) + 1) * (-math.log(decay) / 2))
    step_size = (1 / tanh + 1) * ((1 - decay) / 2)
    for formula in transition.formulas:
        weight, average = formula.slots.read(WEIGHT), formula.slots.read(AVERAGE)
        for following in (formula.slots.next, formula.idle):
            following[AVERAGE] = average + (following.get(WEIGHT, weight) - average) * step_size


def accumulate_gradients(transition: Transition, batches: int) -> None:
    """Update once in so many batches. Each counts by its loss's weight, as in one large batch."""
    transition.is_due = transition.count(PENDING) >= float(batches - 1)
    transition.only_if(transition.is_due)
    goes_on = (~transition.is_due).cast(transition.dtype)
    weight = transition.scalars.read(ACCUMULATED_WEIGHT) + transition.weight
    transition.scalars.write(ACCUMULATED_WEIGHT, weight * goes_on)
    inverse = 1 / op.Where(weight > 0, weight, 1.0)
    for formula in transition.formulas:
        total = formula.slots.read(ACCUMULATED) + formula.gradient * transition.weight
        formula.measured = mean = total * inverse
        formula.slots.next |= rewritten(formula.slots.next, Rewriter({formula.gradient: mean}))
        formula.slots.write(ACCUMULATED, total * goes_on)


def skip_non_finite(transition: Transition, *, checks_loss: bool) -> None:
    """The norm is finite only if every gradient is."""
    health = transition.squared_norm
    if checks_loss:
        health = health + abs(transition.loss)
    transition.is_finite = health < math.inf
    transition.only_if(transition.is_finite)
    transition.report.append(health)


def adapt_loss_scale(transition: Transition, scale: LossScale) -> None:
    """It comes last, since a skipped batch is what lowers the scale."""
    transition.scalars.initial |= scale.initial
    transition.scalars.now |= scale.now
    transition.scalars.next |= scale.next(transition.loss, transition.squared_norm)
    is_lowered = transition.scalars.next[scale.NAME] < scale.factor
    transition.report.append(is_lowered.cast(transition.dtype))
