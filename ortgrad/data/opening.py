"""Opening whatever the user gave as data."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_keywords
from ortgrad.data.arrays import from_arrays, from_files, load_npz, read_npy_folder
from ortgrad.data.batch import by_name
from ortgrad.data.dataset import Dataset, Sampler, Stream
from ortgrad.data.fields import Field
from ortgrad.data.frames import is_frame, is_table
from ortgrad.data.indexed import is_map_style, read_map_style
from ortgrad.data.kinds import AUDIO_SUFFIXES, IMAGE_SUFFIXES, parts_for, takes_tokens
from ortgrad.data.options import DataOptions
from ortgrad.data.part import Request
from ortgrad.data.pipeline import Pipeline
from ortgrad.data.reading import check_content, require
from ortgrad.data.sources import finding
from ortgrad.data.sources.finding import Source
from ortgrad.data.sources.folders import files_in, find_splits
from ortgrad.files import as_path, reading
from ortgrad.graph.names import listing
from ortgrad.guard import mark_as_data
from ortgrad.settings import Settings, with_options

if TYPE_CHECKING:
    from ortgrad.data.sources.delimited import Table

_MOST_CLASSES = 1 << 20
_OF_ARRAYS = ("target", "classes", "columns", "feature_names", "allow_nan")


def open_data(
    source: Any,
    fields: Sequence[Field],
    options: DataOptions | None = None,
    model: Settings | None = None,
    asked: Collection[str] = (),
) -> Dataset:
    """Read and check a path, a data frame, records, arrays, a map-style dataset, or batches.

    `model` is what the model's files say. It is an error if the job ignores an option in `asked`.
    """
    if isinstance(source, Dataset):
        return source
    options = options.copy() if options else DataOptions()
    request = Request(fields, options, with_options(model or Settings(), vars(options)))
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
        return _open_arrays(
            source, request._replace(options=request.options.following(settings, keys))
        )
    first = records.first()
    options = request.options.following(settings, [*map(str, first.examples)])
    request = request._replace(options=options)
    if parts := parts_for(first, request, is_table=records.table is not None):
        refuse_ignored(asked, [x for part in parts for x in part.options], request)
        return Pipeline(parts, request).open(records)
    refuse_ignored(asked, _OF_ARRAYS, request)
    if records.table is None or finding.is_hugging_face(source):
        rows = [piece[row] for piece in records.records() for row in range(len(piece))]
        if is_map_style(rows, fields):
            return read_map_style(rows, fields, options, settings.text)
        records = finding.of_frame(rows) if records.table is None else records
    from ortgrad.data.tables import from_table

    assert records.table is not None
    return from_table(records.table(), fields, options)


def refuse_ignored(asked: Collection[str], followed: Collection[str], request: Request) -> None:
    has_tokens = any(
        field.is_integer and len(field.shape or (0, 0)) > 1 for field in request.fields
    )
    followed = {
        *followed,
        "decimal",
        "encoding",
        *["tokenizer"] * (has_tokens or "preprocessor" in followed),
    }
    if ignored := [name for name in asked if name not in followed]:
        raise OrtgradError(
            f"{listing(ignored)} would have no effect on this data with this model and loss. "
            f"Leave {'them' if ignored[1:] else 'it'} out."
        )


def _open_arrays(source: Any, request: Request) -> Dataset:
    fields, options, settings = request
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


def find_records(source: Any, request: Request) -> Source | None:
    """None for arrays and batches."""
    if isinstance(source, Path):
        return _in_files(source, request)
    if is_frame(source):
        is_text = takes_tokens(request) and request.settings.text.definition
        return finding.of_frame(source) if is_text or is_table(source, request.fields) else None
    if finding.is_hugging_face(source) and isinstance(source, Sized):
        is_ready = request.inputs and all(f.name in source.features for f in request.inputs)  # type: ignore[attr-defined]
        return None if is_ready and not request.options.causal_lm else finding.of_frame(source)
    if isinstance(source, Mapping) and all(isinstance(x, list) for x in source.values()):
        if len({len(column) for column in source.values()}) != 1:
            return None
        source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    if (
        not (isinstance(source, list) or hasattr(source, "features"))
        or not isinstance(source, Sized)
        or not len(source)
    ):
        return None
    if isinstance(source[0], str | os.PathLike) and not any(f.is_text for f in request.inputs):  # type: ignore[index]
        return _of_inputs(source, request)
    return finding.of_list(source) if _is_record(source[0], request) else None  # type: ignore[index]


def _is_record(item: Any, request: Request) -> bool:
    """As opposed to a batch, or to an example of arrays."""
    if not isinstance(item, Mapping) or any(np.ndim(x) for x in item.values() if _is_array(x)):
        return False
    if request.options.causal_lm and isinstance(ids := item.get("input_ids"), list):
        return all(isinstance(token, int) for token in ids)
    if not request.inputs:
        return any(isinstance(value, str) for value in item.values()) or "tokens" in item
    return not any(field.name in item for field in request.inputs)


def _of_inputs(items: Any, request: Request) -> Source:
    """Texts, or the paths of images or of recordings."""
    key = next(iter(request.options.columns or ()), None)
    if takes_tokens(request):
        return finding.of_list([{key or "text": text} for text in items])
    key = key or ("audio" if str(items[0]).lower().endswith(AUDIO_SUFFIXES) else "image")
    return finding.of_media_files([{key: Path(path)} for path in items], key)


def _in_files(path: Path, request: Request) -> Source | None:
    def read_table(file: Path) -> "Table":
        from ortgrad.data.sources.delimited import read_delimited

        options = request.options
        known = [*options.targets, *(options.columns or ()), *(f.name for f in request.fields)]
        is_text = bool(takes_tokens(request) and request.settings.text.definition)
        known += ["text", "label"] * is_text
        return read_delimited(file, known, options.encoding, keeps_spaces=is_text)

    of_files = partial(
        finding.of_files, path, read_table=read_table, encoding=request.options.encoding
    )
    if path.is_dir():
        if any(path.glob("[!.]*.npy")):
            return None
        files = files_in(path)
        if shards := finding.shards_in(path, files):
            return of_files(shards)
        if sounds := [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]:
            return _of_folder(
                [{"audio": x, **_class_of(x, path)} for x in sounds], "audio", request
            )
        require("PIL", "images")
        from ortgrad.data.media.images import image_records

        return _of_folder(image_records(path, files, request), "image", request)
    if not path.exists() and (files := finding.matching(path)):
        return of_files(files)
    check_content(path)
    if (suffix := path.suffix.lower()) in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES):
        return _of_inputs([path], request)
    if suffix not in (".npz", *finding.SUFFIXES):
        raise OrtgradError(
            f"{quoted(path)} is not a kind of data that ortgrad reads. Give an .npz, .csv, .tsv, "
            ".parquet or .jsonl file, or a folder of shards, .npy files, images or recordings."
        )
    return None if suffix == ".npz" else of_files([path])


def _class_of(file: Path, folder: Path) -> dict[str, str]:
    return {} if file.parent == folder else {"label": file.relative_to(folder).parts[0]}


def _of_folder(rows: Sequence[Mapping[str, Any]], key: str, request: Request) -> Source:
    """Folders named by numbers are class numbers if the model has those, and else names."""
    names, classes = {row.get("label", "") for row in rows}, None
    if request.target and all(name.isdecimal() for name in names):
        capacity = len(request.target.valid or ())
        if max(map(int, names)) >= capacity or len(names) == capacity:
            classes = sorted(names, key=int)
    return finding.of_media_files(rows, key, classes)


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
