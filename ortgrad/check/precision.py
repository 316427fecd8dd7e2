"""Running a model in a wider float type than its own."""

import onnx_ir as ir

from gradient_builders.core import DataType
from gradient_builders.core.spec import FLOATS

_TYPE_ATTRIBUTES = ("to", "dtype")


def promote(model: ir.Model, dtype: DataType) -> ir.Model:
    """Give every float of `model` this type, in place. The runtime may refuse the result."""
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (top, *top.subgraphs()):
            values = [*graph.inputs, *graph.initializers.values()]
            for node in graph:
                _promote_attributes(node, dtype)
                values += node.outputs
            for value in values:
                if value.dtype in FLOATS:
                    value.dtype = dtype
                if value.const_value is not None:
                    value.const_value = _promoted(value.const_value, dtype)
    return model


def _promote_attributes(node: ir.Node, dtype: DataType) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            node.attributes[name] = ir.AttrTensor(name, _promoted(attribute.value, dtype))
        elif name in _TYPE_ATTRIBUTES and attribute.value in FLOATS and not node.domain:
            node.attributes[name] = ir.AttrInt64(name, dtype)


def _promoted(tensor: ir.TensorProtocol, dtype: DataType) -> ir.TensorProtocol:
    if tensor.dtype not in FLOATS or tensor.dtype == dtype:
        return tensor
    return ir.Tensor(tensor.numpy().astype(dtype.numpy()), name=tensor.name)
