"""`x[...]`, as NumPy reads it."""

from __future__ import annotations

import operator
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

import gradient_builders.core.ops as ops  # as modules, because the three need each other
import gradient_builders.core.tensor as tensors
from gradient_builders.core import dims
from gradient_builders.core.spec import DataType
from gradient_builders.errors import OrtgradError

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Tensor


def getitem(x: Tensor, key: Any) -> Tensor:
    items = [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]
    unnamed = x.rank - sum(map(_axes_taken, items))
    if unnamed < 0 or sum(item is ... for item in items) > 1:
        raise OrtgradError(f"{x.label} is {x.spec}, and has too many indices, or ... twice.")

    # Slices and new axes come first. The indices are kept by their axis in that result.
    indices: dict[int, Tensor] = {}
    axis = 0
    for item in items:
        if item is None:
            x = x.unsqueeze(axis)
        elif isinstance(item, slice):
            x = _sliced(x, axis, item)
        elif item is not ...:
            indices |= enumerate(_positions(x, axis, item), axis)
        axis += unnamed if item is ... else max(_axes_taken(item), 1)

    if len(indices) < 2 or not any(index.rank for index in indices.values()):
        for axis, index in reversed(indices.items()):
            x = ops.op.Gather(x, index, axis=axis)
        return x
    places = [place for place, item in enumerate(items) if isinstance(item, tensors.Tensor)]
    are_adjacent = places[-1] - places[0] == len(places) - 1
    return _gathered(x, indices, min(indices) if are_adjacent else 0)


def _checked(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    index = item if isinstance(item, tensors.Tensor) else ops.constant(item)
    if index.dtype.is_integer():
        return index.cast(DataType.INT64)
    if index.dtype == DataType.BOOL and index.rank:
        return index
    raise OrtgradError(
        f"A tensor cannot be indexed with {item!r}. Give integers, or a mask of booleans."
    )


def _axes_taken(item: Any) -> int:
    if isinstance(item, tensors.Tensor) and item.dtype == DataType.BOOL:
        return item.rank
    return int(item is not None and item is not ...)


def _sliced(x: Tensor, axis: int, span: slice) -> Tensor:
    start, stop, step = span.start, span.stop, 1 if span.step is None else operator.index(span.step)
    if not step:
        raise OrtgradError("A slice's step is 0. Give another, or none.")
    if step < 0:  # reversed first, since Slice clamps a backward start otherwise than NumPy
        x = x.slice(axis, -1, -tensors.END, -1)
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    if start is None and stop is None and abs(step) == 1:
        return x
    return x.slice(
        axis, 0 if start is None else start, tensors.END if stop is None else stop, abs(step)
    )


def _positions(x: Tensor, axis: int, index: Tensor) -> list[Tensor]:
    """The integer indices for each axis that `index` covers."""
    if index.dtype == DataType.BOOL:
        end = axis + index.rank
        if dims.differ(index.shape, x.shape[axis:end]):
            raise OrtgradError(f"A mask of {index.spec} does not fit axis {axis} on of {x.spec}.")
        found = ops.op.NonZero(index.checked(x.sizes[axis:end]))
        return [ops.op.Gather(found, row) for row in range(index.rank)]
    size, known = x.shape[axis], index.value
    if isinstance(size, int) and known is not None and np.any((known < -size) | (known >= size)):
        raise OrtgradError(f"The index {known} is outside axis {axis} of {x.label}, {x.spec}.")
    return [index]


def _gathered(x: Tensor, indices: dict[int, Tensor], place: int) -> Tensor:
    """Several indices are broadcast together, and their axes go to `place`."""
    others = [axis for axis in range(x.rank) if axis not in indices]
    common = reduce(operator.add, indices.values())
    tuples = ops.op.Concat(
        *(i.expand_like(common).unsqueeze(-1) for i in indices.values()), axis=-1
    )
    picked = ops.op.GatherND(x.transpose(*indices, *others), tuples)
    rest = range(common.rank, common.rank + len(others))
    return picked.transpose(*rest[:place], *range(common.rank), *rest[place:])
