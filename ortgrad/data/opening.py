"""Opening whatever the user gave as data."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_keywords
from ortgrad.data.arrays import from_arrays, from_files, load_npz, read_npy_folder
from ortgrad.data.batch import by_name
from ortgrad.data.corpus import open_corpus
from ortgrad.data.dataset import Dataset, Sampler, Stream
from ortgrad.data.fields import Field
from ortgrad.data.indexed import is_map_style, read_map_style, read_records
from ortgrad.data.kinds import parts_for
from ortgrad.data.options import DataOptions
from ortgrad.data.part import MakePart, Request
from ortgrad.data.pipeline import Pipeline
from ortgrad.data.reading import require
from ortgrad.data.recognition import find_records
from ortgrad.data.sources.folders import find_splits
from ortgrad.data.text.texts import Texts
from ortgrad.files import as_path, reading
from ortgrad.graph.names import listing
from ortgrad.guard import mark_as_data
from ortgrad.settings import Settings, with_options

_MOST_CLASSES = 1 << 20
_OF_ARRAYS = ("target", "classes", "columns", "feature_names", "allow_nan")


def open_data(
    source: Any,
    fields: Sequence[Field],
    options: DataOptions | None = None,
    model: Settings | None = None,
    asked: Collection[str] = (),
    part: MakePart | None = None,
) -> Dataset:
    """Read and check a path, a data frame, records, arrays, a map-style dataset, or batches.

    `model` is what the model's files say. It is an error if the job ignores an option in `asked`.
    """
    if isinstance(source, Dataset):
        return source
    options = options.copy() if options else DataOptions()
    request = Request(fields, options, with_options(model or Settings(), vars(options)), part)
    if isinstance(source, str | os.PathLike):
        mark_as_data(as_path(source))
        with reading(source):
            return _open(Path(source), request, asked)
    return _open(source, request, asked)


def _open(source: Any, request: Request, asked: Collection[str]) -> Dataset:
    fields, settings = request.fields, request.settings
    if (records := find_records(source, request)) is None:
        refuse_ignored(asked, _OF_ARRAYS, request)
        keys = [*map(str, source)] if isinstance(source, Mapping) else []
        options = request.options.following(settings, keys)
        return _open_arrays(source, request._replace(options=options))
    first = records.first()
    options = request.options.following(settings, [*map(str, first.examples)])
    request = request._replace(options=options)
    if parts := parts_for(first, request, is_table=bool(records.tables)):
        followed, corpus = [x for part in parts for x in part.options], None
        if options.corpus and options.rows_per_example > 1 and isinstance(parts[0], Texts):
            followed, corpus = [*followed, "corpus"], open_corpus(options.corpus, parts[0], request)
        refuse_ignored(asked, followed, request)
        return replace(Pipeline(parts, request).open(records), corpus=corpus)
    refuse_ignored(asked, _OF_ARRAYS, request)
    if not records.tables and is_map_style([first[0]], fields):  # so unequal lists are padded
        return read_records(records, fields, options, settings.text)
    require("pyarrow", "tables")
    from ortgrad.data.tables import from_tables

    return from_tables(records, fields, options)


def refuse_ignored(asked: Collection[str], followed: Collection[str], request: Request) -> None:
    has_tokens = any(f.is_integer and len(f.shape or (0, 0)) > 1 for f in request.fields)
    followed = [*followed, "decimal", "encoding"]  # the validation data may be a file
    if has_tokens or "preprocessor" in followed:  # its folder gives that, and it is exported
        followed.append("tokenizer")
    if all(field.optional for field in request.fields if field.target):
        followed += ["classes", "target"]  # they name predictions, and a column to pass over
    if ignored := [name for name in asked if name not in followed]:
        raise OrtgradError(
            f"{listing(ignored)} would have no effect on this data with this model and loss. "
            f"Leave {'them' if ignored[1:] else 'it'} out."
        )


def _open_arrays(source: Any, request: Request) -> Dataset:
    fields, options, settings = request.fields, request.options, request.settings
    if isinstance(source, Path) and source.is_dir():
        return read_npy_folder(source, fields, options)
    if isinstance(source, Path):
        return from_files(load_npz(source), source, fields, options)
    if isinstance(source, Mapping):
        return from_arrays(source, fields, options)
    if _is_array(source) or (isinstance(source, tuple) and all(map(_is_array, source))):
        return from_arrays(by_name(source, fields), fields, options)
    if is_map_style(source, fields):
        return read_map_style(source, fields, options, settings.text)
    if isinstance(source, Iterable):
        return Stream(source, fields, options)
    raise OrtgradError(
        f"The data is of type {type(source).__name__}. Give a path, a data frame, records, a dict "
        "of arrays, a map-style dataset, or an iterable of batches, such as a DataLoader."
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__")


def find_classes(data: Any, **data_options: Any) -> list[str]:
    """The labels in what `Trainer.fit` takes, to size a new `Head` before there is a trainer."""
    check_keywords(find_classes, data_options, vars(DataOptions()))
    target = Field("target", np.dtype(np.int64), target=True)
    options = replace(
        DataOptions(**data_options), causal_lm=False, tokenizer=None, preprocessor=None
    )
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
