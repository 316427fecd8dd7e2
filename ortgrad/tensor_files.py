"""Safetensors files, which hold no code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, reading, replacing
from ortgrad.guard import Kind


def as_json(record: object) -> str:
    """For a file's metadata. Options may hold NumPy's numbers, and paths."""
    return json.dumps(record, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def write_tensors(
    path: StrPath, tensors: Mapping[str, Array], metadata: dict[str, str], kind: Kind = None
) -> None:
    with replacing(path, kind) as temporary:
        dump_tensors(temporary, tensors, metadata)


def dump_tensors(temporary: Path, tensors: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Into the path that `replacing` yields."""
    try:
        safetensors.numpy.save_file(dict(tensors), temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def shapes_in(file: Any) -> dict[str, tuple[int, ...]]:
    names = file.keys()
    return {name: tuple(file.get_slice(name).get_shape()) for name in names}


@contextmanager
def open_tensors(path: StrPath, kind: Kind = None) -> Iterator[Any]:
    """The open file, from which tensors are read one at a time."""
    try:
        with reading(path, kind):
            as_path(path).open("rb").close()  # the library's own errors do not say what is wrong
            with safetensors.safe_open(path, framework="numpy") as file:
                yield file
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise OrtgradError(
            f"{quoted(path)} is damaged, or is no safetensors file of ortgrad's: {quoted(error)}. "
            "Use another copy."
        ) from error
