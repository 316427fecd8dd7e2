"""From records to batches: parse and survey, sample, encode, collate."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import dataset
from ortgrad.data.dataset import Block, Rows, one_block
from ortgrad.data.fields import Array, Locate
from ortgrad.data.part import Part, Request
from ortgrad.data.reading import loose, matches
from ortgrad.data.sources.records import RecordBlock, Records, is_empty
from ortgrad.data.sources.source import Source
from ortgrad.graph.names import listing

# Keys that change what an example says, so that it is another example without them.
_MEANINGFUL = {*"instruction input system systemprompt history textpair negative negatives".split()}


class Example(NamedTuple):
    """A value for each part, parsed or encoded, and the record that they come from."""

    values: Sequence[Any]
    locate: Locate
    row: int

    @property
    def place(self) -> str:
        return self.locate(self.row)


class Pipeline:
    """Applies the parts of one kind of example together."""

    def __init__(self, parts: Sequence[Part], request: Request) -> None:
        self._parts, self._request = parts, request
        self._seen = {loose(key) for part in parts for key in part.keys}

    def open(self, source: Source) -> Rows:
        """All of it is checked. Data that fits one window is kept encoded, and more streams."""
        parts, streams = self._parts, source.size > dataset.WINDOW_BYTES
        blocks, kept = [], []
        for block in source.blocks:
            examples, left_out = self.parse(block.read()), list[int]()
            for index, part in enumerate(parts):
                part.survey(*_column(examples, index))
                left_out += _tried(part, examples, index) if streams else []
            rows = len(examples) - len({*left_out})
            blocks.append(Block(partial(self._read, block, left_out), rows, block.size))
            kept += [] if streams else examples
        if not streams:
            encoded = self.encode(kept)
            stays = [not any(map(_is_left_out, parts, x.values)) for x in encoded]
            blocks = one_block(encoded[np.array(stays, bool)])
        found = {name: x for part in parts for name, x in part.settle().items()}
        options = replace(self._request.options, **found)
        has_tokens = options.causal_lm or options.preferences
        return Rows(
            self._collate,
            blocks,
            options,
            encode=self.encode if streams else None,
            length=lambda x: parts[0].length(x.values[0]),
            is_grouped=bool(has_tokens and options.group_by_length and not options.packing),
            rows_each=max(part.rows for part in parts),
            in_memory=not streams and all(part.is_cheap for part in parts),
            is_random=any(part.is_random for part in parts),
            reads_weights=any(part.reads_weights for part in parts),
            crops_and_flips=any("random_flip" in part.options for part in parts),
            is_packed=options.packing and any("packing" in part.options for part in parts),
            naming=partial(self._names, source),
        )

    def parse(self, pieces: Iterable[Records]) -> list[Example]:
        examples = []
        for records in pieces:
            rows = zip(*(part.parse(records) for part in self._parts), strict=True)
            examples += [Example(values, records.locate, n) for n, values in enumerate(rows)]
            self._check_unread(records)
        return examples

    def encode(self, examples: Any) -> Array:
        columns = [part.encode(*_column(examples, n)) for n, part in enumerate(self._parts)]
        rows = zip(zip(*columns, strict=True), examples, strict=True)
        return _objects([Example(values, x.locate, x.row) for values, x in rows])

    def _read(self, block: RecordBlock, left_out: list[int]) -> Array:
        return np.delete(_objects(self.parse(block.read())), left_out)

    def _collate(self, examples: Array, seeds: Array | None) -> dict[str, Array]:
        batch: dict[str, Array] = {}
        for index, part in enumerate(self._parts):
            batch |= part.collate([example.values[index] for example in examples], seeds)
        return batch

    def _names(self, source: Source) -> list[str]:
        part = self._parts[0]
        return [
            part.name(value) or records.locate(row)
            for records in source.records()
            for row, value in enumerate(part.parse(records))
        ]

    def _check_unread(self, records: Records) -> None:
        """Unless the user has chosen the keys, each that no part reads is refused or named once."""
        if self._request.options.columns or all(field.target for field in self._request.fields):
            return
        unread = {
            key: value
            for key, value in records.examples.items()
            if loose(key) not in self._seen and not is_empty(value)
        }
        self._seen.update(map(loose, unread))
        read = [key for part in self._parts for key in part.keys if records.mentions(key)]
        for key in (key for key in unread if loose(key) in _MEANINGFUL):
            row = next(n for n, x in enumerate(records.values(key, None)) if not is_empty(x))
            raise OrtgradError(
                f"{quoted(key)} in {records.locate(row)} would be left out, since this job reads "
                f"only {listing(read)}. Merge it into those, or choose the keys with columns."
            )
        if not any(field.target and not field.optional for field in self._request.fields):
            unread = {key: x for key, x in unread.items() if not matches(key, self._label_keys)}
        if unread:
            may_be_text = any(isinstance(value, str | list | dict) for value in unread.values())
            logging.getLogger("ortgrad").log(
                logging.WARNING if may_be_text else logging.INFO,
                "The examples are taken from %s, leaving out %s. Choose with the columns option.",
                listing(read),
                listing(unread),
            )

    @property
    def _label_keys(self) -> list[str]:
        return [*self._request.options.targets, "label", "labels", "target"]


def _tried(part: Part, examples: Sequence[Example], index: int) -> list[int]:
    """Encode the doubtful examples, and return the places of those that are left out."""
    rows = [row for row, x in enumerate(examples) if part.is_doubtful(x.values[index])]
    encoded = part.encode(*_column([examples[row] for row in rows], index)) if rows else []
    return [row for row, value in zip(rows, encoded, strict=True) if part.is_left_out(value)]


def _is_left_out(part: Part, value: Any) -> bool:
    return part.is_left_out(value)


def _column(examples: Any, index: int) -> tuple[list[Any], Locate]:
    return [example.values[index] for example in examples], lambda row: examples[row].place


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))
