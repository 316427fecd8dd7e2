"""An update of the parameters, apart from where and in what chunks it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradient_builders.core import (
    DataType,
    Node,
    Rewriter,
    SparseRows,
    Tensor,
    add_at,
    constant,
    full,
    op,
)
from ortgrad.optim.transformations import Slots

WEIGHT = "weight"
"""The slot that holds the parameter itself."""


@dataclass
class Formula:
    """One parameter group's update, written for vectors of any length, or for stacks of matrices.

    Attributes:
        is_elementwise: Whether it may run on any range of the parameters' flat buffer. If not, it
            takes one parameter at a time.
        measured: What the global norm is taken of: the gradient, or its accumulated mean.
        idle: The next values in the rows that a sparse gradient leaves out, of the slots that move
            even there.
    """

    parameters: Sequence[str]
    gradient: Tensor
    measured: Tensor
    slots: Slots
    idle: dict[str, Tensor]
    is_elementwise: bool

    def squared_norm(self, gradient: Tensor | SparseRows, slots: Mapping[str, Tensor]) -> Tensor:
        values = gradient.values if isinstance(gradient, SparseRows) else gradient
        (measured,) = self._reading(slots, values)([self.measured])
        return op.ReduceSumSquare(measured, keepdims=0)

    def on(self, gradient: Tensor | SparseRows, slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The next values of `slots`. The rows of a sparse gradient must be distinct."""
        if not isinstance(gradient, SparseRows):
            return rewritten(self.slots.next, self._reading(slots, gradient))
        others = {**slots, **rewritten(self.idle, self._reading(slots, self.gradient))}
        rows = self.on_rows(gradient, slots)
        return {slot: with_rows(others[slot], gradient.indices, y) for slot, y in rows.items()}

    def on_rows(self, gradient: SparseRows, slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The next values of only those rows that have a gradient."""
        rows = {slot: op.Gather(x, gradient.indices) for slot, x in slots.items()}
        return self.on(gradient.values, rows)

    def assuming(self, conditions: Mapping[Tensor, bool]) -> "Formula":
        """The formula for when the host knows the conditions, without the slots that then stay."""
        decide, now = deciding(conditions), self.slots.now
        following, idle = (
            {slot: y for slot, y in rewritten(values, decide).items() if y is not now[slot]}
            for values in (self.slots.next, self.idle)
        )
        return replace(self, slots=replace(self.slots, next=following), idle=idle)

    def _reading(self, slots: Mapping[str, Tensor], gradient: Tensor) -> Rewriter:
        given = {self.slots.now[slot]: x for slot, x in slots.items()}
        return Rewriter({self.gradient: gradient, **given})


def rewritten(tensors: Mapping[str, Tensor], rewrite: Rewriter) -> dict[str, Tensor]:
    return dict(zip(tensors, rewrite(tensors.values()), strict=True))


def deciding(conditions: Mapping[Tensor, bool]) -> Rewriter:
    """Replaces each Where on one of the conditions by the branch that it takes."""

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        if node.op_type != "Where" or original.input() not in conditions:
            return None
        return [node.input(1 if conditions[original.input()] else 2)]

    return Rewriter(visit=visit)


def with_zero_for(gradient: Tensor) -> Rewriter:
    """Sets the gradient to zero, and leaves out the passes that would only add that zero."""
    zero = constant(0, gradient.dtype)

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        others = [x for x in node.inputs if x is not None and x is not zero]
        if len(others) == len(node.inputs):
            return None
        if node.op_type in ("Mul", "Neg") and not any(x.rank for x in others):
            return [zero]
        # A slot itself cannot stand for the sum: it may be overwritten while that is needed.
        return others if node.op_type == "Add" and others and others[0].node else None

    return Rewriter({gradient: zero}, visit)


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
