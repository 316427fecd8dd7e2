"""The functions by which ONNX's schemas define some operators in terms of others."""

from collections.abc import Sequence
from typing import Any, cast

import onnx
import onnx_ir as ir

from gradient_builders.core import Node, Tensor, schemas


def schema_function(node: Node) -> ir.Function | None:
    """The definition of `node`, if its schema has one."""
    proto = _function_proto(node)
    if proto is None:
        return None
    del proto.output[len(node.outputs) :]  # a body computes only the outputs that are asked for
    return ir.serde.deserialize_function(proto)


def _function_proto(node: Node) -> onnx.FunctionProto | None:
    schema: Any = node.schema
    if schema is None:
        return None
    if schema.has_function:
        version = _nearest(schema.function_opset_versions)
        body = schema.get_function_with_opset_version(version)
        return cast("onnx.FunctionProto", onnx.FunctionProto.FromString(body))
    if not schema.has_context_dependent_function:
        return None
    inputs = ["" if x is None else f"in{i}" for i, x in enumerate(node.inputs)]
    outputs = ["" if y.name == "" else f"out{i}" for i, y in enumerate(node.outputs)]
    call = onnx.helper.make_node(node.op_type, inputs, outputs)
    for name, value in node.attrs.items():
        call.attribute.append(
            ir.serde.serialize_attribute(schemas.to_attribute(name, value, schema))
        )
    types = [onnx.TypeProto() if x is None else _type_proto(x) for x in node.inputs]
    body = schema.get_context_dependent_function_with_opset_version(
        _nearest(schema.context_dependent_function_opset_versions),
        call.SerializeToString(),
        [proto.SerializeToString() for proto in types],
    )
    proto: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return proto if proto.node else None


def _nearest(versions: Sequence[int]) -> int:
    return min(versions, key=lambda version: abs(version - schemas.OPSET))


def _type_proto(x: Tensor) -> onnx.TypeProto:
    shape = [n if isinstance(n, int) else None for n in x.shape] if x.has_rank else None
    return onnx.helper.make_tensor_type_proto(x.dtype, shape)
