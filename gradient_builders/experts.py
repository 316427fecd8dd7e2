"""Reading the experts of a MoE or a QMoE: which of their many layouts a node has."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gradient_builders.core import DataType, Node, Tensor, dims, weight
from gradient_builders.core.options import UnknownOption
from gradient_builders.errors import OrtgradError
from gradient_builders.packed_experts import CUTLASS_TILE, ExpertPacking, Order
from gradient_builders.rules.grouped_matmul import Linears

GATED = ("swiglu", "geglu")

# For each projection, the inputs that hold the fields of `Linears`.
_POSITIONS: dict[str, list[tuple[int, ...]]] = {
    "MoE": [(2, 3), (4, 5), (6, 7)],
    "QMoE": [(2, 4, 3, 11, 15), (5, 7, 6, 12, 16), (8, 10, 9, 13)],
}
_FP4_BLOCKS = {"fp4": 32, "nvfp4": 16}
_BYTE_FLOATS = (DataType.FLOAT8E4M3FN, DataType.FLOAT8E8M0)


@dataclass(frozen=True)
class Experts:
    count: int
    hidden_size: int
    fc1: Linears
    fc2: Linears
    fc3: Linears | None = None


def experts_of(node: Node) -> Experts:
    given = [[node.optional(i) for i in positions] for positions in _POSITIONS[node.op_type]]
    layers = [Linears(weights, *rest) for weights, *rest in given if weights is not None]  # type: ignore[arg-type]
    stored = [dims.static(layer.weights.spec.shape) or () for layer in layers]
    if len(stored) < 2 or any(len(shape) != 3 or 0 in shape for shape in stored):
        raise UnknownOption("experts' weights without three axes of fixed sizes")
    bits = [_bits(node, i) for i in range(len(layers))]
    count, hidden = stored[0][0], _hidden_size(node, layers[1])
    inner = math.prod(stored[1][1:]) * 8 // bits[1] // hidden
    is_fused = node.attrs.get("activation_type") in GATED and len(layers) == 2
    sizes = [(inner * (1 + is_fused), hidden), (hidden, inner), (inner, hidden)]
    projections = list(zip(sizes, bits, strict=False))
    usual = [(count, n, math.ceil(k * width / 8)) for (n, k), width in projections]
    turned = [(count, k, n * width // 8) for (n, k), width in projections]
    if stored not in (usual, turned):
        raise OrtgradError(
            f"The experts' weights of {node} have the shapes {stored}, but its other inputs and "
            f"its attributes call for {usual}. Build the model again."
        )
    is_turned = stored != usual

    def read(layer: Linears, size: tuple[int, int], bits: int) -> Linears:
        if node.op_type == "QMoE":
            return _quantized(node, layer, *size, bits, is_turned)
        # Older files declare the other shape for the same order of elements.
        return Linears(layer.weights.reshape([count, *size]), layer.bias) if is_turned else layer

    return Experts(count, hidden, *map(read, layers, sizes, bits))


def _bits(node: Node, projection: int) -> int:
    """For each weight, of the 8 that an element of the stored tensor counts for."""
    if node.op_type == "MoE" or node.attrs.get("quant_type") == "fp8":
        return 8
    name = f"fc{projection + 1}_expert_weight_bits"
    bits: int = node.attrs.get(name, node.attrs.get("expert_weight_bits", 4))
    return bits


def _hidden_size(node: Node, fc2: Linears) -> int:
    x, scales = node.input(), None if node.attrs.get("quant_type") == "fp8" else fc2.scales
    shapes = (t.spec.shape for t in (fc2.bias, scales, fc2.weights) if t is not None)
    sizes = [*(x.spec.shape or ())[-1:], *(n for shape in shapes for n in (shape or ())[1:2])]
    return next(n for n in sizes if isinstance(n, int) and n)


def _quantized(node: Node, layer: Linears, n: int, k: int, bits: int, is_turned: bool) -> Linears:
    kind, size = node.attrs.get("quant_type", "int"), max(node.attrs.get("block_size", 0), 0)
    prepacked, scales = node.attrs.get("weights_prepacked", -1), layer.scales
    global_scales = layer.global_scales
    order: Order = "rows"
    if kind == "int":
        is_blocked = size and scales is not None and len(scales.spec.shape or ()) != 2
        block, level_type, global_scales = (1, size if is_blocked else k), None, None
        # No attribute marks what the builder pre-packs for CUDA, whose kernel takes no float32.
        if prepacked and (is_turned or prepacked == 1) and node.input().dtype != DataType.FLOAT:
            order = "cutlass"
    elif kind in _FP4_BLOCKS:
        block, level_type = (1, _FP4_BLOCKS[kind]), DataType.FLOAT4E2M1
        order = "rows" if kind == "nvfp4" and prepacked == 1 else "columns"
    else:
        block, level_type = (size, size) if size else (1, k), DataType.FLOAT8E4M3FN
        scales, global_scales = (scales, None) if size else (None, global_scales)
    if scales is None and (kind != "fp8" or global_scales is None):
        raise OrtgradError(f"{node} has no scales for {layer.weights.label}. Build it again.")
    if order == "cutlass" and (8 % bits or k % CUTLASS_TILE or n * bits % 16):
        raise OrtgradError(
            f"{node} has weights that are pre-packed for CUDA in an unknown layout. Build the "
            "model with --extra_options qmoe_weights_prepacked=0."
        )
    scale_type = scales.dtype if scales is not None and scales.dtype in _BYTE_FLOATS else None
    packing = ExpertPacking(n, k, bits, block, order, level_type, scale_type)
    scales = None if scales is None else _as_bytes(scales)
    return Linears(
        _as_bytes(layer.weights), layer.bias, scales, layer.zeros, global_scales, packing
    )


def _as_bytes(x: Tensor) -> Tensor:
    """A view of stored 8-bit floats, which few operators take."""
    if x.dtype not in _BYTE_FLOATS:
        return x
    if x.data is None:
        raise OrtgradError(f"{x.label} has 8-bit floats for a QMoE. Store it as an initializer.")
    return weight(f"{x.name}.bytes", ir.Tensor(x.data.numpy().view(np.uint8)))
