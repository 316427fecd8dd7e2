"""Dealing the rows of several batches of tokens anew, by length, so that little is padding."""

from collections.abc import Mapping, Sequence

import numpy as np

from ortgrad.data.batch import row_count
from ortgrad.data.fields import Array, Field

_TOKENS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def as_given(
    batches: Sequence[Mapping[str, Array]], fields: Sequence[Field]
) -> list[tuple[dict[str, Array], Array]]:
    """Each batch, with its rows' places among the rows of all of them."""
    ends = np.cumsum([row_count(batch, fields) for batch in batches])
    return list(zip(map(dict, batches), np.split(np.arange(ends[-1]), ends[:-1]), strict=True))


def by_length(
    batches: Sequence[Mapping[str, Array]],
    fields: Sequence[Field],
    wanted: Array | None = None,
) -> list[tuple[dict[str, Array], Array]]:
    """As `as_given`, for batches of the same sizes whose rows have similar lengths.

    Rows must not depend on one another. With `wanted`, a flag for each row, only those are kept.
    Where less padding could change a row's result, the batches stay as they are.
    """
    if not (side := _padded_side(batches, fields)):
        return as_given(batches, fields)
    by_row = [field.name for field in fields if field.per_row and field.shape != ()]
    # The widest batch's size goes to the longest rows, so no batch gains tokens.
    shapes = sorted((batch["attention_mask"].shape for batch in batches), key=lambda x: -x[1])
    ends, width = np.cumsum([rows for rows, _ in shapes]), shapes[0][1]

    def widened(name: str, x: Array) -> Array:
        return np.pad(x[:, ::side], [(0, 0), (0, width - x.shape[1])]) if name in _TOKENS else x

    def cut(name: str, own: Array) -> Array:
        x = rows[name][own]
        return x[:, : max(lengths[own[0]], 1)][:, ::side].copy() if name in _TOKENS else x

    rows = {name: np.concatenate([widened(name, x[name]) for x in batches]) for name in by_row}
    lengths = np.count_nonzero(rows["attention_mask"], axis=1)
    order = np.argsort(-lengths, kind="stable")
    parts = np.split(order if wanted is None else order[wanted[order]], ends[:-1])
    return [({**batches[0], **{n: cut(n, own) for n in by_row}}, own) for own in parts if len(own)]


def _padded_side(batches: Sequence[Mapping[str, Array]], fields: Sequence[Field]) -> int | None:
    """1 for the right and -1 for the left, which moves a text unless its positions are given."""
    inputs = {field.name: field for field in fields if not (field.target or field.optional)}
    if "attention_mask" not in inputs or inputs.keys() - _TOKENS:
        return None
    if any(len(field.shape or ()) != 2 or field.size(1) for field in inputs.values()):
        return None
    if any(len({batch[name].shape for name in inputs}) > 1 for batch in batches):
        return None
    masks = [batch["attention_mask"] != 0 for batch in batches]
    for side in (1, -1) if "position_ids" in inputs else (1,):
        if all((x[:, ::side][:, 1:] <= x[:, ::side][:, :-1]).all() for x in masks):
            return side
    return None
