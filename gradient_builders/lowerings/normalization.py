"""The normalisations that are LayerNormalization in another shape, or plain arithmetic."""

from gradient_builders.core import NodeContext, Size, Tensor, dims, full, lowering, op, upgrade
from gradient_builders.core.ops import emit
from gradient_builders.formulas import moments, per_channel, widened


@lowering("InstanceNormalization", "GroupNormalization")
def group_norm(
    ctx: NodeContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float,
    num_groups: int | None,
) -> Tensor:
    rows = op.Flatten(x, axis=2)
    if num_groups is not None:
        width: Size = x.size(1) // num_groups * rows.size(1)
        rows = x.reshape([x.size(0) * num_groups, width])
    standard = op.LayerNormalization(rows, full([rows.size(1)], 1, x.dtype), epsilon=epsilon)
    return standard.reshape_like(x) * per_channel(scale, x) + per_channel(bias, x)


@lowering("MeanVarianceNormalization")
@upgrade("MeanVarianceNormalization", since=29)  # which gave it an epsilon
def mean_variance_norm(
    ctx: NodeContext, x: Tensor, *, axes: tuple[int, ...], epsilon: float = 1e-9
) -> Tensor:
    wide = widened(x)
    mean, variance = moments(wide, axes or range(x.rank))
    return ((wide - mean) / (op.Sqrt(variance) + epsilon)).cast(x.dtype)


@lowering("LpNormalization")
def lp_norm(ctx: NodeContext, x: Tensor, *, axis: int, p: int) -> Tensor:
    wide = widened(x)
    total = (abs(wide) if p == 1 else wide * wide).sum(axis, keepdims=True)
    total = op.Where(total.equal(0), float("inf"), total)  # a zero vector stays zero
    return (wide / (total if p == 1 else op.Sqrt(total))).cast(x.dtype)


@lowering("BatchNormalization", "InstanceNormalization", when="read")
def with_three_axes(ctx: NodeContext, x: Tensor, *parameters: Tensor) -> list[Tensor] | None:
    """For an input of unknown rank. These treat all axes after the channels alike."""
    if x.has_rank:
        return None
    node, merged = ctx.node, op.Reshape(x.unsqueeze(-1), [0, 0, -1]).assume(dims.unknown(3))
    y, *statistics = emit(
        node.op_type, [merged, *parameters], node.attrs, len(node.outputs)
    ).outputs
    return [y.reshape_like(x), *statistics]
