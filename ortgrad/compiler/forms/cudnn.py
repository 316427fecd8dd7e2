"""Convolutions and their gradients by cuDNN's own kernels: cuda/convolution.c."""

from contextlib import suppress

from gradient_builders.core import COMPOSITE, DataType, Node, Tensor, full
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import biased, per_channel
from gradient_builders.windows.convolution import input_sizes
from gradient_builders.windows.window import Window
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_DIRECTIONS = {
    "Conv": "Forward",
    f"{COMPOSITE}::ConvInputGradient": "BackwardData",
    f"{COMPOSITE}::ConvWeightGradient": "BackwardFilter",
}
_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def window_of(node: Node) -> Window | None:
    """The window of a convolution that cuDNN can run, or else None."""
    if node.operator not in _DIRECTIONS:
        return None
    x, other = node.input(0), node.input(1)
    if not (x.has_rank and other.has_rank and x.rank in (3, 4, 5) and x.dtype in _TYPES):
        return None
    with suppress(OrtgradError):  # the runtime alone knows where the windows lie
        window: Window = (
            node.attrs["window"] if node.domain else Window.over(x, node, other.sizes[2:])
        )
        return window if window.is_fixed and window.before == window.after else None
    return None


@form(*_DIRECTIONS, kernels="cuda")
def by_cudnn(node: Node, options: CompileOptions) -> list[Tensor] | None:
    """The runtime has a forward kernel of its own, but not for bfloat16."""
    x, window = node.input(), window_of(node)
    if not window or not options.gpu or not (node.domain or x.dtype == DataType.BFLOAT16):
        return None
    inputs = [x, node.input(1)]
    if node.op_type == "ConvInputGradient":
        # Sizes lie on the host and a kernel's inputs on the device, so an empty tensor brings them.
        inputs = [*inputs[::-1], full([0, 1, *input_sizes(node)], 0, DataType.FLOAT)]
    arguments = {
        "direction": _DIRECTIONS[node.operator],
        "allows_tf32": options.gpu.tf32,
        "groups": node.attr("group"),
        "axes": window.rank,
        "kernel": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": window.before,
    }
    kernel = kernels.cudnn_kernel(_DIRECTIONS[node.operator])
    (y,) = kernels.launch(kernel, inputs, [node.outputs[0].spec], arguments)
    bias = None if node.domain else node.optional(2)
    return [biased(y, None if bias is None else per_channel(bias, y))]
