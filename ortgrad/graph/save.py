"""Putting a model on disk."""

import onnx
import onnx_ir as ir

from ortgrad.files import StrPath, replacing
from ortgrad.graph.serde import to_proto


def save(model: ir.Model, path: StrPath) -> None:
    with replacing(path) as temporary:
        onnx.save(to_proto(model), temporary, format="protobuf")
