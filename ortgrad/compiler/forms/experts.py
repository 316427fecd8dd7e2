"""Mixtures of experts on the CPU: c/grouped_matmul.c."""

from collections.abc import Sequence
from typing import Any

from gradient_builders.core import COMPOSITE, DataType, Node, Spec, Tensor
from gradient_builders.core.registry import rewrites_of
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.experts import experts_of
from gradient_builders.rules.grouped_matmul import Linears
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.fusion.operators import FLOATS
from ortgrad.compiler.matmuls import as_stored
from ortgrad.compiler.options import CompileOptions
from ortgrad.graph.dialect import apply_lowerings

_RUNTIME_ACTIVATIONS = {("identity", 0), ("relu", 0), ("silu", 0), ("gelu", 0), ("swiglu", 1)}


@form(f"{MICROSOFT}::MoE", f"{MICROSOFT}::QMoE")
def without_gradient(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """The runtime's CPU kernels lack many layouts, and misread those that are packed for CUDA.

    Ours also reads the weights where they lie, so that each session need not pack its own copy.
    """
    target = options.target
    lowered = apply_lowerings(node, rewrites_of(node)) if target.kind == "cpu" else None
    if not lowered or (not target.has_kernels and _runtime_computes(node)):
        return None
    return [y for y in lowered if y is not None]


def _runtime_computes(node: Node) -> bool:
    attrs, experts = node.attrs, experts_of(node)
    activation = attrs.get("activation_type", "relu"), attrs.get("swiglu_fusion", 0)
    if activation not in _RUNTIME_ACTIVATIONS or experts.fc3:
        return False
    if attrs.get("use_sparse_mixer") or attrs.get("swiglu_limit_after_activation"):
        return False
    up, down = experts.fc1.packing, experts.fc2.packing
    if not (up and down):
        return node.input().dtype == DataType.FLOAT
    is_usual = up.as_matmul_nbits and up.bits == down.bits
    return bool(is_usual and attrs.get("normalize_routing_weights"))


@form(f"{COMPOSITE}::GroupedMatMul", kernels="cpu")
def grouped_matmul(node: Node, options: CompileOptions) -> Tensor | None:
    layers, quantization = Linears.of(node), None
    if layers.packing:
        plain, zeros = layers.packing.as_matmul_nbits, layers.zeros
        if not plain or plain.block_size % 16 or (zeros is not None and zeros.rank < 3):
            return None
        quantization = {name: getattr(plain, name) for name in ("N", "K", "block_size", "bits")}
    x, weights = as_stored(node.input(), options), as_stored(layers.weights, options)
    inputs = [x, node.input(1), layers.bias, weights, layers.scales, layers.zeros]
    arguments = {"transpose": node.attrs["transpose"], "has_bias": layers.bias is not None}
    return _launch(node, options, "grouped_matmul", inputs, quantization=quantization, **arguments)


@form(f"{COMPOSITE}::GroupedOuter", kernels="cpu")
def grouped_outer(node: Node, options: CompileOptions) -> Tensor | None:
    a, b = (as_stored(node.input(i), options) for i in (0, 1))
    return _launch(node, options, "grouped_outer", [a, node.input(2), b])


def _launch(
    node: Node, options: CompileOptions, function: str, inputs: list[Tensor | None], **given: Any
) -> Tensor | None:
    """Under mixed precision the kernel rounds both factors as it packs them."""
    if (y := node.outputs[0]).dtype not in FLOATS:
        return None
    rounded = DataType.BFLOAT16 if options.half == DataType.BFLOAT16 else DataType.FLOAT
    kernel = kernels.cpu_kernel("grouped_matmul.c", function, rounded)
    arguments = dict.fromkeys(("transpose", "has_bias", "quantization")) | given
    present = [x for x in inputs if x is not None]
    (result,) = kernels.launch(kernel, present, [Spec(DataType.FLOAT, y.shape)], arguments)
    return result.cast(y.dtype)
