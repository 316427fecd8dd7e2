"""What operators meant in opsets 7 to 20, said in opset 21."""

from collections.abc import Sequence
from typing import Any

from gradient_builders.core import NodeContext, Tensor, constant, op, upgrade
from gradient_builders.formulas import unless_empty

_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]


@upgrade("Squeeze", "Unsqueeze", "ReduceSum", before=13)
@upgrade(*(f"Reduce{name}" for name in _REDUCTIONS), before=18)
def axes_as_input(
    ctx: NodeContext, x: Tensor, *, axes: tuple[int, ...] | None, keepdims: int | None
) -> Tensor:
    return op[ctx.node.op_type](x, axes or None, keepdims=keepdims)


@upgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def over_trailing_axes(ctx: NodeContext, x: Tensor, *, axis: int) -> Tensor:
    function = op[ctx.node.op_type]
    if axis == -1 or (x.has_rank and axis == x.rank - 1):
        return function(x, axis=-1)
    return function(op.Flatten(x, axis=axis), axis=-1).reshape_like(x)


@upgrade("Split", before=18)
def split(
    ctx: NodeContext,
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int,
    split: tuple[int, ...] | None,
) -> tuple[Tensor, ...]:
    count, given = len(ctx.outputs), split or unless_empty(sizes)
    return op.Split(
        x, given, axis=axis, num_outputs=count if given is None else None, outputs=count
    )


@upgrade("Slice", before=10)
def slice_(
    ctx: NodeContext,
    x: Tensor,
    *,
    starts: tuple[int, ...],
    ends: tuple[int, ...],
    axes: tuple[int, ...] | None,
) -> Tensor:
    return op.Slice(x, starts, ends, axes)


@upgrade("Clip", before=11)
def clip(ctx: NodeContext, x: Tensor) -> Tensor:
    return op.Clip(x, ctx.node.attrs.get("min"), ctx.node.attrs.get("max"))


@upgrade("Pad", before=11, since=2)
def pad(ctx: NodeContext, x: Tensor, *, pads: tuple[int, ...], mode: str, value: float) -> Tensor:
    return op.Pad(x, pads, value or None, mode=mode)


@upgrade("TopK", before=10)
def top_k(ctx: NodeContext, x: Tensor, *, k: int, axis: int) -> tuple[Tensor, ...]:
    return op.TopK(x, [k], axis=axis, outputs=2)


@upgrade("Scatter", before=21)
def scatter(ctx: NodeContext, *inputs: Tensor, axis: int) -> Tensor:
    return op.ScatterElements(*inputs, axis=axis)


@upgrade("Dropout", before=12, since=7)
def dropout(ctx: NodeContext, x: Tensor, *, ratio: float) -> Tensor:
    """No mask: these opsets do not say what it holds when nothing is dropped."""
    return op.Dropout(x, constant(ratio))


@upgrade("BatchNormalization", before=14, since=7)
def batch_normalization(
    ctx: NodeContext, x: Tensor, *stored: Tensor, epsilon: float, momentum: float, spatial: int = 1
) -> Sequence[Tensor]:
    """Further outputs ask for training. Runtimes differ on the two saved ones, so they are lost."""
    attrs: dict[str, Any] = {"epsilon": epsilon, "momentum": momentum}
    count = 1
    if any(y.name != "" for y in ctx.outputs[1:]):
        attrs["training_mode"], count = 1, 3
    if spatial:
        return op.BatchNormalization(x, *stored, outputs=count, **attrs)
    flat = op.Flatten(x), *(s.reshape([-1]) for s in stored)
    results = op.BatchNormalization(*flat, outputs=count, **attrs)
    return [y.reshape_like(like) for y, like in zip(results, (x, *stored[2:]), strict=False)]


@upgrade("GroupNormalization", before=21)
def group_normalization(
    ctx: NodeContext, x: Tensor, *per_group: Tensor, num_groups: int, epsilon: float
) -> Tensor:
    sizes = [num_groups, x.size(1) // num_groups]
    per_channel = (op.Expand(p.unsqueeze(1), sizes).reshape([-1]) for p in per_group)
    return op.GroupNormalization(x, *per_channel, num_groups=num_groups, epsilon=epsilon)


@upgrade("Upsample", before=21, since=7)
def upsample(
    ctx: NodeContext,
    x: Tensor,
    factors: Tensor | None = None,
    *,
    mode: str,
    scales: tuple[float, ...] | None,
) -> Tensor:
    return _resize_from_corner(x, constant(scales) if factors is None else factors, mode, "floor")


@upgrade("Resize", before=11)
def resize_by_scales(ctx: NodeContext, x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    """The runtime's "nearest" rounds down along axes that grow, and up along those that shrink."""
    known = None if scales.data is None else scales.data.numpy()
    if mode != "nearest" or (known is not None and known.min() >= 1):
        return _resize_from_corner(x, scales, mode, "floor")
    if known is None:
        down, up = op.Min(scales, 1.0), op.Max(scales, 1.0)
    else:
        down, up = constant(known.clip(max=1)), constant(known.clip(min=1))
    return _resize_from_corner(_resize_from_corner(x, down, mode, "ceil"), up, mode, "floor")


def _resize_from_corner(x: Tensor, scales: Tensor, mode: str, rounding: str) -> Tensor:
    return op.Resize(
        x,
        None,
        scales,
        mode=mode,
        nearest_mode=rounding,
        coordinate_transformation_mode="asymmetric",
    )


@upgrade("Resize", before=13, since=11)
def resize_with_empty_inputs(ctx: NodeContext, x: Tensor, *options: Tensor | None) -> Tensor:
    return op.Resize(x, *map(unless_empty, options), **ctx.node.attrs)


@upgrade("GridSample", before=20)
def grid_sample(ctx: NodeContext, x: Tensor, grid: Tensor, *, mode: str) -> Tensor:
    return op.GridSample(
        x, grid, outputs=None, **{**ctx.node.attrs, "mode": mode.removeprefix("bi")}
    )


@upgrade("RoiAlign", before=16)
def roi_align(ctx: NodeContext, *inputs: Tensor) -> Tensor:
    unshifted = {"coordinate_transformation_mode": "output_half_pixel"}
    return op.RoiAlign(*inputs, outputs=None, **{**ctx.node.attrs, **unshifted})


@upgrade("DFT", before=20)
def dft(
    ctx: NodeContext,
    x: Tensor,
    length: Tensor | None = None,
    *,
    axis: int,
    inverse: int,
    onesided: int,
) -> Tensor:
    return op.DFT(x, length, axis, inverse=inverse, onesided=onesided)
