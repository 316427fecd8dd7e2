"""Cutting a data set into batches: order, position, validation split and shards."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from threading import Lock
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import BatchChecker, by_name, check_batch_finite, row_count
from ortgrad.data.fields import Array, Field
from ortgrad.data.loaders import fixed_order, samplers_of
from ortgrad.data.options import DataOptions

T = TypeVar("T")

SHUFFLE, SPLIT, AUGMENT = range(3)  # separate random streams of one seed
WINDOW_BYTES = 32 << 20
_POOL = 1024  # examples
_SORTED_BATCHES = 16  # more would save little padding, and hold back more predictions
_FEWEST_POOLS = 4  # so that a small data set does not make the same batches in every epoch


class Batch(NamedTuple):
    """One rank's share of a batch."""

    arrays: dict[str, Any]
    rows: int
    """In this share. Zero when the batch has fewer rows than there are ranks."""
    position: int
    """The epoch's rows that are done after this batch: the `start` that resumes there."""
    earlier: Sequence["Batch"] = ()
    """Those that make one large batch with it, under cached gradients."""
    tokens: int = 0
    """In this share, without padding, where the training loop has counted them."""
    reward: float | None = None
    """Likewise the mean over all ranks' answers, in reinforcement learning."""


@dataclass(frozen=True)
class Sampler:
    """Which rows one rank gets in one epoch, and in which order.

    Attributes:
        batch_tokens: A batch ends early where it would have more tokens than this over all ranks,
            padding included. A longer example is a batch of its own.
        grouped_for: The batch size and tokens for which examples are grouped by length, if they
            are not the sampler's own.
    """

    batch_size: int  # over all ranks
    seed: int | None = None  # None keeps the order
    epoch: int = 0
    start: int = 0  # the rows of this epoch that are done
    rank: int = 0
    ranks: int = 1
    batch_tokens: int | None = None
    grouped_for: tuple[int, int | None] | None = None
    augmentation_seed: int | None = None  # None reads the rows as evaluation sees them

    def batch_starts(self, rows: int) -> range:
        if self.batch_size < 1:
            raise OrtgradError(f"The batch size is {self.batch_size}. Give a positive number.")
        return range(self.start, rows, self.batch_size)

    def share(self, rows: int, unit: int = 1) -> slice:
        """This rank's part of a batch. The first ranks get more, so rank 0's is never empty."""
        size, larger = divmod(-(-rows // unit), self.ranks)
        first = self.rank * size + min(self.rank, larger)
        return slice(first * unit, (first + size + (self.rank < larger)) * unit)


class Dataset(ABC):
    """Checked data that can be gone through in batches."""

    options: DataOptions
    """What it was read with, and the classes and columns that were found."""
    in_memory: bool
    """Whether a batch costs so little that a prefetching thread would only slow it."""
    can_prefetch = True
    """Whether another thread may read it while an earlier batch is in use."""
    reads_weights = False
    """Whether making a batch runs the model, and so has to wait for the step before."""
    crops_and_flips = False
    """Whether it can apply the options `random_crop` and `random_flip`."""
    is_packed = False
    """Whether examples may share a row of a batch, so that the model must keep them apart."""
    length: Callable[[Any], int] | None = None
    """Of an encoded item, along the axis that a batch pads, where that is known."""
    corpus: "Callable[[], Dataset] | None" = None
    """Opens the further documents that the retrieval metrics search among."""

    def names(self) -> list[str] | None:
        """For each example in order, its text or its file's path, where it has one."""
        return None

    def check_augmentation(self) -> None:
        if (self.options.random_flip or self.options.random_crop) and not self.crops_and_flips:
            raise OrtgradError(
                "random_flip and random_crop are for folders of images, and this data is none. "
                "Set them to None, and let a map-style dataset transform its own examples."
            )

    @property
    @abstractmethod
    def rows(self) -> int | None: ...

    @abstractmethod
    def batch_count(self, sampler: Sampler, most: int | None = None) -> int | None:
        """The batches that are left of the epoch. Counting may stop once there are `most`."""

    @abstractmethod
    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rows to train on, and a random `fraction` that is held out."""

    @abstractmethod
    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        """What is left of one epoch."""

    def batches_by_length(self, sampler: Sampler) -> Iterator[tuple[Batch, Array]]:
        """For inference, with less padding. On one rank, each has its rows' places beside it."""
        for batch in self.batches(sampler):
            yield batch, np.arange(batch.position - batch.rows, batch.position)


class Block(NamedTuple):
    """Examples that are read together. An item of `read` is a row's number, or an object."""

    read: Callable[[], Array]
    rows: int
    size: int = 0  # in bytes

    def items(self) -> Array:
        if len(items := self.read()) != self.rows:
            raise OrtgradError("A data file has changed since it was opened. Start the run again.")
        return items


def one_block(items: Array) -> list[Block]:
    return [Block(lambda: items, len(items))]


@dataclass(frozen=True, eq=False)
class Rows(Dataset):
    """Examples in an order that any position can be found in, however many they are.

    An epoch shuffles the blocks, reads a window of them at a time, and shuffles the window's items.
    It encodes those a pool at a time, and groups each pool by length. Every window and pool has a
    known size and random numbers of its own, so a resumed run reads nothing that lies before it.
    """

    collate: Callable[[Array, Array | None], dict[str, Array]]
    """Makes a batch of items. With a seed for each, it augments them."""
    blocks: Sequence[Block]
    options: DataOptions
    encode: Callable[[Array], Array] | None = None
    length: Callable[[Any], int] | None = None
    is_grouped: bool = False  # by length, in training
    rows_each: int = 1  # of a batch, for each item
    in_memory: bool = False
    can_prefetch: bool = True
    is_random: bool = False
    reads_weights: bool = False
    crops_and_flips: bool = False
    is_packed: bool = False
    naming: Callable[[], list[str]] | None = None
    corpus: Callable[[], Dataset] | None = None

    @cached_property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    def names(self) -> list[str] | None:
        return self.naming() if self.naming else None

    def items(self) -> Array:
        """All of them at once, encoded."""
        return np.concatenate(list(self._pools(Sampler(1))))

    def in_groups(self, size: int) -> "Rows":
        """Each `size` rows that follow one another count as one."""
        if self.rows % size:
            raise OrtgradError(
                f"The loss takes each example as {size} rows that follow one another, but the data "
                f"has {self.rows}. Remove the example that is cut short."
            )
        items, offsets = self.items().reshape(-1, size), np.arange(size)

        def collate(groups: Array, seeds: Array | None) -> dict[str, Array]:
            seeds = None if seeds is None else np.add.outer(seeds, offsets).ravel()
            return self.collate(items[groups].ravel(), seeds)

        blocks = one_block(np.arange(len(items)))
        ready: dict[str, Any] = {"encode": None, "length": None, "is_grouped": False}
        return replace(self, collate=collate, blocks=blocks, rows_each=size, **ready)

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        count, first = held_out_count(fraction, self.rows), 0
        kept, held_out = [], []
        for index, block in enumerate(self.blocks):
            own = (first + block.rows) * count // self.rows - first * count // self.rows
            first += block.rows
            some = partial(_some, block, seed + index)
            kept.append(Block(partial(some, slice(own, None)), block.rows - own, block.size))
            held_out.append(Block(partial(some, slice(own)), own, block.size))
        return replace(self, blocks=kept, naming=None), replace(self, blocks=held_out, naming=None)

    def batch_count(self, sampler: Sampler, most: int | None = None) -> int:
        if sampler.batch_tokens:
            return sum(1 for _ in islice(self._cut(sampler), most))
        return len(sampler.batch_starts(self.rows))

    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        seeds = None
        if self.is_random and sampler.augmentation_seed is not None:
            # A row's seed does not depend on its batch, its rank, or where the run was resumed.
            random = random_stream(sampler.augmentation_seed, AUGMENT, sampler.epoch)
            seeds = random.randint(2**31, size=self.rows, dtype=np.int64)
        for first, items in self._cut(sampler):
            own = sampler.share(len(items))
            arrays = self.collate(items[own], None if seeds is None else seeds[first:][own])
            yield Batch(arrays, len(items[own]), first + len(items))

    def batches_by_length(self, sampler: Sampler) -> Iterator[tuple[Batch, Array]]:
        if self.length is None or self.is_packed:
            yield from super().batches_by_length(sampler)
            return
        size, tokens = sampler.batch_size, sampler.batch_tokens
        sorted_together = replace(sampler, batch_size=_SORTED_BATCHES * size, batch_tokens=None)
        for first, items in self._cut(sorted_together):
            order, done = np.argsort(self._lengths(items), kind="stable"), first
            for places in np.split(order, self._ends(items[order], size, tokens)):
                own, done = places[sampler.share(len(places))], done + len(places)
                yield Batch(self.collate(items[own], None), len(own), done), first + own

    def _lengths(self, items: Array) -> Array:
        assert self.length is not None
        return np.array(list(map(self.length, items)))

    def _ends(self, items: Array, size: int, tokens: int | None) -> list[int]:
        """Where each batch but the last ends, if it takes as many of the items as fit."""
        ends, rows, longest, total = [], 0, 0, 0
        for index, length in enumerate(self._lengths(items).tolist()):
            rows, longest, total = rows + 1, max(longest, length), total + length
            needed = self.rows_each * (total if self.is_packed else rows * longest)
            if rows > size or (rows > 1 and tokens and needed > tokens):
                ends.append(index)
                rows, longest, total = 1, length, length
        return ends

    def _cut(self, sampler: Sampler) -> Iterator[tuple[int, Array]]:
        """Each batch's first position, and its items for all ranks."""
        pools, waiting = self._pools(sampler), np.zeros(0, int)
        if tokens := sampler.batch_tokens:  # no batch spans pools, so each pool is cut on its own
            first = sampler.start
            for pool in filter(len, pools):
                for items in np.split(pool, self._ends(pool, sampler.batch_size, tokens)):
                    yield first, items
                    first += len(items)
            return
        for first in sampler.batch_starts(self.rows):
            count = min(sampler.batch_size, self.rows - first)
            while len(waiting) < count:
                waiting = np.concatenate([waiting, next(pools)])
            items, waiting = waiting[:count], waiting[count:]
            yield first, items

    def _pools(self, sampler: Sampler) -> Iterator[Array]:
        """The items from the sampler's start on, encoded. Grouping by tokens gives each batch."""
        start, seed, epoch = sampler.start, sampler.seed, sampler.epoch
        group, tokens = sampler.grouped_for or (sampler.batch_size, sampler.batch_tokens)
        size = self.rows
        if self.encode or self.is_grouped:
            size = min(_POOL, max(self.rows // _FEWEST_POOLS, 1))
            if tokens:  # whole batches, where the limit on rows is what ends them
                size = -(-size // group) * group if group <= _POOL else _POOL
        end = 0
        for number, window in enumerate(self._windows(seed, epoch)):
            first, end = end, end + sum(block.rows for block in window)
            if end <= start:
                continue
            items = np.concatenate([block.items() for block in window])
            if seed is not None:
                random_stream(seed + number, SHUFFLE, epoch).shuffle(items)
            for offset in range(max(start - first, 0) // size * size, len(items), size):
                pool, position = items[offset : offset + size].copy(), first + offset
                if self.encode:
                    pool = self.encode(pool)
                parts = [pool]
                if self.is_grouped and self.length and seed is not None and group > 1:
                    random = random_stream(seed, SHUFFLE, epoch, position, 1)
                    parts = self._by_length(pool, -position % group, group, tokens, random)
                for part in parts:
                    yield part[max(start - position, 0) :]
                    position += len(part)
            del items  # before the next window is read

    def _by_length(
        self, pool: Array, lead: int, size: int, tokens: int | None, random: np.random.RandomState
    ) -> list[Array]:
        """The pool in an order whose batches hold similar lengths."""
        if not tokens:
            return [pool[_grouped(self._lengths(pool), lead, size, random)]]
        pool = pool[np.argsort(self._lengths(pool), kind="stable")]
        batches = np.split(pool, self._ends(pool, size, tokens))
        return [batches[index] for index in random.permutation(len(batches))]

    def _windows(self, seed: int | None, epoch: int) -> Iterator[list[Block]]:
        order = list(range(len(self.blocks)))
        if seed is not None and len(order) > 1:
            random_stream(seed, SHUFFLE, epoch, 0).shuffle(order)
        window: list[Block] = []
        size = 0
        for block in (self.blocks[index] for index in order if self.blocks[index].rows):
            if window and size + block.size > WINDOW_BYTES:
                yield window
                window, size = [], 0
            window.append(block)
            size += block.size
        yield window


def _some(block: Block, seed: int, which: slice) -> Array:
    return block.items()[np.sort(random_stream(seed, SPLIT).permutation(block.rows)[which])]


def _grouped(lengths: Array, lead: int, batch_size: int, random: np.random.RandomState) -> Array:
    """An order whose batches hold similar lengths. The first `lead` end the batch before."""
    indices = np.arange(len(lengths))
    end = lead + max(len(lengths) - lead, 0) // batch_size * batch_size
    batches = (lead + np.argsort(lengths[lead:end], kind="stable")).reshape(-1, batch_size)
    return np.concatenate([indices[:lead], random.permutation(batches).ravel(), indices[end:]])


class Stream(Dataset):
    """An iterable of batches, which chooses their size and order itself."""

    in_memory = False
    can_prefetch = False  # it may refill one buffer, or hold a connection that is bound to a thread

    def __init__(self, source: Iterable[Any], fields: Sequence[Field], options: DataOptions):
        self.options = options
        self._source = source
        self._fields = fields
        self._check = BatchChecker(fields, options=options)
        self._has_warned = False

    @property
    def rows(self) -> None:
        return None

    def batch_count(self, sampler: Sampler, most: int | None = None) -> int | None:
        try:
            return len(self._source) if isinstance(self._source, Sized) else None
        except TypeError:  # a DataLoader over data that has no length
            return None

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        raise OrtgradError(
            "An iterable of batches cannot be split. Give the validation data separately."
        )

    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        position = 0
        for number, given in enumerate(self._epoch(sampler)):
            try:
                arrays = self._check(by_name(given, self._fields, *self.options.targets[:1]))
                if not self.options.allow_nan:
                    check_batch_finite(arrays, self._fields)
            except OrtgradError as error:
                raise OrtgradError(f"In batch {number} (counting from 0): {error}") from error
            total = row_count(arrays, self._fields)
            position += total
            if position > sampler.start:
                share = sampler.share(total, self.options.rows_per_example)
                for field in self._fields:
                    if sampler.ranks > 1 and field.per_row and field.name in arrays:
                        arrays[field.name] = arrays[field.name][share]
                yield Batch(arrays, share.stop - share.start, position)
        if not position:
            raise OrtgradError(
                "The data is empty: it gave no batch. A generator runs only once, so for "
                "several passes give a list or a loader."
            )

    def _epoch(self, sampler: Sampler) -> Iterator[Any]:
        """The source's batches, in an order that the seed and the epoch fix where they can."""
        seed, epoch, ranks = sampler.seed, sampler.epoch, sampler.ranks
        if ranks > 1 and any(getattr(s, "num_replicas", 1) > 1 for s in samplers_of(self._source)):
            raise OrtgradError(
                "The loader shards its data, and so does ortgrad, which would drop rows. "
                "Remove its DistributedSampler, and give every rank the same batches."
            )
        whole = [f.name for f in self._fields if not f.per_row and None in (f.shape or ())]
        if ranks > 1 and whole:
            raise OrtgradError(
                f"A batch cannot be divided among ranks, because the first axis of "
                f"{quoted(whole[0])} is not the batch. Give each rank its own batches with step."
            )
        if seed is not None or ranks > 1:  # ranks must agree even where they do not shuffle
            seed = int(random_stream(seed or 0, SHUFFLE, epoch).randint(2**31 - 1))
        with fixed_order(self._source, epoch, seed) as is_fixed:
            if (sampler.start or ranks > 1) and not (is_fixed or self._has_warned):
                self._has_warned = True
                logging.getLogger("ortgrad").warning(
                    "The data chooses its own order. Unless that is the same %s, some rows are "
                    "used twice and others never. Let a set_epoch method decide it.",
                    "on every rank" if ranks > 1 else "as before the run stopped",
                )
            yield from self._source


def prefetch(items: Iterable[T], lock: Lock) -> Generator[T, None, None]:
    """The same items, each prepared on a thread, under `lock`, while the last is in use."""
    iterator = iter(items)

    def prepare() -> T | None:
        with lock:
            return next(iterator, None)

    with ThreadPoolExecutor(1, thread_name_prefix="ortgrad-data") as pool:
        coming = pool.submit(prepare)
        while (item := coming.result()) is not None:
            coming = pool.submit(prepare)
            yield item


def held_out_count(fraction: float, rows: int) -> int:
    if not 0 < fraction < 1 or rows < 2:
        raise OrtgradError(
            f"Cannot hold out {fraction} of {rows} rows for validation. "
            "Give a fraction between 0 and 1, and at least two rows."
        )
    return min(max(round(fraction * rows), 1), rows - 1)


def random_stream(seed: int, *stream: int) -> np.random.RandomState:
    # Unlike Generator, RandomState promises the same numbers in every NumPy version.
    bits = np.random.PCG64(np.random.SeedSequence(int(seed) % 2**64, spawn_key=stream))
    return np.random.RandomState(bits)
