"""Cutting a data set into batches: order, position, validation split and shards."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import BatchChecker, by_name, check_batch_finite, row_count
from ortgrad.data.fields import Array, Field
from ortgrad.data.loaders import fixed_order, samplers_of
from ortgrad.data.options import DataOptions

SHUFFLE, SPLIT, AUGMENT = range(3)  # separate random streams of one seed


class Batch(NamedTuple):
    """One rank's share of a batch."""

    arrays: dict[str, Any]
    rows: int
    """In this share. Zero when the batch has fewer rows than there are ranks."""
    position: int
    """The epoch's rows that are done after this batch: the `start` that resumes there."""


@dataclass(frozen=True)
class Sampler:
    """Which rows one rank gets in one epoch, and in which order."""

    batch_size: int  # over all ranks
    seed: int | None = None  # None keeps the order
    epoch: int = 0
    start: int = 0  # the rows of this epoch that are done
    rank: int = 0
    ranks: int = 1
    group_size: int | None = None  # for grouping by length; by default the batch size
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
    crops_and_flips = False
    """Whether it can apply the options `random_crop` and `random_flip`."""

    @property
    def is_packed(self) -> bool:
        """Whether examples may share a row of a batch, so that the model must keep them apart."""
        return False

    def with_random_access(self) -> "Dataset":
        """The same data as `Rows`, where it can be read into those."""
        return self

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

    def batch_count(self, batch_size: int) -> int | None:
        """The batches in an epoch, a short last one included."""
        return self.rows and len(Sampler(batch_size).batch_starts(self.rows))

    @abstractmethod
    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The rows to train on, and a random `fraction` that is held out."""

    @abstractmethod
    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        """What is left of one epoch."""


@dataclass(frozen=True, eq=False)
class Rows(Dataset):
    """Data whose rows can be read in any order."""

    take: Callable[[Array], dict[str, Array]]
    indices: Array
    options: DataOptions
    in_memory: bool = False
    rows_each: int = 1  # an index stands for so many consecutive rows of `take`
    can_prefetch: bool = True
    take_seeded: Callable[[Array, Array], dict[str, Array]] | None = None
    """As `take`, with a seed for each row's random changes."""
    crops_and_flips: bool = False

    @property
    def rows(self) -> int:
        return len(self.indices)

    def in_groups(self, size: int) -> "Rows":
        """Each `size` rows that follow one another count as one."""
        if self.rows % size:
            raise OrtgradError(
                f"The loss takes each example as {size} rows that follow one another, but the data "
                f"has {self.rows}. Remove the example that is cut short."
            )
        return replace(self, indices=np.arange(self.rows // size), rows_each=size)

    def read(self, indices: Array, seeds: Array | None = None) -> dict[str, Array]:
        """The rows of these examples. With a seed for each, they are augmented."""
        offsets = np.arange(self.rows_each)
        if self.rows_each > 1:
            indices = np.add.outer(indices * self.rows_each, offsets).ravel()
        if seeds is None or self.take_seeded is None:
            return self.take(indices)
        return self.take_seeded(indices, np.add.outer(seeds, offsets).ravel())

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        count = held_out_count(fraction, self.rows)
        order = random_stream(seed, SPLIT).permutation(self.indices)
        kept, held_out = np.sort(order[count:]), np.sort(order[:count])
        return replace(self, indices=kept), replace(self, indices=held_out)

    def batches(self, sampler: Sampler) -> Iterator[Batch]:
        order, seeds = self.indices, None
        if sampler.seed is not None:
            order = random_stream(sampler.seed, SHUFFLE, sampler.epoch).permutation(order)
        if self.take_seeded and sampler.augmentation_seed is not None:
            # A row's seed does not depend on its batch, its rank, or where the run was resumed.
            random = random_stream(sampler.augmentation_seed, AUGMENT, sampler.epoch)
            seeds = random.randint(2**31, size=self.indices.max() + 1, dtype=np.int64)
        for first in sampler.batch_starts(self.rows):
            whole = order[first : first + sampler.batch_size]
            share = whole[sampler.share(len(whole))]
            arrays = self.read(share, None if seeds is None else seeds[share])
            yield Batch(arrays, len(share), first + len(whole))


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

    def batch_count(self, batch_size: int) -> int | None:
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


def prefetch(batches: Iterable[Batch], lock: Lock) -> Generator[Batch, None, None]:
    """The same batches, each prepared on a thread, under `lock`, while the last is in use."""
    iterator = iter(batches)

    def prepare() -> Batch | None:
        with lock:
            return next(iterator, None)

    with ThreadPoolExecutor(1, thread_name_prefix="ortgrad-data") as pool:
        coming = pool.submit(prepare)
        while (batch := coming.result()) is not None:
            coming = pool.submit(prepare)
            yield batch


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
