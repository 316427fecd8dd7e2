"""Opening a model, in whichever form it was given."""

import logging
import os
import stat
from copy import deepcopy
from pathlib import Path
from typing import Protocol, runtime_checkable

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.external import located, map_tensors
from ortgrad.graph.limits import check_node_count
from ortgrad.graph.serde import from_proto, to_proto
from ortgrad.graph.validate import damaged, validate
from ortgrad.guard import protect

# It would print a damaged file's names as they are, ahead of our own error.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_MOST_BYTES = 2**31 - 1  # of a protobuf message
# Those of weights, which sessions then read where they lie.
_AS_ARRAYS = [ir.DataType[name] for name in ("FLOAT", "DOUBLE", "FLOAT16", "INT8", "UINT8")]
_EXPORT = "Export the model to ONNX first"
_OTHER_FORMATS = [  # where a mark lies, the mark, and what to say
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model. Run: git lfs pull"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}"),
    (0, b"\x80", f"a pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    (4, b"ORTM", "in the runtime's .ort format. Give the .onnx file that it was made from"),
    (4, b"TFL3", f"a TensorFlow Lite model. {_EXPORT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras checkpoint. {_EXPORT}"),
    (0, b"GGUF", f"a GGUF file. {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which holds weights and no graph. {_EXPORT}"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"<", "a web page. Download the file itself"),
]


@runtime_checkable
class Built(Protocol):
    """Something that ortgrad made, such as a `GradientGraph`."""

    def to_ir(self) -> ir.Model: ...


ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model | Built


def read(model: ModelLike) -> ir.Model:
    """A private, checked copy of the model's structure, in order. Weights are not copied."""
    if isinstance(model, Built):
        return model.to_ir()
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    try:
        copy = _open(model if path is None else path)
        validate(copy)
        map_tensors(copy, lambda tensor: located(tensor, path))
        if path or isinstance(model, bytes):
            map_tensors(copy, _detached)
    except (OrtgradError, MemoryError):
        raise
    except Exception as error:  # onnx-ir has no one class for what it finds wrong
        raise damaged(f"The model is not valid ONNX: {quoted(root_cause(error))}") from error
    return copy


def _open(model: object) -> ir.Model:
    if isinstance(model, ir.Model):
        return _clone(model)
    if isinstance(model, Path):
        return _deserialize(_parse(_contents(model), quoted(model)))
    if isinstance(model, bytes):
        return _deserialize(_parse(model, "The model"))
    if isinstance(model, onnx.ModelProto):
        return _deserialize(model)
    raise OrtgradError(
        "A model is a path, bytes, an onnx.ModelProto or an onnx_ir.Model, "
        f"not a {type(model).__name__}. {_EXPORT}."
    )


def _clone(model: ir.Model) -> ir.Model:
    check_node_count(len(model.graph))
    try:
        return model.clone()
    except (RuntimeError, ValueError):  # cloning needs the nodes in order
        return _deserialize(to_proto(model))


def _contents(path: Path) -> bytes:
    protect(path, kind="model")
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise OrtgradError(f"{quoted(path)} is a folder. Name the .onnx file.")
        with path.open("rb") as file:
            _refuse_other_format(file.peek(32), quoted(path))
            if status.st_size > _MOST_BYTES:
                raise OrtgradError(
                    f"{quoted(path)} is over 2 GB, which no ONNX file can be. If it holds a "
                    "model's external data, name the .onnx file beside it."
                )
            return file.read(status.st_size or _MOST_BYTES)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OrtgradError(f"Cannot read {quoted(path)}: {reason}. Check the path.") from error


def _refuse_other_format(start: bytes, label: str) -> None:
    if not start:
        raise OrtgradError(f"{label} is empty. Get or export it again.")
    for position, mark, explanation in _OTHER_FORMATS:
        if start.startswith(mark, position):
            raise OrtgradError(f"{label} is {explanation}.")


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    _refuse_other_format(data[:32], label)
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except Exception as error:  # the class depends on protobuf's implementation
        raise OrtgradError(
            f"{label} is cut short, damaged or not an ONNX model. Get or export it again."
        ) from error
    if not proto.HasField("graph"):
        raise OrtgradError(f"{label} holds no graph: it is cut short or not an ONNX model.")
    return proto


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    check_node_count(len(proto.graph.node))
    return from_proto(proto)


def _detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Any part of a protobuf keeps all of it in memory. Apart, each weight can be dropped alone."""
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return tensor
    if tensor.dtype in _AS_ARRAYS:
        labels = {"name": tensor.name, "doc_string": tensor.doc_string or None}
        return ir.Tensor(tensor.numpy(), metadata_props=tensor.metadata_props, **labels)  # type: ignore[arg-type]
    return ir.serde.TensorProtoTensor(deepcopy(tensor.raw))


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error
