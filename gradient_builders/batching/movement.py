"""Operators that rearrange, join or repeat elements, and those that read only a shape."""

from collections.abc import Sequence

from gradient_builders.core import Tensor, arange, op, vector
from gradient_builders.core.batching import BatchContext, batching
from gradient_builders.core.sizes import product


@batching("Shape")
def shape(ctx: BatchContext, x: Tensor, *, start: int, end: int | None) -> Tensor:
    axes = range(ctx.rank(x))[start:end]
    ctx.shared.add(sizes := op.Shape(x, start=axes.start + 1, end=axes.stop + 1))
    return sizes


@batching("Size")
def size(ctx: BatchContext, x: Tensor) -> Tensor:
    ctx.shared.add(count := vector([product(ctx.sizes(x))]).reshape([]))
    return count


@batching("Reshape")
def reshape(ctx: BatchContext, x: Tensor, sizes: Tensor, *, allowzero: int) -> Sequence[Tensor]:
    return ctx.again(x, vector([ctx.size if allowzero else 0, sizes]))


@batching("Flatten")
def flatten(ctx: BatchContext, x: Tensor, *, axis: int) -> Tensor:
    sizes = ctx.sizes(x)
    return x.reshape([ctx.size, product(sizes[:axis]), product(sizes[axis:])])


@batching("Squeeze")
def squeeze(ctx: BatchContext, x: Tensor, axes: Tensor | None = None) -> Sequence[Tensor] | None:
    names_axes = axes is not None and isinstance(axes.shape[0], int) and axes.shape[0]
    return ctx.again(x, ctx.axes(axes)) if axes is not None and names_axes else None


@batching("Unsqueeze")
def unsqueeze(ctx: BatchContext, x: Tensor, axes: Tensor) -> Sequence[Tensor] | None:
    (y,) = ctx.outputs
    return ctx.again(x, ctx.axes(axes, y.rank)) if y.has_rank else None


@batching("Transpose")
def transpose(ctx: BatchContext, x: Tensor, *, perm: tuple[int, ...] | None) -> Sequence[Tensor]:
    return ctx.again(x, perm=[0, *map(ctx.axis, perm or reversed(range(ctx.rank(x))))])


@batching("Expand")
def expand(ctx: BatchContext, x: Tensor, sizes: Tensor) -> Sequence[Tensor] | None:
    (y,) = ctx.outputs
    return ctx.again(ctx.aligned(x, y.rank), sizes) if y.has_rank else None


@batching("Tile")
def tile(ctx: BatchContext, x: Tensor, repeats: Tensor) -> Sequence[Tensor]:
    return ctx.again(x, vector([1, repeats]))


@batching("Slice")
def slice_(
    ctx: BatchContext,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Sequence[Tensor]:
    axes = arange(starts.size(0)).cast(starts.dtype) if axes is None else axes
    return ctx.again(x, starts, ends, ctx.axes(axes), steps)


@batching("Pad")
def pad(
    ctx: BatchContext,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Sequence[Tensor]:
    if axes is not None:
        return ctx.again(x, pads, value, ctx.axes(axes))
    rank = ctx.rank(x)
    return ctx.again(x, vector([0, pads.slice(0, 0, rank), 0, pads.slice(0, rank)]), value)


@batching("Concat", "GatherElements", "ScatterElements", over=None)
def all_along_axis(ctx: BatchContext, *inputs: Tensor, axis: int) -> Sequence[Tensor]:
    return ctx.again(*map(ctx.whole, inputs), axis=ctx.axis(axis))
