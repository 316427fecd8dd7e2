"""Opening a language model's data: all of it is checked, and a small set is tokenized at once."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.data.fields import Array, Field, converted
from ortgrad.data.language import corpus
from ortgrad.data.language.collation import Collator, packed
from ortgrad.data.language.corpus import Corpus, Part
from ortgrad.data.language.forms import Example, Raw, form_of
from ortgrad.data.language.shards import ShardBlock
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import IGNORED

logger = logging.getLogger("ortgrad")


def read_corpus(
    blocks: Sequence[ShardBlock], fields: Sequence[Field], options: DataOptions
) -> Corpus:
    reader = Reader(blocks, fields, options)
    options, size = reader.form.options, sum(block.size for block in blocks)
    if size <= corpus.WINDOW_BYTES:
        examples = reader.encode([item for block in blocks for item in reader.read(block)])
        if reader.has_target and all(map(_is_idle, examples)):
            raise OrtgradError(
                "There is nothing to learn: every answer is empty, or is cut off by max_length "
                f"({reader.form.length}). Raise max_length (--max-length), and check an example "
                "with preview."
            )
        whole = Part(lambda: examples, len(examples), size)
        return Corpus([whole], list, reader.collate, options, in_memory=True)
    parts = []
    for block in blocks:
        rows = len(reader.read(block))
        parts.append(Part(partial(reader.read, block, rows), rows, block.size))
    return Corpus(parts, reader.encode, reader.collate, options)


class Reader:
    """From blocks to batches. The first records decide the form. Each warning is given once."""

    def __init__(
        self, blocks: Sequence[ShardBlock], fields: Sequence[Field], options: DataOptions
    ) -> None:
        self._collator = collator = Collator(fields)
        first = next((records for block in blocks for records in block.read()), None)
        if first is None:
            raise OrtgradError("The data is empty. Give at least one example.")
        self.form = form_of(first, collator.ids, collator.target, options)
        self.has_target = collator.target is not None
        self._warned: set[str] = set()

    def read(self, block: ShardBlock, expected: int | None = None) -> list[Raw]:
        items = [
            Raw(value, records.locate(row))
            for records in block.read()
            for row, value in enumerate(self.form.parse(records))
        ]
        if expected not in (None, len(items)):
            raise OrtgradError("A data file has changed since it was opened. Start the run again.")
        return items

    def encode(self, items: Sequence[Raw]) -> list[Example]:
        examples, cut = self.form.encode(items)
        target, idle = self._collator.target, []
        for example, (_, place) in zip(examples, items, strict=True):
            ids, labels = example
            if not len(ids):
                raise OrtgradError(f"The text in {place} is empty. Remove that line.")
            _check_range(ids, self._collator.ids, place)
            if target:
                _check_range(labels[labels != IGNORED], target, place)
                if _is_idle(example):
                    idle.append(place)
        if cut:
            message = "%d of %d texts are cut to %d tokens (max_length)."
            self._warn(message, cut, len(items), self.form.length)
        if idle:
            self._warn(
                "%d of %d completions are empty or wholly cut off by max_length, and teach "
                "nothing. The first is in %s.",
                *(len(idle), len(items), idle[0]),
            )
        return examples

    def collate(self, examples: Sequence[Example]) -> dict[str, Array]:
        packs = self.form.options.packing and self._collator.target
        rows = packed(examples, self.form.length) if packs else [[x] for x in examples]
        return self._collator(rows, self.form.pad_id)

    def _warn(self, message: str, *arguments: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *arguments)


def _is_idle(example: Example) -> bool:
    return bool((example.labels[1:] == IGNORED).all())


def _check_range(tokens: Array, field: Field, place: str) -> None:
    converted(np.asarray(tokens)[None], field, lambda _: place)
