"""Choosing the reader for whatever the user gave as data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays, read_npy_folder, read_npz
from ortgrad.data.batch import by_name
from ortgrad.data.dataset import Dataset, Stream
from ortgrad.data.fields import Field
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import require
from ortgrad.files import reading

_TABLES = (".csv", ".tsv", ".txt", ".parquet")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_LFS_POINTER = b"version https://git-lfs"
_MOST_CLASSES = 1 << 20


def open_data(source: Any, fields: Sequence[Field], options: DataOptions | None = None) -> Dataset:
    """Read and check a path, a mapping or tuple of arrays, or an iterable of batches."""
    options = options.copy() if options else DataOptions()
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        with reading(source):
            return _read(Path(source), fields, options)
    if isinstance(source, Mapping):
        return from_arrays(source, fields, options, finite=False)
    if _is_array(source) or (isinstance(source, tuple) and all(map(_is_array, source))):
        return from_arrays(by_name(source, fields), fields, options, finite=False)
    if isinstance(source, Iterable):
        return Stream(source, fields, options)
    raise OrtgradError(
        f"The data is of type {type(source).__name__}. Give a path, a dict of arrays or an "
        "iterable of batches, such as a DataLoader."
    )


def find_classes(source: Any, options: DataOptions | None = None) -> Sequence[str]:
    """The classes in the data, found without a model. Numbered ones run up from 0."""
    target = Field("target", np.dtype(np.int64), target=True)
    data = open_data(source, [target], replace(options or DataOptions(), causal_lm=False))
    if data.options.classes is not None:
        return data.options.classes
    largest = max(int(batch.arrays["target"].max()) for batch in data.batches(256))
    if not 0 <= largest < _MOST_CLASSES:
        raise OrtgradError(
            f"The largest label is {largest}, which is no class number. "
            "Number the classes from 0, or name them with the classes option."
        )
    return tuple(map(str, range(largest + 1)))


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _read(path: Path, fields: Sequence[Field], options: DataOptions) -> Dataset:
    # A reader that needs an extra is imported only once that is known to be there.
    if path.is_dir():
        if any(path.glob("[!.]*.npy")):
            return read_npy_folder(path, fields, options)
        require("PIL", "images")
        from ortgrad.data.images import read_image_folder

        return read_image_folder(path, fields, options)

    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if not head:
        raise OrtgradError(f"{quoted(path)} is empty. Give a file with at least one row.")
    if head == _LFS_POINTER:
        raise OrtgradError(f"{quoted(path)} is a Git LFS pointer. Fetch it with: git lfs pull")
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_npz(path, fields, options)
    if suffix in _TABLES:
        require("pyarrow", "tables")
        from ortgrad.data.tables import read_table

        return read_table(path, fields, options)
    if suffix in _JSON_LINES:
        require("tokenizers", "text")
        from ortgrad.data.text import read_json_lines

        return read_json_lines(path, fields, options)
    raise OrtgradError(
        f"{quoted(path)} is not a kind of data that ortgrad reads. Give an .npz, .csv, .tsv, "
        ".parquet or .jsonl file, a folder of .npy files, or a folder of images per class."
    )
