"""Putting a model on disk."""

import onnx_ir as ir

from ortgrad.files import StrPath, replacing


def save(model: ir.Model, path: StrPath) -> None:
    with replacing(path) as temporary:
        ir.save(model, temporary, format="protobuf")
