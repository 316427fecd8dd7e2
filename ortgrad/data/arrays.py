"""Data that is arrays already: in memory, in an `.npz` file or in a folder of `.npy` files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import by_name, common_length
from ortgrad.data.dataset import Rows, one_block
from ortgrad.data.fields import (
    Array,
    Field,
    Locate,
    as_array,
    at_index,
    check_finite,
    check_logits,
    converted,
    shaped,
)
from ortgrad.data.frames import ColumnOrder
from ortgrad.data.labels import encode_labels
from ortgrad.data.options import DataOptions
from ortgrad.files import reading

_CHECKED_AT_ONCE = 1 << 22  # values, so that a mapped file is never in memory as a whole


def from_arrays(
    values: Mapping[str, Any],
    fields: Sequence[Field],
    options: DataOptions,
    locate: Locate = at_index,
) -> Rows:
    """Check every row now, so that none fails in the middle of training."""
    values = by_name(values, fields, *options.targets[:1])
    columns: list[tuple[Field, Array]] = []
    constants: dict[str, Array] = {}
    order = ColumnOrder(fields, options)
    for field in fields:
        if field.name not in values:
            continue
        value = order.arranged(values[field.name], field)
        array = shaped(as_array(value, field), field)
        if field.target and array.dtype.kind in "OUT" and array.ndim and array.size == len(array):
            labels = ["" if label is None else str(label) for label in array.flat]
            numbers, classes = encode_labels(labels, field, options.classes, locate)
            array, options = numbers.reshape(array.shape), replace(options, classes=classes)
        if field.per_row and array.ndim:
            _check_rows(array, field, locate, finite=not options.allow_nan)
            check_logits(array, field)
            columns.append((field, array))
        else:
            constants[field.name] = converted(array, field, locate)
            if not options.allow_nan:
                check_finite(constants[field.name], field, locate)
    lengths = {field.name: len(array) for field, array in columns}
    across = {f.name: f.row_axis for f in fields if f.row_axis and f.name in constants}
    lengths |= {name: constants[name].shape[axis] for name, axis in across.items()}
    rows = common_length(lengths, "The data")
    unclear = [
        field.name
        for field in fields
        if field.name in constants
        and rows in (constants[field.name].shape[n] for n in field.unnamed)
    ]

    def collate(indices: Array, _: Array | None = None) -> dict[str, Array]:
        if unclear and not np.array_equal(indices, np.arange(rows)):
            raise OrtgradError(
                f"{quoted(unclear[0])} has an axis as long as the data, and the model does not say "
                "whether that is the batch axis. Name the axes with input_shapes (--input-shape), "
                "as in state=2,batch,128."
            )
        batch = {f.name: np.ascontiguousarray(array[indices], f.dtype) for f, array in columns}
        return constants | batch | {n: constants[n].take(indices, a) for n, a in across.items()}

    widths = [array.shape[1] for field, array in columns if field.is_integer and array.ndim == 2]
    length = (lambda _: widths[0]) if widths else None
    return Rows(collate, one_block(np.arange(rows)), options, length=length, in_memory=True)


def load_npz(path: Path) -> dict[str, Array]:
    with reading(path), path.open("rb") as file, _loading(path):
        return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))


def read_npy_folder(folder: Path, fields: Sequence[Field], options: DataOptions) -> Rows:
    arrays = {}
    for path in sorted(folder.glob("[!.]*.npy")):
        with reading(path), _loading(path):
            arrays[path.stem] = np.lib.format.open_memmap(path, mode="r")
    return replace(from_files(arrays, folder, fields, options), in_memory=False)


def from_files(
    arrays: Mapping[str, Any], path: Path, fields: Sequence[Field], options: DataOptions
) -> Rows:
    return from_arrays(arrays, fields, options, lambda row: f"{at_index(row)} of {quoted(path)}")


def _check_rows(array: Array, field: Field, locate: Locate, *, finite: bool) -> None:
    step = max(_CHECKED_AT_ONCE // max(array[:1].size, 1), 1)
    for first in range(0, len(array), step):

        def locate_in_part(row: int, first: int = first) -> str:
            return locate(first + row)

        part = converted(array[first : first + step], field, locate_in_part)
        if finite:
            check_finite(part, field, locate_in_part)


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        if "object" in str(error).lower() and isinstance(error, ValueError):
            raise OrtgradError(
                f"{quoted(path)} holds pickled Python objects, which are never loaded because "
                "they can run code. Save plain arrays, with every row of the same shape."
            ) from error
        raise OrtgradError(
            f"{quoted(path)} is damaged or is not a NumPy file: {quoted(error)}. "
            "Save it again with numpy.savez or numpy.save."
        ) from error
