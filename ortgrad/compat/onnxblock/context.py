"""The model that blocks add to."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from gradient_builders.core import schemas
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath

_BASE: ContextVar[onnx.ModelProto] = ContextVar("base")


@dataclass(frozen=True)
class ModelAccessor:
    model: onnx.ModelProto


@contextmanager
def building_on(model: onnx.ModelProto) -> Iterator[ModelAccessor]:
    token = _BASE.set(model)
    try:
        yield ModelAccessor(model)
    finally:
        _BASE.reset(token)


def current_base() -> onnx.ModelProto:
    if (model := _BASE.get(None)) is None:
        raise OrtgradError(
            "A block has no model to add to. Call it within `with onnxblock.base(model)`, or give "
            "it to generate_artifacts."
        )
    return model


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    stored = {value.name for value in (*graph.input, *graph.initializer)}
    return stored | {name for node in graph.node for name in node.output}


def description(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    """A tensor's type and shape, as declared or else as inferred."""
    declared = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    if name not in declared:
        declared = {v.name: v for v in onnx.shape_inference.infer_shapes(model).graph.value_info}
    if name not in tensor_names(model.graph):
        raise OrtgradError(f"The model has no tensor {quoted(name)}. Check the name.")
    return onnx.ValueInfoProto(name=name, type=declared[name].type if name in declared else None)


def base(
    model: onnx.ModelProto, model_path: StrPath | None = None
) -> AbstractContextManager[ModelAccessor]:
    """Have blocks add to a copy of `model`. Its external data lies beside `model_path`."""
    if not isinstance(model, onnx.ModelProto):
        raise OrtgradError("The base is an onnx.ModelProto. To start from none, use empty_base.")
    model = deepcopy(model)
    if model_path is not None:
        onnx.load_external_data_for_model(model, str(Path(model_path).parent))
    return building_on(model)


def empty_base(opset_version: int | None = None) -> AbstractContextManager[ModelAccessor]:
    """Have blocks add to a model that holds nothing yet."""
    opsets = {"": opset_version or schemas.OPSET, schemas.MICROSOFT: 1}
    model = helper.make_model(
        helper.make_graph([], "graph", [], []),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=schemas.IR_VERSION,
    )
    return building_on(model)


def custom_op_library(custom_op_library_path: StrPath) -> AbstractContextManager[StrPath]:
    """Only checks the path. Building needs no kernels: give the library to `Module`."""
    if not Path(custom_op_library_path).is_file():
        raise OrtgradError(f"There is no library {quoted(custom_op_library_path)}. Check the path.")
    return nullcontext(custom_op_library_path)
