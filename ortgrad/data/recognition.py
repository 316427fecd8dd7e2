"""Recognising the records in whatever was given as data: a path, a frame, a list or a data set."""

import os
from collections.abc import Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.frames import is_frame, is_table
from ortgrad.data.kinds import AUDIO_SUFFIXES, IMAGE_SUFFIXES, takes_tokens
from ortgrad.data.part import Request
from ortgrad.data.reading import check_content, require
from ortgrad.data.sources import source as sources
from ortgrad.data.sources.folders import check_classes, files_in, report_unread
from ortgrad.data.sources.source import Source

if TYPE_CHECKING:
    from ortgrad.data.sources.delimited import Delimited


def find_records(source: Any, request: Request) -> Source | None:
    """None for arrays, examples of arrays, and batches."""
    if isinstance(source, Path):
        return _in_folder(source, request) if source.is_dir() else _in_file(source, request)
    if is_frame(source):
        is_needed = _is_text(request) or is_table(source, request.fields)
        return sources.of_frame(source) if is_needed else None
    if isinstance(source, Mapping) and all(isinstance(x, list) for x in source.values()):
        is_even = len(set(map(len, source.values()))) == 1
        rows = zip(*source.values(), strict=True) if is_even else ()
        source = [dict(zip(source, row, strict=True)) for row in rows]
    items: Any = source
    is_indexed = isinstance(source, list) or hasattr(source, "features")  # as Hugging Face's is
    if not (is_indexed and isinstance(source, Sized) and len(source)):
        return None
    if sources.is_hugging_face(items):
        is_ready = request.inputs and all(f.name in items.features for f in request.inputs)
        return None if is_ready and not request.options.causal_lm else sources.of_frame(items)
    if isinstance(items[0], str | os.PathLike) and not any(f.is_text for f in request.inputs):
        return _of_inputs(items, request)
    return sources.of_list(items) if _is_record(items[0], request) else None


def _is_text(request: Request) -> bool:
    return takes_tokens(request) and request.settings.text.definition is not None


def _is_record(item: Any, request: Request) -> bool:
    if not isinstance(item, Mapping) or any(
        np.ndim(x) for x in item.values() if hasattr(x, "shape")
    ):
        return False
    if request.options.causal_lm and isinstance(ids := item.get("input_ids"), list):
        return all(isinstance(token, int) for token in ids)
    if not request.inputs:
        return any(isinstance(x, str) for x in item.values()) or bool({"tokens", "image"} & {*item})
    return not any(field.name in item for field in request.inputs)


def _of_inputs(items: Any, request: Request) -> Source:
    """Texts, or the paths of images or of recordings."""
    key = next(iter(request.options.columns or ()), None)
    if takes_tokens(request):
        return sources.of_list([{key or "text": text} for text in items])
    key = key or ("audio" if str(items[0]).lower().endswith(AUDIO_SUFFIXES) else "image")
    return sources.of_media_files([{key: Path(path)} for path in items], key)


def _in_file(path: Path, request: Request) -> Source | None:
    if not path.exists() and (files := sources.matching(path)):
        return _of_files(path, files, request)
    check_content(path)
    suffix = path.suffix.lower()
    if suffix in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES) and not takes_tokens(request):
        return _of_inputs([path], request)
    if suffix not in (".npz", *sources.SUFFIXES):
        raise OrtgradError(
            f"{quoted(path)} is not a kind of data that ortgrad reads. Give an .npz, .csv, .tsv, "
            ".parquet or .jsonl file, or a folder of shards, .npy files, images or recordings."
        )
    return None if suffix == ".npz" else _of_files(path, [path], request)


def _of_files(path: Path, files: Sequence[Path], request: Request) -> Source:
    return sources.of_files(path, files, partial(_delimited, request), request.options.encoding)


def _delimited(request: Request, path: Path) -> "Delimited":
    from ortgrad.data.sources.delimited import Delimited

    options, is_text = request.options, _is_text(request)
    known = [*options.targets, *(options.columns or ()), *(f.name for f in request.fields)]
    known += ["text", "sentence", "prompt", "messages", "label"] if is_text else []
    return Delimited(path, known, options.encoding, of_texts=is_text)


def _in_folder(folder: Path, request: Request) -> Source | None:
    if any(folder.glob("[!.]*.npy")):
        return None
    files = files_in(folder)
    if shards := sources.shards_in(folder, files, IMAGE_SUFFIXES + AUDIO_SUFFIXES):
        return _of_files(folder, shards, request)
    sounds = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
    if len(sounds) > sum(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
        key, rows = "audio", _sound_records(folder, files, sounds, request)
    else:
        require("PIL", "images")
        from ortgrad.data.media.images import image_records

        key, rows = "image", image_records(folder, files, request)
    # Folders named by numbers are class numbers if the model has those and more, and else names.
    names, classes = {row.get("label", "") for row in rows}, None
    if request.target and all(name.isdecimal() for name in names):
        capacity = len(request.target.valid or ())
        if max(map(int, names)) >= capacity or len(names) == capacity:
            classes = sorted(names, key=int)
    return sources.of_media_files(rows, key, classes)


def _sound_records(
    folder: Path, files: Sequence[Path], sounds: Sequence[Path], request: Request
) -> list[dict[str, Any]]:
    report_unread(folder, files, sounds, "recordings")
    if not request.target:
        return [{"audio": path} for path in sounds]
    if unsorted := [path for path in sounds if path.parent == folder]:
        raise OrtgradError(
            f"{quoted(unsorted[0])} has no label. Move it into its class's folder, or give a file "
            "that lists each recording with its label or transcript."
        )
    if request.options.classes is None:
        check_classes(folder, sounds)
    return [{"audio": path, "label": path.relative_to(folder).parts[0]} for path in sounds]
