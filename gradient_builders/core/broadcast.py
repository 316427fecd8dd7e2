"""Undoing a broadcast."""

from gradient_builders.core import dims
from gradient_builders.core.ops import arange, constant, op, vector
from gradient_builders.core.spec import DataType
from gradient_builders.core.tensor import Tensor


def unbroadcast(gradient: Tensor, like: Tensor) -> Tensor:
    """Sum `gradient` over the axes along which `like` was broadcast to its shape."""
    if like.spec.shape == ():
        return gradient if gradient.spec.shape == () else gradient.sum()
    if not (gradient.has_rank and like.has_rank):
        return _unbroadcast_any_rank(gradient, like)
    extra = gradient.rank - like.rank
    pairs = list(
        enumerate(zip(dims.aligned(like.shape, gradient.rank), gradient.shape, strict=True))
    )
    fixed = [axis for axis, (size, full) in pairs if size == 1 and full != 1]
    unproved = [
        axis for axis, (size, full) in pairs if not isinstance(size, int) and full not in (size, 1)
    ]
    if not unproved and fixed == list(range(extra)):
        return gradient.sum(fixed)
    gradient = gradient.sum(fixed, keepdims=True).squeeze(range(extra))
    if not unproved:
        return gradient
    axes = [axis - extra for axis in unproved]
    spare = constant(range(like.rank, like.rank + len(axes)), DataType.INT64)
    sizes = vector([like.size(axis) for axis in axes])
    return _sum_where_one(gradient, constant(axes), sizes, spare).reshape(op.Shape(like))


def _unbroadcast_any_rank(gradient: Tensor, like: Tensor) -> Tensor:
    shape, rank = op.Shape(like), op.Shape(op.Shape(gradient))
    sizes = op.Concat(op.Expand([1], rank - op.Shape(shape)), shape, axis=0)
    axes = arange(rank)
    return _sum_where_one(gradient, axes, sizes, axes + rank).reshape(shape)


def _sum_where_one(x: Tensor, axes: Tensor, sizes: Tensor, spare: Tensor) -> Tensor:
    """Sum over each of `axes` whose size is 1, and in place of each other over a `spare` one.

    Picking the axes with NonZero would be shorter, but on CUDA it waits for the device.
    """
    chosen = op.Where(sizes.equal(1), axes, spare)
    return op.ReduceSum(op.Unsqueeze(x, spare), chosen, keepdims=1)
