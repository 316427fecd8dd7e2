"""Finding the linear layers and convolutions of a model, quantized or not."""

import re
from dataclasses import dataclass

import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.traversal import is_standard
from ortgrad.model.surgery import stored

_EXACT = ("Identity", "Cast", "Transpose")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_ON_INTEGERS = ("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat")
_ON_FLOATS = ("MatMul", "Gemm", "Conv", "DynamicQuantizeMatMul", "MatMulNBits")


@dataclass(frozen=True)
class Layer:
    name: str
    node: ir.Node
    weight: ir.Value  # as it is stored
    x: ir.Value  # the float input
    y: ir.Value  # the float result
    shape: tuple[int, ...]  # [inputs, outputs], or a convolution's kernel
    dtype: ir.DataType

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")


def find_layers(model: ir.Model) -> list[Layer]:
    candidates = (n for n in model.graph.all_nodes() if n.op_type in (*_ON_FLOATS, *_ON_INTEGERS))
    return [layer for node in candidates if (layer := _layer(node))]


def float_weight(node: ir.Node) -> Array | None:
    """The second input of a layer, unless it is quantized."""
    weight, steps = _traced(node.inputs[1])
    data = stored(weight)
    if data is None or not is_standard(node, "MatMul", "Gemm", "Conv"):
        return None
    array = data.numpy()
    for step in steps:
        if step.op_type not in _EXACT:
            return None
        if step.op_type == "Transpose":
            array = array.transpose(step.attributes.get_ints("perm"))
        elif step.op_type == "Cast":
            array = array.astype(ir.DataType(step.attributes["to"].as_int()).numpy())
    return array


def _layer(node: ir.Node) -> Layer | None:
    weight, steps = _traced(node.inputs[1] if len(node.inputs) > 1 else None)
    x, y, data = node.inputs[0], node.outputs[0], stored(weight)
    if weight is None or data is None:
        return None
    shape, dtype = tuple(data.shape.numpy()), data.dtype
    for step in steps:
        if step.op_type == "Transpose":
            order = step.attributes.get_ints("perm") or reversed(range(len(shape)))
            shape = tuple(shape[axis] for axis in order)
        elif step.op_type == "Cast":
            dtype = ir.DataType(step.attributes["to"].as_int())
        elif step.op_type == "DequantizeLinear":
            dtype = _scale_type(step.inputs[1])
    if node.op_type == "MatMulNBits":
        shape = tuple(node.attributes[size].as_int() for size in "KN")
        dtype = _scale_type(node.inputs[2])
    elif node.op_type in (*_ON_INTEGERS, "DynamicQuantizeMatMul"):
        dtype = ir.DataType.FLOAT
    if node.attributes.get_int("transB"):
        shape = shape[::-1]
    if node.op_type in _ON_INTEGERS:
        quantizer = None if x is None else x.producer()
        is_dynamic = is_standard(quantizer, "DynamicQuantizeLinear")
        x = quantizer.inputs[0] if quantizer and is_dynamic else None
    result = _rescaled(y) if node.op_type.endswith("Integer") else y
    is_matrix_or_kernel = len(shape) > 2 if node.op_type.startswith("Conv") else len(shape) == 2
    if x is None or result is None or not is_matrix_or_kernel or not dtype.is_floating_point():
        return None
    return Layer(_name(node, weight), node, weight, x, result, shape, dtype)


def _traced(value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
    """Where a weight comes from, and the nodes that it passes, in order."""
    steps: list[ir.Node] = []
    while value and (node := value.producer()) and node.op_type in (*_EXACT, *_QUANTIZING):
        steps.insert(0, node)
        value = node.inputs[0]
    return value, steps


def _scale_type(scale: ir.Value | None) -> ir.DataType:
    data = stored(scale)
    return ir.DataType.FLOAT if data is None else data.dtype


def _rescaled(y: ir.Value) -> ir.Value | None:
    """The float that a Cast and a Mul make of an integer product."""
    for op_type in ("Cast", "Mul"):
        readers = y.consumers()
        if len(readers) != 1 or not is_standard(readers[0], op_type):
            return None
        y = readers[0].outputs[0]
    return y


def _name(node: ir.Node, weight: ir.Value) -> str:
    """The layer's path in the source module, as far as the exporter kept it."""
    name = re.sub(r"_(quantized|Q\d)$", "", weight.name or "")
    if name.endswith(".weight"):
        return name.removesuffix(".weight")
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    path = (node.name or "").strip("/").rpartition("/")[0].replace("/", ".")
    return (scopes[-2] if len(scopes) > 1 else path) or name
