"""Map-style datasets, whose `dataset[i]` is one example."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import dataset
from ortgrad.data.arrays import from_arrays
from ortgrad.data.batch import LABEL_KEYS, by_name
from ortgrad.data.dataset import Block, Rows, one_block
from ortgrad.data.fields import Array, Field, as_array
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import stacked
from ortgrad.data.sources.records import RecordBlock
from ortgrad.data.sources.source import Source
from ortgrad.graph.names import attention_masks
from ortgrad.settings import TextSettings


def is_map_style(source: Any, fields: Sequence[Field]) -> bool:
    """An iterable, such as a list, holds batches unless its first item lacks an axis."""
    if not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        return False
    if not isinstance(source, Iterable):
        return True
    field = next((f for f in fields if f.per_row and f.shape and not f.target), None)
    is_known = isinstance(source, Sequence) or hasattr(source, "features")  # Hugging Face's
    if field is None or not is_known or not len(source):
        return False
    try:
        first = by_name(source[0], [replace(f, optional=f is not field) for f in fields])
        shape = getattr(value := first[field.name], "shape", None)
        rank = len(shape) if isinstance(shape, tuple) else np.ndim(value)
    except (OrtgradError, ValueError):
        return hasattr(source, "features")
    return rank == len(field.shape or ()) - 1


def read_map_style(
    source: Any, fields: Sequence[Field], options: DataOptions, text: TextSettings
) -> Rows:
    """Examples are read and checked when they are used, on the thread that asks for them."""
    if not len(source):
        raise OrtgradError("The dataset is empty. Give at least one example.")
    blocks = one_block(np.arange(len(source)))
    return _examples(blocks, int, lambda index: source[int(index)], fields, options, text)


def read_records(
    source: Source, fields: Sequence[Field], options: DataOptions, text: TextSettings
) -> Rows:
    """Of records that hold the model's inputs themselves. More than a window of them streams."""
    wanted = {*(field.name for field in fields), *LABEL_KEYS, *options.targets}

    def read(block: RecordBlock, first: int) -> Array:
        rows = (records[row] for records in block.read() for row in range(len(records)))
        examples = ({key: x for key, x in row.items() if key in wanted} for row in rows)
        return np.fromiter(enumerate(examples, first), object)

    blocks, kept, first = [], [], 0
    for block in source.blocks:
        items = read(block, first)
        blocks.append(Block(partial(read, block, first), len(items), block.size))
        kept += [] if source.size > dataset.WINDOW_BYTES else [items]
        first += len(items)
    blocks = one_block(np.concatenate(kept)) if kept else blocks
    return _examples(blocks, itemgetter(0), itemgetter(1), fields, options, text)


def _examples(
    blocks: Sequence[Block],
    number_of: Callable[[Any], int],
    fetch: Callable[[Any], Any],
    fields: Sequence[Field],
    options: DataOptions,
    text: TextSettings,
) -> Rows:
    """`number_of` and `fetch` give the number and the example for an item of the blocks."""
    top = next(block for block in blocks if block.rows).read()[:1].copy()

    def example(item: Any, seed: int) -> dict[str, Array]:
        _seed_generators(seed)
        given = fetch(item)
        try:
            values = by_name(given, fields, *options.targets[:1])
            # A copy, since the dataset may refill one buffer.
            return {f.name: as_array(values[f.name], f).copy() for f in fields if f.name in values}
        except OrtgradError as error:
            raise OrtgradError(f"In example {number_of(item)} of the dataset: {error}") from error

    def collate(items: Array, seeds: Array | None = None) -> dict[str, Array]:
        read = items if len(items) else top  # an empty share needs its shapes too
        numbers = list(map(number_of, read))
        with _generators_restored():
            examples = list(map(example, read, numbers if seeds is None else [*seeds.tolist(), 0]))
        values = _collated(examples, numbers, fields, options, text)
        rows = from_arrays(values, sure, options, lambda row: f"example {numbers[row]}")
        return rows.collate(np.arange(len(items)), None)

    sure = [replace(field, unnamed=()) for field in fields]
    collate(top)
    return Rows(collate, blocks, options, can_prefetch=False, is_random=True)


def _collated(
    examples: Sequence[Mapping[str, Array]],
    numbers: Sequence[int],
    fields: Sequence[Field],
    options: DataOptions,
    text: TextSettings,
) -> dict[str, Array]:
    has_mask = bool(attention_masks(field.name for field in fields))
    batch = {}
    for field in (f for f in fields if all(f.name in example for example in examples)):
        first, *_ = rows = [example[field.name] for example in examples]
        if field.target and first.dtype.kind in "OUT" and options.classes is None:
            raise OrtgradError(
                f"The label of example {numbers[0]} is {quoted(first.tolist())}. Give class "
                "numbers, or name every class with the classes option."
            )
        is_padded = field.ignore_index is not None or (has_mask and not field.target)
        for number, row in zip(numbers, rows, strict=True):
            if not (field.per_row or field.row_axis):
                fits = np.array_equal(row, first)
            else:
                fits = row.shape == first.shape or (is_padded and row.ndim == first.ndim)
            if not fits:
                raise OrtgradError(
                    f"Examples {numbers[0]} and {number} cannot share a batch, because they differ "
                    f"in {'the shape of ' * field.per_row}{quoted(field.name)}. Make them alike, "
                    "or give a loader that collates them."
                )
        if field.row_axis:
            join = np.concatenate if first.ndim == len(field.shape or ()) else np.stack
            batch[field.name] = join(rows, field.row_axis)
        elif not field.per_row:
            batch[field.name] = first
        elif is_padded and first.ndim and first.ndim == len(field.shape or (0, 0)) - 1:
            wide = replace(
                field, dtype=np.result_type(*rows, np.int32 if field.is_integer else np.int8)
            )
            filling = text.pad_id if field.name in ("input_ids", "decoder_input_ids") else None
            batch[field.name] = stacked(rows, wide, filling)
        else:
            batch[field.name] = np.stack(rows)
    return batch


def _seed_generators(seed: int) -> None:
    """Random transforms draw from these, which no resumed run and no other rank would share."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed + (1 << 31))  # else it draws as NumPy does


@contextmanager
def _generators_restored() -> Iterator[None]:
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restoring.callback(torch.set_rng_state, torch.get_rng_state())
        yield
