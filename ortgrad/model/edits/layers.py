"""Finding the linear layers, convolutions and embeddings of a model, quantized or not."""

import math
import re
from collections.abc import Callable, Sequence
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
_LOOKUPS = ("Gather", "GatherBlockQuantized")
_ATTENTION_OF_GENAI = re.compile(r"^(model\.layers\.\d+)\.attn\.")

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""The parts of each fused layer, in the order of its columns."""


@dataclass(frozen=True)
class Place:
    """The outputs of a PyTorch module that a layer computes.

    Attributes:
        width: The number of all of the module's outputs.
        is_linear: False for a router, which holds its matrix as a bare parameter.
        is_copy: Whether an earlier layer computes the same outputs.
    """

    module: str
    outputs: range
    width: int
    is_linear: bool = True
    is_copy: bool = False

    @property
    def is_whole(self) -> bool:
        return len(self.outputs) == self.width and not self.is_copy


@dataclass(frozen=True)
class Layer:
    name: str
    node: ir.Node
    weight: ir.Value  # as it is stored
    x: ir.Value  # the float input, or an embedding's ids
    y: ir.Value  # the float result
    shape: tuple[int, ...]  # [inputs, outputs], or a convolution's kernel
    dtype: ir.DataType
    columns: range | None = None  # for a part of a fused layer, those of the whole that it makes
    place: Place | None = None  # None for a fused layer whose parts are modules of their own

    @property
    def path(self) -> str:
        """The layer's name in the style of Transformers, whatever the model's family."""
        name = self.name.removesuffix(".MatMul").removesuffix(".Gather")
        return _ATTENTION_OF_GENAI.sub(r"\1.self_attn.", name)

    @property
    def module(self) -> str:
        return self.place.module if self.place else self.path

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type in _LOOKUPS

    @property
    def width(self) -> int:
        return self.shape[0 if self.is_convolution else 1]


def find_layers(model: ir.Model) -> list[Layer]:
    candidates = (n for n in model.graph.all_nodes() if n.op_type in (*_ON_FLOATS, *_ON_INTEGERS))
    return [layer for node in candidates if (layer := _layer(node))]


def find_embeddings(model: ir.Model) -> list[Layer]:
    candidates = (node for node in model.graph.all_nodes() if node.op_type in _LOOKUPS)
    return [layer for node in candidates if (layer := _embedding(node))]


def parts_of(layer: Layer) -> list[Layer]:
    """The projections that a fused layer makes side by side, such as queries, keys and values."""
    fused = next((name for name in FUSED if layer.path.endswith(name)), None)
    if fused is None or not (widths := _fused_widths(layer, len(FUSED[fused]))):
        return []
    spans = pairwise([0, *accumulate(widths)])
    return [
        replace(
            layer,
            name=part.join(layer.name.rsplit(fused, 1)),
            shape=(layer.shape[0], stop - start),
            columns=range(start, stop),
        )
        for part, (start, stop) in zip(FUSED[fused], spans, strict=True)
    ]


def _fused_widths(layer: Layer, count: int) -> list[int] | None:
    """The widths of the parts, from the node that splits them."""
    y, width = layer.y, layer.shape[-1]
    while len(readers := y.consumers()) == 1 and is_standard(readers[0], "Add"):  # a bias
        y = readers[0].outputs[0]
    for node in readers:
        if node.op_type == "GroupQueryAttention" and node.inputs[1] is None:
            heads, shared = (node.attributes[key].as_int() for key in ("num_heads", "kv_num_heads"))
            return [n * width // (heads + 2 * shared) for n in (heads, shared, shared)]
        if is_standard(node, "Split") and len(node.outputs) == count:
            if len(node.inputs) == 1 and "split" not in node.attributes:
                return count * [width // count]
            sizes = stored(node.inputs[-1])
            if sizes is not None and sizes.numpy().sum() == width:
                return list(map(int, sizes.numpy()))
    return None


def weight_position(node: ir.Node) -> int:
    return 0 if node.op_type in _LOOKUPS else 1


def float_weight(node: ir.Node) -> Callable[[], Array] | None:
    """What reads the weight of a layer, unless that is quantized."""
    if not is_standard(node, "MatMul", "Gemm", "Conv", "Gather"):
        return None
    weight, steps = traced(node.inputs[weight_position(node)])
    if (data := stored(weight)) is None:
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


def _embedding(node: ir.Node) -> Layer | None:
    (table, ids, *quantization), y = [*node.inputs, None], node.outputs[0]
    view = producer(table, "Reshape") if node.op_type != "Gather" else None  # of a last layer's
    weight, steps = traced(view.inputs[0] if view else table)
    data, axis = stored(weight), node.attributes.get_int("axis", 0)
    if weight is None or data is None or ids is None or stored(ids) is not None:
        return None
    shape, dtype = _as_read(data, steps)
    if node.op_type != "Gather" and shape:
        per_byte = 8 // node.attributes.get_int("bits", 4) if dtype == ir.DataType.UINT8 else 1
        shape = shape[0], math.prod(shape[1:]) * per_byte
        dtype, axis = _scale_type(quantization[0]), node.attributes.get_int("gather_axis", 0)
        if view and len(readers := y.consumers()) == 1 and is_standard(readers[0], "Slice"):
            ends = stored([*readers[0].inputs, None, None][2])  # rows are padded to whole blocks
            if ends is not None and ends.size == 1:
                shape, y = (shape[0], int(ends.numpy().item())), readers[0].outputs[0]
    if len(shape) != 2 or axis or not dtype.is_floating_point():
        return None
    name = _name(node, weight)
    if name.endswith(".MatMul") or steps or len(weight.uses()) > 1:  # perhaps the last layer's
        name = node_path(node) or name
    return Layer(f"{name}.Gather", node, weight, ids, y, shape, dtype)


def _as_read(
    data: ir.TensorProtocol, steps: Sequence[ir.Node]
) -> tuple[tuple[int, ...], ir.DataType]:
    shape, dtype = tuple(data.shape.numpy()), data.dtype
    for step in steps:
        if step.op_type == "Transpose":
            order = step.attributes.get_ints("perm") or reversed(range(len(shape)))
            shape = tuple(shape[axis] for axis in order)
        elif step.op_type == "Cast":
            dtype = ir.DataType(step.attributes["to"].as_int())
        elif step.op_type == "DequantizeLinear":
            dtype = _scale_type(step.inputs[1])
    return shape, dtype


def _layer(node: ir.Node) -> Layer | None:
    weight, steps = traced(node.inputs[1] if len(node.inputs) > 1 else None)
    x, y, data = node.inputs[0], node.outputs[0], stored(weight)
    if weight is None or data is None:
        return None
    shape, dtype = _as_read(data, steps)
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


def traced(value: ir.Value | None) -> tuple[ir.Value | None, list[ir.Node]]:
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
    return node_path(node) or name


def node_path(node: ir.Node) -> str:
    path = (node.name or "").strip("/").rpartition("/")[0].replace("/", ".")
    return path if (module := module_of(node)) is None else module
