"""Operators and meanings that came after opset 21.

Those that are missing here, such as Swish and SwiGLU, are expanded by their schemas.
"""

import math

from gradient_builders.core import (
    DataType,
    NodeContext,
    Tensor,
    arange,
    full,
    lowering,
    ones_like,
    op,
    scan,
    upgrade,
)


@upgrade("Mod", since=28)
def floored_mod(ctx: NodeContext, a: Tensor, b: Tensor, *, fmod: int) -> Tensor | None:
    if fmod or not a.is_float:
        return None
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Sign(rest) * op.Sign(b) < 0, rest + b, rest)


@upgrade("SpaceToDepth", since=28)
def space_to_depth(ctx: NodeContext, x: Tensor, *, blocksize: int, mode: str) -> Tensor | None:
    if mode == "DCR":
        return None
    y = op.SpaceToDepth(x, blocksize=blocksize)
    batch, _, height, width = y.sizes
    return y.reshape([batch, blocksize**2, x.size(1), height, width]).swapaxes(1, 2).reshape_like(y)


@upgrade("Gemm", since=29)
def gemm_of_any_rank(
    ctx: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor | None:
    if a.rank == 2:
        return None
    y = alpha * ((a.mT if transA and a.rank > 1 else a) @ (b.mT if transB else b))
    return y if c is None else y + beta * c


@upgrade("GatherND", since=29)
def gather_nd(ctx: NodeContext, x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return op.GatherND(x, indices.cast(DataType.INT64), batch_dims=batch_dims)


@upgrade("ScatterElements", "ScatterND", since=29)
def scatter_mean(
    ctx: NodeContext, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Tensor:
    scatter, indices = op[ctx.node.op_type], indices.cast(DataType.INT64)
    if reduction != "mean":
        return scatter(x, indices, updates, axis=axis, reduction=reduction)
    total = scatter(x, indices, updates, axis=axis, reduction="add")
    count = scatter(ones_like(x), indices, ones_like(updates), axis=axis, reduction="add")
    return (total if x.is_float else total - total % count) / count


@upgrade("HammingWindow", since=29)
def hamming_window(
    ctx: NodeContext,
    size: Tensor,
    *,
    alpha: float,
    beta: float,
    periodic: int,
    output_datatype: int,
) -> Tensor:
    """The default coefficients used to be 25/46 and 21/46."""
    length = size.cast(DataType.FLOAT)
    angles = op.Range(0.0, length, 1.0) * (2 * math.pi / (length if periodic else length - 1))
    return (alpha - beta * op.Cos(angles)).cast(DataType(output_datatype))


@lowering("RMSNormalization")
@lowering("SimplifiedLayerNormalization", when="read")  # the runtime's own name for it
def rms_normalization(
    ctx: NodeContext,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    wide = x if x.dtype == DataType.DOUBLE else x.cast(DataType(stash_type))
    axes = range(axis, 0 if axis < 0 else x.rank)
    root = op.Sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)
    return (wide / root).cast(scale.dtype) * scale


@lowering("Expm1")
def expm1(ctx: NodeContext, x: Tensor) -> Tensor:
    is_small = abs(x) < 0.5
    small = op.Where(is_small, x, 0)
    return op.Where(is_small, op.Tanh(small / 2) * (op.Exp(small) + 1), op.Exp(x) - 1)


@lowering("Log1p")
def log1p(ctx: NodeContext, x: Tensor) -> Tensor:
    small = op.Where(abs(x) < 0.5, x, 0)
    rounding_error = (small + 1) - 1 - small
    return op.Log(x + 1) - rounding_error / (small + 1)


@lowering("CumProd")
def cumulative_product(
    ctx: NodeContext, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int
) -> Tensor:
    """A scan, whose derivative needs no division and so is right at zeros."""
    shape, at = op.Shape(x), axis.cast(DataType.INT64).reshape([1]) % x.rank
    before, after = op.ReduceProd(shape.slice(0, 0, at)), op.ReduceProd(shape.slice(0, at + 1))

    def step(product: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        updated = product * factor
        return updated, product if exclusive else updated

    _, products = scan(
        step,
        [full([before, after], 1, x.dtype)],
        [x.reshape([before, op.Gather(shape, at), after]).swapaxes(0, 1)],
        scan_input_directions=[reverse],
        scan_output_directions=[reverse],
    )
    return products.swapaxes(0, 1).reshape(shape)


@lowering("TensorScatter")
def tensor_scatter(
    ctx: NodeContext,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: str,
) -> Tensor:
    axis %= cache.rank
    places = arange(update.size(axis)).unsqueeze(range(1, cache.rank - axis))
    if starts is not None:
        places = places + starts.unsqueeze(range(1, cache.rank))
    if mode == "circular":
        places = places % cache.size(axis)
    return op.ScatterElements(cache, places.expand_like(update), update, axis=axis)
