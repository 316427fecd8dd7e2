"""Operators that work along some axes, and leave the others alone."""

from collections.abc import Sequence

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, Tensor, full, op, vector
from gradient_builders.core.batching import BatchContext, batching
from gradient_builders.formulas import biased


@batching(*traits.REDUCTION)
def reduction(
    ctx: BatchContext, x: Tensor, axes: Tensor | None = None, *, noop_with_empty_axes: int
) -> Sequence[Tensor] | None:
    if axes is not None and axes.shape != (0,):
        return ctx.again(x, ctx.axes(axes)) if isinstance(axes.shape[0], int) else None
    if noop_with_empty_axes:
        return ctx.again(x, axes)
    if ctx.rank(x) == 0:
        return ctx.again(x.unsqueeze(1), vector([1]), keepdims=0)
    return ctx.again(x, vector(range(1, x.rank)))


@batching(*traits.ALONG_AXIS, "Split", "OneHot", "LayerNormalization", f"{COMPOSITE}::LayerNorm")
def along_axis(ctx: BatchContext, x: Tensor, *rest: Tensor | None, axis: int) -> Sequence[Tensor]:
    return ctx.again(x, *rest, axis=axis if axis < 0 else axis + 1)


@batching("CumSum")
def cumulative_sum(ctx: BatchContext, x: Tensor, axis: Tensor) -> Sequence[Tensor]:
    return ctx.again(x, ctx.axes(axis))


@batching("LayerNormalization", over=None)
def layer_norm_with_own_weights(
    ctx: BatchContext, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int
) -> list[Tensor]:
    rank, ones = ctx.rank(x), full(ctx.sizes(x)[axis:], 1, x.dtype)
    standard, *statistics = ctx.again(ctx.whole(x), ones, axis=ctx.axis(axis))
    scaled = op.Mul(standard, ctx.aligned(scale, rank))
    return [biased(scaled, None if bias is None else ctx.aligned(bias, rank)), *statistics]
