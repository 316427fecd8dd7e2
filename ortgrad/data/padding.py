"""Making one array of rows that differ in size."""

from collections.abc import Sequence

import numpy as np

from ortgrad.data.fields import Array, Field

IGNORED = -100


def stacked(
    rows: Sequence[Array], field: Field, filling: float | None = None, *, left: bool = False
) -> Array:
    """Each axis is padded to the field's fixed size, or else to the longest row's.

    The filling is by default 0, or for a target the label that does not count.
    """
    if filling is None:
        filling = ignored_label(field) if field.target and field.is_integer else 0
    shapes = [row.shape for row in rows] or [(1,) * (len(field.shape or (0,)) - 1)]
    longest = map(max, zip(*shapes, strict=True))
    shape = [max(field.size(axis + 1) or 0, size) for axis, size in enumerate(longest)]
    array = np.full((len(rows), *shape), filling, field.dtype)
    for index, row in enumerate(rows):
        start = shape[0] - len(row) if left else 0
        other_axes = map(slice, row.shape[1:]) if row.ndim > 1 else ()
        filled: tuple[int | slice, ...] = (index, slice(start, start + len(row)), *other_axes)
        array[filled] = row
    return array


def ignored_label(field: Field) -> int:
    return IGNORED if field.ignore_index is None else field.ignore_index
