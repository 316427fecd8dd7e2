"""Opening a model, in whichever form it was given."""

import os
from pathlib import Path
from typing import Protocol, runtime_checkable

import onnx
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.serde import from_proto


@runtime_checkable
class Built(Protocol):
    """Something that ortgrad made, such as a `GradientGraph`."""

    def to_ir(self) -> ir.Model: ...


ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model | Built


def read(model: ModelLike) -> ir.Model:
    """A private copy of the model's structure, with its nodes in order. Weights are not copied."""
    copy = _open(model)
    copy.graph.sort()
    return copy


def _open(model: ModelLike) -> ir.Model:
    if isinstance(model, ir.Model):
        return model.clone()
    if isinstance(model, Built):
        return model.to_ir()
    if isinstance(model, onnx.ModelProto):
        return from_proto(model)
    if isinstance(model, bytes):
        return from_proto(onnx.load_from_string(model))
    try:
        loaded = from_proto(onnx.load(os.fspath(model), "protobuf", load_external_data=False))
    except OSError as error:
        raise OrtgradError(f"Cannot read {quoted(model)}: {error.strerror}.") from error
    ir.external_data.set_base_dir(loaded.graph, Path(model).absolute().parent)
    return loaded
