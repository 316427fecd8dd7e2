"""Laying a batch's examples out as the model's inputs: padded, or packed into shared rows."""

import math
from collections.abc import Sequence

import numpy as np

from ortgrad.data.fields import Array, Field
from ortgrad.data.language.forms import Example
from ortgrad.data.padding import IGNORED, ignored_label
from ortgrad.data.text.texts import check_token_rank, token_roles

Row = Sequence[Example]


class Collator:
    """Pads on the right, or a model would learn to predict its first token from padding.

    Attributes:
        ids: The input that takes the token ids.
        target: The labels, unless the data is only to be predicted from.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self._roles = token_roles(fields)
        self.ids = next(field for field, role in self._roles.items() if role == "input_ids")
        self.target = next((f for f in fields if f.target and not f.optional), None)
        for field, role in self._roles.items():
            check_token_rank(field, (2, 3, 4) if role == "attention_mask" else (2,))

    def __call__(self, rows: Sequence[Row], pad_id: int = 0) -> dict[str, Array]:
        longest = max((sum(len(example.ids) for example in row) for row in rows), default=1)
        shape = len(rows), self.ids.size(1) or longest
        ids, labels = np.full(shape, pad_id), np.full(shape, IGNORED)
        positions, segments = np.zeros(shape, int), np.zeros(shape, int)  # segment 0 is padding
        for index, row in enumerate(rows):
            start = 0
            for segment, example in enumerate(row, start=1):
                own = index, slice(start, start + len(example.ids))
                ids[own], labels[own] = example
                positions[own], segments[own] = np.arange(len(example.ids)), segment
                if start:  # or the example before would learn to predict this one
                    labels[index, start] = IGNORED
                start += len(example.ids)
        values = {"input_ids": ids, "position_ids": positions, "token_type_ids": 0 * ids}
        batch = {
            field.name: values[role].astype(field.dtype)
            if role in values
            else _mask(segments, field)
            for field, role in self._roles.items()
        }
        if target := self.target:
            labels[labels == IGNORED] = ignored_label(target)
            batch[target.name] = labels.astype(target.dtype)
        return batch


def packed(examples: Sequence[Example], length: int | None) -> list[Row]:
    """Few rows of at most `length` tokens, evenly filled, as the longest sets the width."""
    by_length = sorted(examples, key=lambda example: -len(example.ids))
    length = length or max((len(example.ids) for example in examples), default=1)
    for count in range(math.ceil(sum(len(x.ids) for x in examples) / length), len(examples)):
        rows: list[list[Example]] = [[] for _ in range(count)]
        used = np.zeros(count, int)
        for example in by_length:
            emptiest = used.argmin()
            rows[emptiest].append(example)
            used[emptiest] += len(example.ids)
        if used.max() <= length:
            return [*rows]
    return [[example] for example in examples]


def _mask(segments: Array, field: Field) -> Array:
    """Which tokens are real or, with more axes, which tokens each one attends to."""
    if field.shape is None or len(field.shape) == 2:
        return (segments > 0).astype(field.dtype)
    attends: Array = np.tril(segments[:, :, None] == segments[:, None, :])
    if len(field.shape) == 4:
        attends = np.repeat(attends[:, None], field.size(1) or 1, axis=1)
    if field.is_integer or len(field.shape) == 3:
        return attends.astype(field.dtype)
    return np.where(attends, 0, np.finfo(field.dtype).min).astype(field.dtype)  # added to scores
