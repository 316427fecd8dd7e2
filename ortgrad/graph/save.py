"""Putting a model on disk, so that a failure at any moment leaves the old one whole."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, keep_beside, real_path, replacing, writing
from ortgrad.graph.external import Computed, all_tensors, map_tensors
from ortgrad.graph.serde import graph_protos, to_proto, write_streaming
from ortgrad.graph.write import shared
from ortgrad.guard import Guard, guarding, is_protected, is_reserved
from ortgrad.scratch import final_place

logger = logging.getLogger("ortgrad")

MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph itself
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads only what is in the model's own file
_ALIGNMENT = 2**16  # so that any system can map a large tensor


def save(
    model: ir.Model, path: StrPath, *, apart: bool = False, data_names: Sequence[str] = ()
) -> None:
    """Weights that are too large for one file go into a second, `<name>.data`, one at a time.

    With `apart` they always do. With `data_names` they are spread over files of those names.
    """
    final, model = real_path(path), model.clone()
    tensors = [_unwrapped(tensor) for tensor in all_tensors(model)]
    sources = {Path(t.path).resolve() for t in tensors if isinstance(t, ir.ExternalTensor)}
    outdated = [file for file in own_data_files(final) if file.resolve() not in sources]

    if apart or data_names or sum(map(_size, tensors)) > MOST_INLINE_BYTES:
        _save_apart(model, path, data_names or [_free_data_name(final)])
    else:
        map_tensors(model, _inline)
        with replacing(path) as temporary, temporary.open("wb") as stream:
            write_streaming(model, stream)
    for file in outdated:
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


def data_files(path: Path) -> set[Path]:
    """The files named after the model at `path` that it reads, or that it has left empty."""
    named = re.compile(re.escape(path.name) + r"(\.\d+)?[._]data(_\d+)?")
    try:
        files = {x for x in path.parent.iterdir() if named.fullmatch(x.name) and x.is_file()}
    except OSError:
        return set()
    read = external_files(path) if files else set()
    return {file for file in files if file in read or (path.exists() and not file.stat().st_size)}


def own_data_files(path: Path) -> set[Path]:
    """Those that go with the model: the run does not read them, nor does a copy beside it."""
    files = {file for file in data_files(path) if not is_protected(file)}
    for other in path.parent.iterdir() if files else ():
        if ".onnx" in other.suffixes and not re.search(r"data(_\d+)?$", other.suffix):
            files -= set() if real_path(other) == real_path(path) else external_files(other)
    return files


def data_in(folder: Path, names: Iterable[Path]) -> set[Path]:
    """The own data of the models among `names`. Both are relative to `folder`."""
    models = (folder / name for name in names if name.suffix == ".onnx")
    return {file.relative_to(folder) for model in models for file in own_data_files(model)}


def header(path: Path) -> onnx.ModelProto:
    """The file without its external data. It is empty if there is no model."""
    with suppress(Exception):  # the class depends on protobuf's implementation
        if path.is_file() and path.stat().st_size < 2**31:
            return onnx.load_model_from_string(path.read_bytes())
    return onnx.ModelProto()


def _free_data_name(path: Path) -> str:
    """The old model's data stays until that has been replaced. In a folder, the two go at once."""
    final = final_place(path)
    freed = own_data_files(final) if final != path else set()
    files = (final.with_name(f"{path.name}{f'.{n}' if n else ''}.data") for n in itertools.count())
    return next(x.name for x in files if x in freed or not (os.path.lexists(x) or is_reserved(x)))


def _save_apart(model: ir.Model, path: StrPath, names: Sequence[str]) -> None:
    final = real_path(path)
    share = max(sum(map(_size, all_tensors(model))), 1) / len(names)
    try:
        with replacing(path) as temporary, ExitStack() as stack:
            files = [stack.enter_context(replacing(final.with_name(name))) for name in names]
            streams = [stack.enter_context(file.open("wb")) for file in files]

            def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
                n = next((n for n, stream in enumerate(streams) if stream.tell() < share), -1)
                return _appended(tensor, streams[n], names[n])

            map_tensors(model, moved)
            temporary.write_bytes(to_proto(model).SerializeToString())
    except OrtgradError:
        for name in names:
            with suppress(OSError):
                final.with_name(name).unlink()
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


def external_files(path: Path) -> set[Path]:
    weights: list[onnx.TensorProto] = []
    for graph in graph_protos(header(path).graph):
        weights += graph.initializer
        weights += (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
    entries = (entry for weight in weights for entry in weight.external_data)
    return {path.parent / entry.value for entry in entries if entry.key == "location"}
