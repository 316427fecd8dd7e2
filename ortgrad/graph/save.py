"""Putting a model on disk, so that a failure at any moment leaves the old one whole."""

import itertools
import os
import re
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, check_writable, replacing
from ortgrad.graph.external import all_tensors, map_tensors
from ortgrad.graph.serde import to_proto
from ortgrad.graph.write import shared

MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph itself
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads only what is in the model's own file
_ALIGNMENT = 2**16  # so that any system can map a large tensor


def save(model: ir.Model, path: StrPath) -> None:
    """Weights that are too large for one file go into a second, `<name>.data`."""
    path, model = as_path(path), model.clone()
    tensors = [_unwrapped(tensor) for tensor in all_tensors(model)]
    sources = {Path(t.path).resolve() for t in tensors if isinstance(t, ir.ExternalTensor)}
    outdated = [file for file in _data_files(path) if file.resolve() not in sources]

    if sum(map(_size, tensors)) <= MOST_INLINE_BYTES:
        map_tensors(model, _inline)
        _write(model, path)
    else:
        # The old model's data stays until the new model has taken its place.
        names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
        data = next(file for name in names if not os.path.lexists(file := path.parent / name))
        with replacing(data) as temporary, temporary.open("wb") as stream:
            map_tensors(model, lambda tensor: _appended(tensor, stream, data.name))
        try:
            _write(model, path)
        except OrtgradError:
            data.unlink()
            raise
    for file in outdated:
        file.unlink(missing_ok=True)


def inline(model: ir.Model) -> onnx.ModelProto:
    """One protobuf that holds all the weights, external ones too."""
    model = model.clone()
    map_tensors(model, _inline)
    return to_proto(model)


def check_destination(path: StrPath, *inputs: object) -> None:
    """Refuse, before any work is done, a file that cannot be written or that is an input.

    Those of `inputs` that are not paths are passed over.
    """
    path = as_path(path)
    check_writable(path)
    if not path.exists():
        return
    files = [Path(x) for x in inputs if isinstance(x, str | os.PathLike)]
    if path.suffix != ".onnx":
        files += [data for x in files if x.suffix == ".onnx" for data in _external_files(x)]
    if any(os.path.exists(x) and path.samefile(x) for x in files):  # noqa: PTH110
        raise OrtgradError(f"The output {quoted(path)} is also an input. Choose another path.")


def _write(model: ir.Model, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(to_proto(model).SerializeToString())


def _size(tensor: ir.TensorProtocol) -> int:
    return 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def _unwrapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return _unwrapped(tensor.raw()) if isinstance(tensor, ir.LazyTensor) else tensor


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


def _data_files(path: Path) -> list[Path]:
    """The files that an earlier `save` wrote for the model that is now at `path`."""
    ours = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    try:
        files = [file for file in path.parent.iterdir() if ours.fullmatch(file.name)]
    except OSError:
        return []
    named = _external_files(path) if files else set()
    return [file for file in files if file in named]


def _external_files(path: Path) -> set[Path]:
    try:
        weights = onnx.load_model_from_string(path.read_bytes()).graph.initializer
    except Exception:  # no model there; the class depends on protobuf's implementation
        return set()
    return {path.parent / e.value for x in weights for e in x.external_data if e.key == "location"}
