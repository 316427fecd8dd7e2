"""An optimizer's work as symbolic tensors, apart from where and in what chunks it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gradient_builders.core import (
    DataType,
    Node,
    Rewriter,
    SparseRows,
    Spec,
    Tensor,
    add_at,
    constant,
    dims,
    emitting,
    full,
    op,
    placeholder,
)
from ortgrad.optim import transformations
from ortgrad.optim.base import Optimizer
from ortgrad.optim.transformations import OptimizerState, Slots, Update

WEIGHT = "weight"
"""The slot that holds the parameter itself."""
TOTAL_STEPS = "schedule.total_steps"


def rate_name(group: int) -> str:
    return f"group{group}.learning_rate" if group else "learning_rate"


@dataclass(frozen=True)
class Formula:
    """One group's update, element by element, written for vectors of any length."""

    parameters: Sequence[str]
    gradient: Tensor
    slots: Slots
    leaves_other_rows: bool

    def on(self, gradient: Tensor | SparseRows, slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The next values of `slots`. For a gradient of distinct rows, those of the rows alone."""
        if isinstance(gradient, SparseRows):
            rows = {slot: op.Gather(x, gradient.indices) for slot, x in slots.items()}
            return self.on(gradient.values, rows)
        given = {self.slots.now[slot]: x for slot, x in slots.items()}
        results = Rewriter({self.gradient: gradient, **given})(self.slots.next.values())
        return dict(zip(self.slots.next, results, strict=True))

    def without_gradient(self) -> dict[str, Tensor]:
        """The next values of the slots where the gradient is zero, with no pass to add that."""
        zero = constant(0, self.gradient.dtype)

        def visit(node: Node, _original: Node) -> list[Tensor] | None:
            others = [x for x in node.inputs if x is not None and x is not zero]
            if len(others) == len(node.inputs):
                return None
            if node.op_type in ("Mul", "Neg") and not any(x.rank for x in others):
                return [zero]
            # A slot itself cannot stand for the sum: it may be overwritten while that is needed.
            return others if node.op_type == "Add" and others and others[0].node else None

        results = Rewriter({self.gradient: zero}, visit)(self.slots.next.values())
        return dict(zip(self.slots.next, results, strict=True))


def with_rows(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return op.ScatterND(table, indices.unsqueeze(1), rows)


def distinct(rows: SparseRows, table: Tensor) -> SparseRows:
    """The same gradient with each row once. Sorting does it, since CUDA has no Unique."""
    positive = rows.indices % table.size(0)
    ordered, order = op.TopK(positive, [positive.size(0)], largest=0, outputs=2)
    before = op.Concat(np.array([-1]), ordered, axis=0).slice(0, 0, -1)
    is_new = ordered > before
    indices = op.Compress(ordered, is_new, axis=0)
    places = op.CumSum(is_new.cast(DataType.INT64), 0) - 1
    zeros = full([indices.size(0), *table.sizes[1:]], 0, table.dtype)
    return SparseRows(indices, add_at(zeros, places, op.Gather(rows.values, order), 0))


class UpdatePlan:
    """A formula for each group, and the scalars that they read.

    Attributes:
        scalars: Learning rates and the like. Those without a next value are the user's to change.
        squared_norm: Of all gradients. It is finite only if they are.
        rate: The first group's learning rate in this step, after the schedule.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Sequence[tuple[Optimizer, Sequence[str]]],
        gradients: Sequence[Tensor],
        step: Tensor,
    ) -> None:
        self._optimizer, self._dtype = optimizer, gradients[0].dtype
        self.scalars = Slots(Spec(self._dtype, ()))
        with emitting(name="optimizer", internal=True):
            squares = (op.ReduceSumSquare(gradient, keepdims=0) for gradient in gradients)
            self.squared_norm = reduce(Tensor.__add__, squares)
            rates = [self.scalars.read(rate_name(i), o.lr) for i, (o, _) in enumerate(groups)]
            if schedule := optimizer.schedule:
                total = self.scalars.read(TOTAL_STEPS, schedule.total_steps or 0)
                factor = schedule.factor(step.cast(self._dtype), total)
                rates = [rate * factor for rate in rates]
            self.rate = rates[0]
            self.formulas = [
                self._formula(f"group{i}" if i else "optimizer", own, parameters, rates[i])
                for i, (own, parameters) in enumerate(groups)
                if parameters
            ]

    def _formula(
        self, prefix: str, optimizer: Optimizer, parameters: Sequence[str], rate: Tensor
    ) -> Formula:
        slots, scalars = Slots(Spec(self._dtype, (dims.fresh(),))), Slots(self.scalars.spec)
        state = OptimizerState(slots.read(WEIGHT), slots, scalars)
        gradient = placeholder(slots.spec)
        update = Update(self._clipped(gradient), rate)
        for transform in [transformations.ascend] * optimizer.maximize + optimizer.chain():
            update = transform(update, state)
        change = update.direction * update.scale
        kept = state.weight if update.keep is None else state.weight * update.keep
        slots.write(WEIGHT, kept - change)
        for name, x in scalars.now.items():
            key = f"{prefix}.{name}"
            self.scalars.initial[key], self.scalars.now[key] = scalars.initial[name], x
            self.scalars.write(key, scalars.next[name])
        return Formula(parameters, gradient, slots, optimizer.leaves_other_rows)

    def _clipped(self, gradient: Tensor) -> Tensor:
        if limit := self._optimizer.clip_norm:
            gradient = gradient * op.Min(limit / (op.Sqrt(self.squared_norm) + 1e-6), 1.0)
        if limit := self._optimizer.clip_value:
            gradient = op.Clip(gradient, -limit, limit)
        return gradient
