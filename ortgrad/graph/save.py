"""Putting a model on disk, so that a failure at any moment leaves the old one whole."""

import itertools
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, keep_beside, real_path, replacing, writing
from ortgrad.graph.external import Computed, all_tensors, map_tensors
from ortgrad.graph.serde import to_proto, write_streaming
from ortgrad.graph.write import shared
from ortgrad.guard import Guard, guarding, is_protected

logger = logging.getLogger("ortgrad")

MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph itself
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads only what is in the model's own file
_ALIGNMENT = 2**16  # so that any system can map a large tensor


def save(model: ir.Model, path: StrPath, data_suffix: str | None = None) -> None:
    """Weights that are too large for one file go into a second, `<name>.data`.

    With `data_suffix` they always do, and that ends its name. They are written one at a time.
    """
    final, model = real_path(path), model.clone()
    tensors = [_unwrapped(tensor) for tensor in all_tensors(model)]
    sources = {Path(t.path).resolve() for t in tensors if isinstance(t, ir.ExternalTensor)}
    outdated = [file for file in _own_data_files(final) if file.resolve() not in sources]

    if data_suffix is None and sum(map(_size, tensors)) <= MOST_INLINE_BYTES:
        map_tensors(model, _inline)
        with replacing(path) as temporary, temporary.open("wb") as stream:
            write_streaming(model, stream)
    else:
        _save_apart(model, path, data_suffix or ".data")
    for file in outdated:
        if not is_protected(file):
            with suppress(OSError):  # Windows keeps a file that is mapped
                file.unlink()


def save_in_place(model: ir.Model, path: StrPath, guard: Guard) -> None:
    """As `save`, but `path` may be the model that `guard` saw read, which is then kept beside."""
    with guarding(guard):
        if is_protected(as_path(path)) and not is_protected(path, "model"):
            with writing(path):
                kept = keep_beside(path, "original")
            guard.forget(path)
            logger.warning(
                "The model was read from %s, which is kept as %s.", *map(quoted, (path, kept))
            )
        save(model, path)


def inline(model: ir.Model) -> onnx.ModelProto:
    """One protobuf that holds all the weights, external ones too."""
    model = model.clone()
    map_tensors(model, _inline)
    return to_proto(model)


def _save_apart(model: ir.Model, path: StrPath, suffix: str) -> None:
    """The data gets a free name, so that the old model's stays until that has been replaced."""
    final = real_path(path)
    names = (f"{final.name}{f'.{n}' if n else ''}{suffix}" for n in itertools.count())
    data = next(file for name in names if not os.path.lexists(file := final.parent / name))
    try:
        with replacing(path) as temporary, replacing(data) as weights, weights.open("wb") as stream:
            map_tensors(model, lambda tensor: _appended(tensor, stream, data.name))
            temporary.write_bytes(to_proto(model).SerializeToString())
    except OrtgradError:
        with suppress(OSError):
            data.unlink()
        raise
    if real_path(Path(path).parent) != final.parent:
        logger.warning(
            "%s is a link. Open the model as %s, where its data lies.", *map(quoted, (path, final))
        )


def _size(tensor: ir.TensorProtocol) -> int:
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _unwrapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.LazyTensor) and not isinstance(tensor, Computed):
        return _unwrapped(tensor.raw())
    return tensor


def _inline(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return shared(tensor, tensor.name or "") if isinstance(tensor, ir.ExternalTensor) else tensor


def _appended(tensor: ir.TensorProtocol, stream: BinaryIO, location: str) -> ir.TensorProtocol:
    if _size(tensor) < _LEAST_EXTERNAL_BYTES:
        return _inline(tensor)
    alignment = _ALIGNMENT if tensor.nbytes > 16 * _ALIGNMENT else 64
    stream.write(bytes(-stream.tell() % alignment))
    offset = stream.tell()
    shared(tensor, "").tofile(stream)  # type: ignore[attr-defined]
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def _own_data_files(path: Path) -> set[Path]:
    """The files named after the model at `path` that it reads, and no copy of it beside it does."""
    ours = re.compile(re.escape(path.name) + r"(\.\d+)?[._]data")
    try:
        beside = [file for file in path.parent.iterdir() if file != path]
    except OSError:
        return set()
    files = {file for file in beside if ours.fullmatch(file.name)}
    files = files and files & _external_files(path)
    for other in beside:
        if files and ".onnx" in other.suffixes and not other.suffix.endswith("data"):
            files -= set() if real_path(other) == path else _external_files(other)
    return files


def _external_files(path: Path) -> set[Path]:
    if not path.is_file() or path.stat().st_size >= 2**31:
        return set()
    try:
        weights = onnx.load_model_from_string(path.read_bytes()).graph.initializer
    except Exception:  # no model there; the class depends on protobuf's implementation
        return set()
    return {path.parent / e.value for x in weights for e in x.external_data if e.key == "location"}
