"""Operators that pick elements."""

import numpy as np

from gradient_builders.core import (
    Context,
    DataType,
    Partial,
    Piece,
    Rows,
    Tensor,
    add_at,
    gradient,
    op,
    scalar,
    scatter_add,
    zeros_like,
)
from gradient_builders.core.values import slice_of


@gradient("Gather", wrt=[0])
def gather(ctx: Context, dy: Tensor, *, axis: int) -> Tensor | Partial:
    x, indices = ctx.inputs
    axis %= x.rank
    sizes = x.sizes
    size = sizes[axis]
    if indices.value is not None and indices.value.size == 1 and isinstance(size, int):
        start = indices.value.item() % size
        sizes[axis] = 1
        return Piece(dy.reshape(sizes), axis, start, start + 1)
    flat = indices.reshape([-1]).cast(DataType.INT64)
    sizes[axis] = flat.size(0)
    rows = dy.reshape(sizes)
    return Rows(flat, rows) if axis == 0 else add_at(zeros_like(x), flat, rows, axis)


@gradient("Slice", wrt=[0])
def slice_(ctx: Context, dy: Tensor) -> Tensor | Partial:
    x, starts, ends = ctx.inputs[:3]
    axes, steps = ctx.optional(3), ctx.optional(4)
    listed = np.arange(starts.shape[0]) if axes is None else axes.value  # type: ignore[call-overload]
    assert listed is not None
    along = listed.tolist()
    size = x.size(along[0])
    if (
        len(along) == 1
        and isinstance(size, int)
        and starts.value is not None
        and ends.value is not None
        and (steps is None or (steps.value is not None and steps.value.item() == 1))
    ):
        taken = slice_of(size, starts.value.item(), ends.value.item(), 1)
        return Piece(dy, along[0] % x.rank, taken.start, taken.start + len(taken))
    for i, axis in enumerate(along):
        bounds = [t if t is None else t.slice(0, i, i + 1) for t in (starts, ends, steps)]
        positions = op.Slice(
            op.Range(0, scalar(x.size(axis)), 1), bounds[0], bounds[1], [0], bounds[2]
        )
        sizes = dy.sizes
        sizes[axis] = x.size(axis)
        dy = add_at(op.Expand(scalar(0, x.dtype), sizes), positions, dy, axis)
    return dy


@gradient("GatherElements", wrt=[0])
def gather_elements(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    x, indices = ctx.inputs
    return scatter_add(zeros_like(x), indices, dy, axis)


@gradient("ScatterElements", wrt=[0, 2])
def scatter_elements(
    ctx: Context, dy: Tensor, *, axis: int, reduction: str
) -> tuple[Tensor, Tensor]:
    assert reduction == "add"
    return dy, op.GatherElements(dy, ctx.inputs[1], axis=axis)
