"""Unpacking a quantized weight in one pass."""

from collections.abc import Sequence

from gradient_builders.core import COMPOSITE, DataType, Node, NodeContext, Spec, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

PACKING = "N", "K", "block_size", "bits"
"""The attributes that c/packed.h takes."""


@form(f"{COMPOSITE}::Unpack", kernels="cpu")
def unpack(node: Node, _options: CompileOptions) -> Sequence[Tensor] | None:
    y, attrs = node.outputs[0], node.attrs
    if attrs["bits"] not in (2, 4, 8) or attrs["block_size"] % 16 or y.dtype == DataType.DOUBLE:
        return None
    inputs = [x.cast(DataType.FLOAT) if x.is_float else x for x in node.inputs if x is not None]
    arguments = (attrs[name] for name in (*PACKING, "start", "stop"))
    (weights,) = kernels.launch(_kernel(), inputs, [Spec(DataType.FLOAT, y.shape)], arguments)
    return [weights.cast(y.dtype)]


def still_packed(w: Tensor) -> tuple[Sequence[Tensor], Sequence[int]] | None:
    """If `unpack` makes `w` of a whole weight, the inputs and arguments to read that instead."""
    if w.node is None or not kernels.is_launch_of(w.node, _kernel()):
        return None
    *packing, start, stop = w.node.attrs["arguments"]
    return (NodeContext(w.node).inputs, packing) if stop - start == packing[0] else None


def _kernel() -> kernels.Kernel:
    return kernels.Kernel(kernels.source("unpack.c"), "unpack")
