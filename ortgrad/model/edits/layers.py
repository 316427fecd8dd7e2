"""Finding the linear layers and convolutions of a model, quantized or not."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.traversal import is_standard
from ortgrad.model.provenance import module_of
from ortgrad.model.surgery import producer, stored

_EXACT = ("Identity", "Cast", "Transpose")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_ON_INTEGERS = ("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat")
_PACKED = ("MatMulNBits", "MatMulBnb4")
_ON_FLOATS = ("MatMul", "Gemm", "Conv", "DynamicQuantizeMatMul", *_PACKED)
_FUSED, _PARTS = "qkv_proj", ("q_proj", "k_proj", "v_proj")
_ATTENTION_OF_GENAI = re.compile(r"^(model\.layers\.\d+)\.attn\.")


@dataclass(frozen=True)
class Layer:
    name: str
    node: ir.Node
    weight: ir.Value  # as it is stored
    x: ir.Value  # the float input
    y: ir.Value  # the float result
    shape: tuple[int, ...]  # [inputs, outputs], or a convolution's kernel
    dtype: ir.DataType
    columns: range | None = None  # for a part of a fused layer, those of the whole that it makes

    @property
    def module(self) -> str:
        """The layer's name in Transformers, from which onnxruntime-genai's builder departs."""
        return _ATTENTION_OF_GENAI.sub(r"\1.self_attn.", self.name.removesuffix(".MatMul"))

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")


def find_layers(model: ir.Model) -> list[Layer]:
    candidates = (n for n in model.graph.all_nodes() if n.op_type in (*_ON_FLOATS, *_ON_INTEGERS))
    return [layer for node in candidates if (layer := _layer(node))]


def parts_of(layer: Layer) -> list[Layer]:
    """The projections of the queries, keys and values, if `layer` makes all three."""
    if not layer.module.endswith(_FUSED) or not (widths := _fused_widths(layer)):
        return []
    return [
        replace(
            layer,
            name=part.join(layer.name.rsplit(_FUSED, 1)),
            shape=(layer.shape[0], stop - start),
            columns=range(start, stop),
        )
        for part, (start, stop) in zip(_PARTS, pairwise([0, *accumulate(widths)]), strict=True)
    ]


def _fused_widths(layer: Layer) -> list[int] | None:
    """The widths of the queries, keys and values, from the node that splits them."""
    y, width = layer.y, layer.shape[-1]
    while len(readers := y.consumers()) == 1 and is_standard(readers[0], "Add"):  # a bias
        y = readers[0].outputs[0]
    for node in readers:
        if node.op_type == "GroupQueryAttention" and node.inputs[1] is None:
            heads, shared = (node.attributes[key].as_int() for key in ("num_heads", "kv_num_heads"))
            return [count * width // (heads + 2 * shared) for count in (heads, shared, shared)]
        if is_standard(node, "Split") and len(node.outputs) == len(_PARTS):
            sizes = stored(node.inputs[-1])
            if sizes is not None and sizes.numpy().sum() == width:
                return list(map(int, sizes.numpy()))
    return None


def float_weight(node: ir.Node) -> Callable[[], Array] | None:
    """What reads the second input of a layer, unless that is quantized."""
    weight, steps = _traced(node.inputs[1])
    data = stored(weight)
    if data is None or not is_standard(node, "MatMul", "Gemm", "Conv"):
        return None

    def read() -> Array:
        array = data.numpy()
        for step in steps:
            if step.op_type == "Transpose":
                array = array.transpose(step.attributes.get_ints("perm"))
            elif step.op_type == "Cast":
                array = array.astype(ir.DataType(step.attributes["to"].as_int()).numpy())
        return array

    return read if all(step.op_type in _EXACT for step in steps) else None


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
    if node.op_type in _PACKED:
        shape = tuple(node.attributes[size].as_int() for size in "KN")
        dtype = _scale_type(node.inputs[2])
    elif node.op_type in (*_ON_INTEGERS, "DynamicQuantizeMatMul"):
        dtype = ir.DataType.FLOAT
    if node.attributes.get_int("transB") and node.op_type not in _PACKED:
        shape = shape[::-1]
    if node.op_type in _ON_INTEGERS:
        quantizer = producer(x, "DynamicQuantizeLinear")
        x = quantizer.inputs[0] if quantizer else None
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
    name = re.sub(r"_(quantized|Q\d|Bnb4)$", "", weight.name or "")
    if name.endswith(".weight"):
        return name.removesuffix(".weight")
    path = (node.name or "").strip("/").rpartition("/")[0].replace("/", ".")
    return (path if (module := module_of(node)) is None else module) or name
