"""Texts as a model's input: one, a pair in one sequence, or several with a row each."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import pairwise
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import fixed_batch_size
from ortgrad.data.fields import Array, Field, Locate
from ortgrad.data.labels import LabelSet, as_label, label_keys
from ortgrad.data.part import Part, Request
from ortgrad.data.sources.records import Records
from ortgrad.data.text.collation import Collator, token_roles
from ortgrad.data.text.keys import QUERIES, joined
from ortgrad.data.text.tokens import Encoder, Length, Tokens, byte_count
from ortgrad.graph.names import listing

_YES, _NO = {"1", "1.0", "true"}, {"0", "0.0", "false"}


class Texts(Part):
    """Each of `groups` is the keys of one text. With `split`, each text is a row of its own."""

    options = ("columns", "max_length", "source_prefix", "split_pairs")

    def __init__(
        self, groups: Sequence[Sequence[str]], request: Request, *, split: bool = False
    ) -> None:
        self._groups, self.keys = groups, [key for group in groups for key in group]
        self.rows = len(groups) if split else 1
        if len(groups) > 2 and not split:
            raise OrtgradError(
                f"columns names {listing(self.keys)}. Give one key, or two for pairs."
            )
        text, roles = request.settings.text, token_roles(request.fields)
        self._collator = Collator(roles, text.pad_id, left=text.padding_side == "left")
        self._encoder = Encoder(text, Length(text, self._collator.width))
        self.prefixes = self._prefixes_of(request)
        self._most_rows = fixed_batch_size(request.fields)
        self._counts = [field for field in request.fields if field.counts_rows]

    def _prefixes_of(self, request: Request) -> list[str]:
        text, count = request.settings.text, len(self._groups)
        prefixes = [*text.source_prefix]
        if not prefixes:
            default = text.prompts.get("default", "")
            is_search = self.rows > 1 and self.keys[0].lower() in QUERIES
            prefixes = (
                [text.prompts.get(n, default) for n in ("query", "document")]
                if is_search
                else [default]
            )
        # One sequence has one prefix, unless a second is given.
        return [*prefixes, *[prefixes[-1] if self.rows > 1 else ""] * count][:count]

    def parse(self, records: Records) -> list[Any]:
        return list(zip(*(joined(records, group) for group in self._groups), strict=True))

    def name(self, value: Any) -> str:
        return " | ".join(value)

    def is_doubtful(self, value: Any) -> bool:
        return self._encoder.length.may_refuse(byte_count([*value, *self.prefixes]))

    def encode(self, values: Sequence[Any], locate: Locate) -> list[list[Tokens]]:
        prefixes = [*self.prefixes, *self.prefixes[-1:] * self.rows]  # for a list of negatives
        texts = [[a + b for a, b in zip(prefixes, value, strict=False)] for value in values]
        starts = np.cumsum([0, *(len(value) if self.rows > 1 else 1 for value in values)])
        if self.rows > 1:
            texts = [[text] for value in texts for text in value]

        def of_row(row: int) -> str:
            return locate(int(np.searchsorted(starts, row, "right")) - 1)

        rows = self._collator.checked(self._encoder.encode(texts, of_row), of_row)
        return [rows[first:end] for first, end in pairwise(starts.tolist())]

    def length(self, value: Any) -> int:
        return max(len(tokens.ids) for tokens in value)

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        most = self._most_rows
        if self.rows > 1 and most and len(values) * self.rows > most:
            raise OrtgradError(
                f"The model was exported for {most} rows, and each line makes {self.rows}. "
                f"Use a batch size of {most // self.rows}, or export a dynamic batch axis."
            )
        batch = self._collator([[tokens] for value in values for tokens in value])
        return batch | {field.name: np.array(self.rows, field.dtype) for field in self._counts}


class Partners(Part):
    """A number for each text, equal for those that belong together. A third text has its own."""

    options = ("target",)

    def __init__(self, records: Records, target: Field, request: Request, rows: int) -> None:
        self._target, self.rows = target, rows
        keys = label_keys(records, request)
        self.keys = keys[:1] if request.options.targets or records.mentions(*keys) else []
        self._groups = LabelSet(replace(target, valid=None, has_order=False), None)
        self._are_answers = True

    def parse(self, records: Records) -> list[tuple[str, int]]:
        """With a number for the line, by which no text of another batch is taken for a partner."""
        labels = records.values(self.keys[0], "target") if self.keys else ["1"] * len(records)
        places = (records.locate(row).encode(errors="replace") for row in range(len(records)))
        lines = (int.from_bytes(blake2b(x, digest_size=6).digest(), "big") for x in places)
        return list(zip(map(as_label, labels), lines, strict=True))

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        self._groups.add(([label] for label, _ in values), locate)
        self._are_answers &= {label.lower() for label, _ in values} <= _YES | _NO

    def settle(self) -> dict[str, Any]:
        meaning = "1 says that a line's two texts belong together, and 0 that they do not"
        if not self._are_answers:
            self._groups.settle()
            meaning = "the texts of all lines with the same value belong together"
        if self.keys:
            message = "In %s, %s. For one sequence per line, set split_pairs=False (--join-pairs)."
            logging.getLogger("ortgrad").warning(message, quoted(self.keys[0]), meaning)
        return {}

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        lines = np.array([line for _, line in values], np.int64)
        numbers = lines[:, None] * self.rows + np.arange(self.rows)
        if self._are_answers:
            match = np.array([label.lower() in _YES for label, _ in values], bool)
            numbers[match, 1] = numbers[match, 0]
        else:
            groups = np.array([self._groups.numbers[label] for label, _ in values], np.int64)
            numbers[:, :2] = -1 - groups[:, None]
        if self._target.dtype != numbers.dtype:  # it may not hold them
            numbers = np.unique(numbers, return_inverse=True)[1]
        return {self._target.name: numbers.ravel().astype(self._target.dtype)}
