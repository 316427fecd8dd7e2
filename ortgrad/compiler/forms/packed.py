"""Unpacking a quantized weight in one pass."""

from collections.abc import Sequence

from gradient_builders.core import COMPOSITE, DataType, Node, Spec, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::Unpack", kernels="cpu")
def unpack(node: Node, _options: CompileOptions) -> Sequence[Tensor] | None:
    y, attrs = node.outputs[0], node.attrs
    if attrs["bits"] not in (2, 4, 8) or attrs["block_size"] % 16 or y.dtype == DataType.DOUBLE:
        return None
    inputs = [x.cast(DataType.FLOAT) if x.is_float else x for x in node.inputs if x is not None]
    arguments = (attrs[name] for name in ("N", "K", "block_size", "bits", "start", "stop"))
    kernel = kernels.Kernel(kernels.source("unpack.c"), "unpack")
    (weights,) = kernels.launch(kernel, inputs, [Spec(DataType.FLOAT, y.shape)], arguments)
    return [weights.cast(y.dtype)]
