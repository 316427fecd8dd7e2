"""Choosing the reader for whatever the user gave as data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_keywords
from ortgrad.data.arrays import from_arrays, from_files, load_npz, read_npy_folder
from ortgrad.data.batch import by_name
from ortgrad.data.dataset import Dataset, Sampler, Stream
from ortgrad.data.fields import Field
from ortgrad.data.frames import is_table
from ortgrad.data.indexed import is_map_style, read_map_style
from ortgrad.data.language.sources import find_blocks
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import check_content, require
from ortgrad.data.sources.folders import files_in, find_splits, report_unread, without_markers
from ortgrad.files import as_path, reading
from ortgrad.guard import mark_as_data, protect

if TYPE_CHECKING:
    from ortgrad.data.language.preview import Preview

_DELIMITED = (".csv", ".tsv", ".txt")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_MOST_CLASSES = 1 << 20


def open_data(source: Any, fields: Sequence[Field], options: DataOptions | None = None) -> Dataset:
    """Read and check a path, a data frame, arrays, a map-style dataset, or batches."""
    options = options.copy() if options else DataOptions()
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        mark_as_data(as_path(source))
    if options.causal_lm and (blocks := find_blocks(source, options.encoding)) is not None:
        require("tokenizers", "text")
        from ortgrad.data.language.reader import read_corpus

        return read_corpus(blocks, fields, options)
    if isinstance(source, str | os.PathLike):
        with reading(source):
            return _read(Path(source), fields, options)
    if is_table(source, fields):
        require("pyarrow", "tables")
        from ortgrad.data import tables
        from ortgrad.data.sources import columnar

        return tables.from_table(columnar.read_frame(source), fields, options)
    if isinstance(source, Mapping):
        return from_arrays(source, fields, options)
    if _is_array(source) or (isinstance(source, tuple) and all(map(_is_array, source))):
        return from_arrays(by_name(source, fields), fields, options)
    if is_map_style(source, fields):
        return read_map_style(source, fields, options)
    if isinstance(source, Iterable):
        return Stream(source, fields, options)
    raise OrtgradError(
        f"The data is of type {type(source).__name__}. Give a path, a data frame, a dict of "
        "arrays, a map-style dataset, or an iterable of batches, such as a DataLoader."
    )


def find_classes(data: Any, **data_options: Any) -> list[str]:
    """The labels in what `Trainer.fit` takes, to size a new `Head` before there is a trainer."""
    check_keywords(find_classes, data_options, vars(DataOptions()))
    target = Field("target", np.dtype(np.int64), target=True)
    options = replace(DataOptions(**data_options), causal_lm=False)
    splits = find_splits(data, options.classes, labelled=True)
    labels = open_data(splits.train if splits else data, [target], options)
    if labels.options.classes is not None:
        return list(labels.options.classes)
    largest = max(int(batch.arrays["target"].max()) for batch in labels.batches(Sampler(256)))
    if not 0 <= largest < _MOST_CLASSES:
        raise OrtgradError(
            f"The largest label is {largest}, which is no class number. "
            "Number the classes from 0, or name them with the classes option."
        )
    return list(map(str, range(largest + 1)))


def preview(source: Any, index: int = 0, **options: Any) -> "Preview":
    """Example `index` of a language model's data, with the tokens that the loss covers.

    `options` are those of `DataOptions`, of which `tokenizer` is needed. Print the result.
    """
    require("tokenizers", "text")
    from ortgrad.data.language.preview import preview_of

    check_keywords(preview, options, vars(DataOptions()))
    chosen = DataOptions(**options)
    if (blocks := find_blocks(source, chosen.encoding)) is None:
        raise OrtgradError(
            "There are no examples to preview there. Give a JSON Lines or Parquet file, a folder "
            "of them, or a list of records."
        )
    return preview_of(blocks, index, chosen)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _read(path: Path, fields: Sequence[Field], options: DataOptions) -> Dataset:
    # A reader that needs an extra is imported only once that is known to be there.
    if path.is_dir():
        return _read_folder(path, fields, options)

    check_content(path)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return from_files(load_npz(path), path, fields, options)
    if suffix in (*_DELIMITED, ".parquet"):
        require("pyarrow", "tables")
        from ortgrad.data import tables
        from ortgrad.data.sources import columnar

        if suffix in _DELIMITED:
            return tables.read_csv(path, fields, options)
        return tables.from_table(columnar.read_parquet(path, [path]), fields, options)
    if suffix in _JSON_LINES:
        require("tokenizers", "text")
        from ortgrad.data.json_lines import read_json_lines

        return read_json_lines(path, fields, options)
    raise OrtgradError(
        f"{quoted(path)} is not a kind of data that ortgrad reads. Give an .npz, .csv, .tsv, "
        ".parquet or .jsonl file, a folder of .npy or .parquet files, or a folder of images."
    )


def _read_folder(folder: Path, fields: Sequence[Field], options: DataOptions) -> Dataset:
    if any(folder.glob("[!.]*.npy")):
        return read_npy_folder(folder, fields, options)
    files = files_in(folder)
    shown = without_markers(folder, files)
    parquet = [path for path in shown if path.suffix.lower() == ".parquet"]
    if parquet and 2 * len(parquet) >= len(shown):  # not a table of notes among images
        require("pyarrow", "tables")
        from ortgrad.data import tables
        from ortgrad.data.sources import columnar

        protect(*parquet)
        report_unread(folder, shown, parquet, "Parquet")
        return tables.from_table(columnar.read_parquet(folder, parquet), fields, options)
    require("PIL", "images")
    from ortgrad.data.media.images import read_image_folder

    return read_image_folder(folder, files, fields, options)
