"""Running a model in a wider float type than its own."""

import onnx_ir as ir

from gradient_builders.core import DataType
from gradient_builders.core.spec import FLOATS
from ortgrad.graph.external import map_tensors
from ortgrad.graph.traversal import all_nodes, all_values

_TYPE_ATTRIBUTES = ("to", "dtype")


def promote(model: ir.Model, dtype: DataType) -> ir.Model:
    """Give every float of `model` this type, in place. The runtime may refuse the result."""
    map_tensors(model, lambda tensor: _promoted(tensor, dtype))
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value in FLOATS and not node.domain:
                node.attributes[name] = ir.AttrInt64(name, dtype)
    for value in all_values(model):
        if value.dtype in FLOATS:
            value.dtype = dtype
    return model


def _promoted(tensor: ir.TensorProtocol, dtype: DataType) -> ir.TensorProtocol:
    if tensor.dtype not in FLOATS or tensor.dtype == dtype:
        return tensor
    return ir.Tensor(tensor.numpy().astype(dtype.numpy()), name=tensor.name)
