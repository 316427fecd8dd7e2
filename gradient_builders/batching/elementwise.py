"""Operators that take any leading axes as they are: elementwise and random ones, above all."""

from collections.abc import Sequence

from gradient_builders import traits
from gradient_builders.core import Tensor, op
from gradient_builders.core.batching import BatchContext, batching


@batching(*traits.ELEMENTWISE - {"Clip", "PRelu"}, over=None)
def elementwise(ctx: BatchContext, *inputs: Tensor) -> Sequence[Tensor]:
    rank = max(map(ctx.rank, inputs))
    return ctx.again(*(ctx.aligned(x, rank) for x in inputs))


@batching("Clip", "Dropout", "Bernoulli", "RandomNormalLike", "RandomUniformLike")
@batching("Trilu", "Det", "com.microsoft::MatMulNBits")
def any_leading_axes(ctx: BatchContext, x: Tensor, *settings: Tensor | None) -> Sequence[Tensor]:
    """A random operator gets here even if `x` is shared, since each example draws anew."""
    return ctx.again(ctx.whole(x), *settings)


@batching("PRelu", over=None)
def prelu(ctx: BatchContext, x: Tensor, slope: Tensor) -> Sequence[Tensor]:
    return ctx.again(ctx.whole(x), ctx.aligned(slope, ctx.rank(x)))  # only the slope broadcasts


@batching("CastLike", over=None)
def cast_like(ctx: BatchContext, x: Tensor, like: Tensor) -> Tensor:
    y = op.Cast(x, to=int(like.dtype), **ctx.node.attrs)
    if x not in ctx.batched:
        ctx.shared.add(y)
    return y


@batching("QuantizeLinear", "DequantizeLinear")
def quantization(
    ctx: BatchContext, x: Tensor, scale: Tensor, *zero: Tensor, axis: int, block_size: int
) -> Sequence[Tensor] | None:
    if block_size:
        return None
    is_per_tensor = scale.shape in ((), (1,))
    return ctx.again(x, scale, *zero, **({} if is_per_tensor else {"axis": ctx.axis(axis)}))
