"""Dealing the rows of several batches of tokens anew, by length, so that little is padding."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ortgrad.data.batch import fixed_batch_size, row_count
from ortgrad.data.fields import Array, Field

_TOKENS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_SWEEPS = 8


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
    """As `as_given`, for at most as many batches, no larger in tokens, of rows of similar length.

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
    order = order if wanted is None else order[wanted[order]]
    cuts = [0, *ends[ends < len(order)].tolist(), len(order)]
    if not fixed_batch_size(fields):
        _balance(cuts, lengths[order], most=max(map(math.prod, shapes)))
    parts = np.split(order, cuts[1:-1])
    return [({**batches[0], **{n: cut(n, own) for n in by_row}}, own) for own in parts]


def _balance(cuts: list[int], lengths: Array, most: int) -> None:
    """Moves each cut to where its two batches have the fewest tokens, and neither over `most`."""
    for _ in range(_SWEEPS):
        for i in range(1, len(cuts) - 1):
            start, end = cuts[i - 1], cuts[i + 1]
            places = np.arange(start + 1, end)
            before, after = (places - start) * lengths[start], (end - places) * lengths[places]
            fit = np.maximum(before, after) <= most
            cuts[i] = int(places[fit][(before + after)[fit].argmin()])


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
