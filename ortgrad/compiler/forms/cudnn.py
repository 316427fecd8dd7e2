"""Convolutions and their gradients by cuDNN's own kernels: cuda/convolution.c."""

from contextlib import suppress

from gradient_builders.core import COMPOSITE, DataType, Node, Tensor, dims, full
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import biased, per_channel
from gradient_builders.windows.convolution import input_sizes
from gradient_builders.windows.window import Window
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_PASSES = {
    "Conv": "Forward",
    f"{COMPOSITE}::ConvInputGradient": "BackwardData",
    f"{COMPOSITE}::ConvWeightGradient": "BackwardFilter",
}
_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def window_of(node: Node) -> Window | None:
    """The node's, if cuDNN takes it."""
    if node.operator not in _PASSES:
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


@form(*_PASSES, kernels="cuda")
def by_cudnn(node: Node, options: CompileOptions) -> list[Tensor] | None:
    """The runtime has a forward kernel of its own, but not for bfloat16."""
    x, window = node.input(), window_of(node)
    if not window or not options.gpu or not (node.domain or x.dtype == DataType.BFLOAT16):
        return None
    inputs = [x, node.input(1)]
    if node.op_type == "ConvInputGradient":
        # Sizes lie on the host and a kernel's inputs on the device, so an empty tensor brings them.
        inputs = [*inputs[::-1], full([0, 1, *input_sizes(node)], 0, DataType.FLOAT)]
    places = dims.static([*window.kernel, *window.strides, *window.dilations, *window.before]) or ()
    which = list(_PASSES).index(node.operator)
    arguments = [which, options.gpu.tf32, node.attr("group"), window.rank, *places]
    kernel = kernels.Kernel(kernels.cuda_source("convolution.c"), "convolution", _functions(node))
    (y,) = kernels.launch(kernel, inputs, [node.outputs[0].spec], arguments)
    bias = None if node.domain else (*node.inputs, None)[2]
    return [biased(y, None if bias is None else per_channel(bias, y))]


def _functions(node: Node) -> kernels.Cudnn:
    kinds, name = ("Tensor", "Filter", "Convolution"), f"Convolution{_PASSES[node.operator]}"
    functions = [f"{verb}{kind}Descriptor" for verb in ("Create", "Destroy") for kind in kinds]
    functions += [f"Set{kind}NdDescriptor" for kind in kinds]
    functions += ["SetConvolutionGroupCount", "SetConvolutionMathType"]
    return kernels.Cudnn((*functions, f"Get{name}Algorithm_v7", f"Get{name}WorkspaceSize", name))
