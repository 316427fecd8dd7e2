"""Examples that stream from their files, in an order that any position can be found in.

An epoch shuffles the blocks, reads a window of them at a time, and shuffles the window's examples.
It tokenizes those a pool at a time, and groups each pool by length. Every window and pool has a
known size and random numbers of its own, so a resumed run reads nothing that lies before it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ortgrad.data.dataset import (
    SHUFFLE,
    SPLIT,
    Batch,
    Dataset,
    Rows,
    Sampler,
    held_out_count,
    random_stream,
)
from ortgrad.data.fields import Array
from ortgrad.data.language.forms import Example
from ortgrad.data.options import DataOptions

WINDOW_BYTES = 32 << 20
_POOL = 1024  # examples
_FEWEST_POOLS = 4  # so that a small data set does not make the same batches in every epoch


class Part(NamedTuple):
    """The examples of a block."""

    read: Callable[[], Sequence[Any]]
    rows: int
    size: int


@dataclass(frozen=True, eq=False)
class Corpus(Dataset):
    """A row is an example, however `collate` lays the examples of a batch out."""

    parts: Sequence[Part]
    encode: Callable[[list[Any]], list[Example]]
    collate: Callable[[Sequence[Example]], dict[str, Array]]
    options: DataOptions
    in_memory: bool = False

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def is_packed(self) -> bool:
        return self.options.packing

    def with_random_access(self) -> Dataset:
        examples = list(self._examples(Sampler(1)))
        indices = np.arange(len(examples))
        return Rows(lambda some: self.collate([examples[i] for i in some]), indices, self.options)

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        rows = self.rows
        count, first = held_out_count(fraction, rows), 0
        kept, held_out = [], []
        for index, part in enumerate(self.parts):
            own = (first + part.rows) * count // rows - first * count // rows
            first += part.rows
            some = partial(_some, part, seed + index)
            kept.append(Part(partial(some, slice(own, None)), part.rows - own, part.size))
            held_out.append(Part(partial(some, slice(own)), own, part.size))
        return replace(self, parts=kept), replace(self, parts=held_out)

    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        examples = self._examples(sampler)
        for first in sampler.batch_starts(self.rows):
            whole = list(islice(examples, sampler.batch_size))
            share = whole[sampler.share(len(whole))]
            yield Batch(self.collate(share), len(share), first + len(whole))

    def _examples(self, sampler: Sampler) -> Iterator[Example]:
        start, seed, epoch = sampler.start, sampler.seed, sampler.epoch
        batch_size = sampler.group_size or sampler.batch_size
        is_grouped = self.options.group_by_length and not self.is_packed
        for first, pool in self._pools(start, seed, epoch):
            examples = self.encode(pool)
            if is_grouped and seed is not None and batch_size > 1:
                lengths = np.array([len(example.ids) for example in examples])
                random = random_stream(seed, SHUFFLE, epoch, first, 1)
                order = _grouped(lengths, -first % batch_size, batch_size, random)
                examples = [examples[index] for index in order]
            yield from examples[max(start - first, 0) :]

    def _pools(self, start: int, seed: int | None, epoch: int) -> Iterator[tuple[int, list[Any]]]:
        """Those that end after `start`, each with its position."""
        size = min(_POOL, max(self.rows // _FEWEST_POOLS, 1))
        end = 0
        for number, window in enumerate(self._windows(seed, epoch)):
            first, end = end, end + sum(part.rows for part in window)
            if end <= start:
                continue
            items = [item for part in window for item in part.read()]
            if seed is not None:
                random_stream(seed + number, SHUFFLE, epoch).shuffle(items)
            for offset in range(max(start - first, 0) // size * size, len(items), size):
                yield first + offset, items[offset : offset + size]
            del items  # before the next window is read

    def _windows(self, seed: int | None, epoch: int) -> Iterator[list[Part]]:
        order = list(range(len(self.parts)))
        if seed is not None:
            random_stream(seed, SHUFFLE, epoch, 0).shuffle(order)
        window: list[Part] = []
        size = 0
        for part in (self.parts[index] for index in order if self.parts[index].rows):
            if window and size + part.size > WINDOW_BYTES:
                yield window
                window, size = [], 0
            window.append(part)
            size += part.size
        yield window


def _some(part: Part, seed: int, which: slice) -> list[Any]:
    items = part.read()
    return [items[i] for i in np.sort(random_stream(seed, SPLIT).permutation(part.rows)[which])]


def _grouped(lengths: Array, lead: int, batch_size: int, random: np.random.RandomState) -> Array:
    """An order whose batches hold similar lengths. The first `lead` end the batch before."""
    indices = np.arange(len(lengths))
    end = lead + max(len(lengths) - lead, 0) // batch_size * batch_size
    batches = (lead + np.argsort(lengths[lead:end], kind="stable")).reshape(-1, batch_size)
    return np.concatenate([indices[:lead], random.permutation(batches).ravel(), indices[end:]])
