"""Laying sequences out as a model's inputs and labels: padded, or packed into shared rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.padding import IGNORED, ignored_label
from ortgrad.data.text.tokens import Tokens
from ortgrad.graph.names import listing

Row = Sequence[Tokens]

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def token_roles(fields: Sequence[Field]) -> dict[Field, str]:
    """What each input takes. A model's only input is the ids, whatever its name."""
    inputs = [f for f in fields if not f.target and (f.name in _INPUTS or not f.optional)]
    names = [field.name for field in inputs]
    if "inputs_embeds" in names:
        raise OrtgradError(
            'The decoder takes "inputs_embeds", and no tokens. Name a folder that holds its '
            "embedding's file too, or build it without exclude_embeds, or give the data as arrays."
        )
    if len(inputs) > 1 and ("input_ids" not in names or set(names) - set(_INPUTS)):
        raise OrtgradError(
            f"The model needs {listing(names)}, but a tokenizer makes {listing(_INPUTS)}. "
            "Rename the model's inputs, or give the data as arrays."
        )
    return {field: field.name if len(inputs) > 1 else "input_ids" for field in inputs}


class Collator:
    """Fills the fields of `roles`, each of which takes one of a tokenizer's outputs or "labels".

    Attributes:
        ids: The input that takes the token ids.
        width: The length that the model was exported for.
    """

    def __init__(
        self,
        roles: Mapping[Field, str],
        pad_id: int | None = None,
        *,
        left: bool = False,
        causal: bool = False,
    ) -> None:
        self._roles, self._pad_id = roles, pad_id or 0
        self._left = left and not any(field.pads_right for field in roles)
        self._fields = {role: field for field, role in roles.items()}
        self.ids = self._fields.get("input_ids") or self._fields["labels"]
        self.width = next(filter(None, (f.size(len(f.shape or (0, 0)) - 1) for f in roles)), None)
        for field, role in roles.items():
            ranks = [2, 3, 4] if causal and role == "attention_mask" else [2]
            if role == "position_ids" and field.size(0):  # those of an image have several axes
                ranks = [2, 3]
            if field.shape is not None and len(field.shape) not in ranks:
                raise OrtgradError(
                    f"{quoted(field.name)} has {len(field.shape)} axes, but tokens have two: batch "
                    "and sequence. Give this model's data as arrays."
                )

    def checked(self, rows: list[Tokens], locate: Locate) -> list[Tokens]:
        """None is empty, and all values are within the model's tables."""
        lengths = np.array([len(row.ids) for row in rows], int)
        if not lengths.all():
            raise OrtgradError(f"The text in {locate(int(lengths.argmin()))} is empty. Remove it.")
        ends = np.cumsum(lengths)

        def of_token(token: int) -> str:
            return locate(int(np.searchsorted(ends, token, "right")))

        for role, name in (
            ("input_ids", "ids"),
            ("token_type_ids", "type_ids"),
            ("labels", "labels"),
        ):
            field = self._fields.get(role)
            if field and rows and getattr(rows[0], name) is not None:
                values = np.concatenate([getattr(row, name) for row in rows])
                converted(
                    np.where(values == IGNORED, 0, values) if field.target else values,
                    field,
                    of_token,
                )
        if field := self._fields.get("position_ids"):
            converted(lengths - 1, field, locate)
        return rows

    def __call__(self, rows: Sequence[Row]) -> dict[str, Array]:
        lengths = [sum(len(tokens.ids) for tokens in row) for row in rows]
        shape = len(rows), self.width or max(lengths, default=1)
        if not self.ids.may_pad and min(lengths, default=shape[1]) < shape[1]:
            raise OrtgradError(
                "The texts differ in length, and the loss would count their padding, which no "
                "attention mask marks. Export the model with one, or use a batch size of 1."
            )
        ids, labels = np.full(shape, self._pad_id), np.full(shape, IGNORED)
        types, positions, segments = np.zeros((3, *shape), int)  # segment 0 is padding
        for index, row in enumerate(rows):
            start = shape[1] - lengths[index] if self._left else 0
            for segment, tokens in enumerate(row, start=1):
                own = index, slice(start, start + len(tokens.ids))
                ids[own], positions[own], segments[own] = (
                    tokens.ids,
                    np.arange(len(tokens.ids)),
                    segment,
                )
                if tokens.type_ids is not None:
                    types[own] = tokens.type_ids
                if tokens.labels is not None:
                    labels[own] = tokens.labels
                if segment > 1:  # or the example before would learn to predict this one
                    labels[index, start] = IGNORED
                start += len(tokens.ids)
        if target := self._fields.get("labels"):
            labels[labels == IGNORED] = ignored_label(target)
        if (field := self._fields.get("position_ids")) and len(field.shape or ()) == 3:
            positions = np.stack([positions] * (field.size(0) or 1))  # a text's are all alike
        values = {
            "input_ids": ids,
            "position_ids": positions,
            "token_type_ids": types,
            "labels": labels,
        }
        return {
            field.name: values[role].astype(field.dtype)
            if role in values
            else _mask(segments, field)
            for field, role in self._roles.items()
        }


def packed(examples: Sequence[Tokens], length: int | None) -> list[Row]:
    """Few rows of at most `length` tokens, evenly filled, as the longest sets the width."""
    by_length = sorted(examples, key=lambda example: -len(example.ids))
    length = length or max((len(example.ids) for example in examples), default=1)
    for count in range(math.ceil(sum(len(x.ids) for x in examples) / length), len(examples)):
        rows: list[list[Tokens]] = [[] for _ in range(count)]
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
