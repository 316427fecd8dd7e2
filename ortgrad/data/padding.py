"""Making one array of rows that differ in size."""

from collections.abc import Sequence

import numpy as np

from ortgrad.data.fields import Array, Field

IGNORED = -100


def stacked(rows: Sequence[Array], field: Field, filling: float | None = None) -> Array:
    """Each axis is filled up at its end, to the field's fixed size or else to the longest row's.

    The filling is by default 0, or for a target the label that does not count.
    """
    if filling is None:
        filling = ignored_label(field) if field.target and field.is_integer else 0
    rank = rows[0].ndim if rows else len(field.shape or (0,)) - 1
    longest = [max((row.shape[axis] for row in rows), default=1) for axis in range(rank)]
    shape = [max(field.size(axis + 1) or 0, size) for axis, size in enumerate(longest)]
    array = np.full((len(rows), *shape), filling, field.dtype)
    for index, row in enumerate(rows):
        filled: tuple[int | slice, ...] = (index, *map(slice, row.shape))
        array[filled] = row
    return array


def ignored_label(field: Field) -> int:
    return IGNORED if field.ignore_index is None else field.ignore_index
