"""Resize. In every mode it is a linear map of each axis in turn.

The map is not worked out here. The runtime is asked for it, by resizing unit vectors, so the
gradient follows every rounding and every quirk of the kernel that runs the forward pass.
"""

from typing import Any

from gradient_builders.core import (
    Context,
    DataType,
    Size,
    Tensor,
    add_at,
    full,
    gradient,
    op,
    scalar,
    vector,
)
from gradient_builders.windows.window import fixed

FLOAT, INT64 = DataType.FLOAT, DataType.INT64
LONGEST_DENSE_AXIS = 2048


@gradient("Resize", wrt=[0])
def resize(ctx: Context, dy: Tensor, *, antialias: int) -> Tensor:
    x, y = ctx.inputs[0], ctx.outputs[0]
    for position, axis in enumerate(_axes(ctx)):
        if x.shape[axis] != y.shape[axis]:
            # A signal, unlike an image, may well be too long for a matrix of its length squared.
            length = fixed(x.size(axis), LONGEST_DENSE_AXIS + (x.rank == 3))
            pull_back = _banded if length > LONGEST_DENSE_AXIS and not antialias else _dense
            dy = pull_back(ctx, dy, axis, position)
    return dy


def _axes(ctx: Context) -> list[int]:
    rank = ctx.inputs[0].rank
    return [axis % rank for axis in ctx.attrs["axes"] or range(rank)]


def _dense(ctx: Context, dy: Tensor, axis: int, position: int) -> Tensor:
    places = op.Range(0, scalar(ctx.inputs[0].size(axis)), 1)
    matrix = _resized(ctx, places.unsqueeze(1).equal(places), position).cast(dy.dtype)
    if axis == dy.rank - 2:
        return matrix @ dy
    return (dy.moveaxis(axis, -1) @ matrix.mT).moveaxis(-1, axis)


def _banded(ctx: Context, dy: Tensor, axis: int, position: int) -> Tensor:
    """An output reads only inputs near its nearest one, so a few combs tell all their weights."""
    size = ctx.inputs[0].size(axis)
    radius = {"nearest": 0, "linear": 1, "cubic": 2}[ctx.attrs["mode"]]
    period, places = 2 * radius + 1, op.Range(0, scalar(size), 1)
    phases = op.Range(0, period, 1).unsqueeze(1)
    weights = _resized(ctx, phases.equal(places % period), position).cast(dy.dtype)
    nearest = {"mode": "nearest", "nearest_mode": None, "exclude_outside": None} if radius else {}
    first = _resized(ctx, places.unsqueeze(0), position, **nearest).cast(INT64) - radius
    sources = op.Clip(first + (phases - first) % period, 0, scalar(size - 1))
    *others, length = (last := dy.moveaxis(axis, -1)).sizes
    shares = (last.unsqueeze(-2) * weights).reshape([*others, length * period])
    zeros = full([*others, size], 0, dy.dtype)
    return add_at(zeros, sources.reshape([-1]), shares, dy.rank - 1).moveaxis(-1, axis)


def _resized(ctx: Context, rows: Tensor, position: int, **changes: Any) -> Tensor:
    """Each of `rows`, resized as the node resizes the axis at `position` of its `axes`."""
    x, y = ctx.inputs[0], ctx.outputs[0]
    roi, scales, sizes = (_present(ctx.optional(i)) for i in (1, 2, 3))
    attrs = ctx.node.attrs | {"axes": None, "extrapolation_value": None} | changes
    count, length = rows.sizes

    def own(entries: Tensor, offset: int = 0) -> Tensor:
        return entries.slice(0, position + offset, position + offset + 1)

    # The rows get a second axis. The runtime copies a tensor that keeps its shape, whatever the
    # scales, so that axis grows whenever the node changes the shape of its own input.
    height: Size = 1
    new_height = (~op.Shape(x).equal(op.Shape(y))).cast(INT64).max(keepdims=True) + 1
    if sizes is None:
        assert scales is not None
        targets = [vector([1, 1, new_height, own(scales)], FLOAT), None]
    elif (policy := ctx.attrs["keep_aspect_ratio_policy"]) == "stretch":
        targets = [None, vector([count, 1, new_height, own(sizes)])]
    else:  # the second axis stands in for the one that sets the scale of all
        old = op.Gather(op.Shape(x), _axes(ctx))
        choose = op.ArgMin if policy == "not_larger" else op.ArgMax
        deciding = choose(sizes.cast(FLOAT) / old.cast(FLOAT))
        height, attrs["axes"] = op.Gather(old, deciding), (2, 3)
        targets = [None, vector([op.Gather(sizes, deciding), own(sizes)])]
    region = None
    if roi is not None and ctx.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        others = 1 if attrs["axes"] else 3
        region = vector([*[0] * others, own(roi), *[1] * others, own(roi, len(_axes(ctx)))], FLOAT)
    images = op.Expand(rows.cast(FLOAT).unsqueeze([1, 2]), [count, 1, height, length])
    resized = op.Resize(images, region, *targets, **attrs).slice(2, 0, 1)
    return resized.reshape([count, y.size(_axes(ctx)[position])])


def _present(x: Tensor | None) -> Tensor | None:
    """Exporters leave an input out by giving an empty one."""
    return None if x is None or x.spec.shape == (0,) else x
