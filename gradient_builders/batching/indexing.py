"""Operators that pick or write elements by index."""

from collections.abc import Sequence

from gradient_builders.core import DataType, Tensor, op
from gradient_builders.core.batching import BatchContext, batching


@batching("Gather", over=None)
def gather(ctx: BatchContext, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= ctx.rank(x)
    if indices not in ctx.batched:
        return ctx.again(x, indices, axis=axis + 1)[0]
    if x not in ctx.batched:
        return ctx.again(x, indices)[0].moveaxis(axis, 0)
    tuples = indices.cast(DataType.INT64).unsqueeze(-1)
    y = op.GatherND(x.moveaxis(axis + 1, 1), tuples, batch_dims=1)
    picked, before = range(1, indices.rank), range(indices.rank, indices.rank + axis)
    return y.transpose(0, *before, *picked, *range(before.stop, y.rank))


@batching("GatherND", over=None)
def gather_nd(
    ctx: BatchContext, x: Tensor, indices: Tensor, *, batch_dims: int
) -> Sequence[Tensor]:
    if x not in ctx.batched and not batch_dims:
        return ctx.again(x, indices)
    return ctx.again(ctx.whole(x), ctx.whole(indices), batch_dims=batch_dims + 1)
