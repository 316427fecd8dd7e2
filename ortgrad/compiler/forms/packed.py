"""Unpacking a quantized weight in one pass."""

from collections.abc import Sequence

from gradient_builders.core import COMPOSITE, DataType, Node, NodeContext, Spec, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::Unpack", kernels="cpu")
def unpack(node: Node, _options: CompileOptions) -> Sequence[Tensor] | None:
    y, attrs = node.outputs[0], node.attrs
    if attrs["bits"] not in (2, 4, 8) or attrs["block_size"] % 16 or y.dtype == DataType.DOUBLE:
        return None
    inputs = [x.cast(DataType.FLOAT) if x.is_float else x for x in node.inputs if x is not None]
    quantization = {name: attrs[name] for name in ("N", "K", "block_size", "bits")}
    arguments = {"quantization": quantization, "start": attrs["start"], "stop": attrs["stop"]}
    (weights,) = kernels.launch(_kernel(), inputs, [Spec(DataType.FLOAT, y.shape)], arguments)
    return [weights.cast(y.dtype)]


def still_packed(w: Tensor) -> tuple[Sequence[Tensor], kernels.Arguments] | None:
    """If `w` is a whole weight that `unpack` makes: the packed tensors and their `Quantization`."""
    if not w.node or not (given := kernels.arguments_of(w.node, _kernel())):
        return None
    is_whole = given["stop"] - given["start"] == given["quantization"]["N"]
    return (NodeContext(w.node).inputs, given["quantization"]) if is_whole else None


def _kernel() -> kernels.Kernel:
    return kernels.Kernel(kernels.source("unpack.c"), "unpack")
