"""Attention in tiles: c/attention.c, and cuda/attention.cu."""

from gradient_builders.core import COMPOSITE, Node, Tensor, dims
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_FUNCTIONS = {
    f"{COMPOSITE}::Attention": "attention",
    f"{COMPOSITE}::AttentionGradient": "attention_gradient",
}
_WIDEST_ON_CUDA = 128  # of a head; a block's tiles must fit its shared memory


@form(*_FUNCTIONS, kernels="cpu")
def in_tiles(node: Node, _options: CompileOptions) -> tuple[Tensor, ...]:
    kernel = kernels.Kernel(kernels.source("attention.c"), _FUNCTIONS[node.operator])
    return kernels.launch_for(node, kernel, _arguments(node))


@form(*_FUNCTIONS, kernels="cuda")
def in_blocks(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    sizes = dims.static([node.input(i).shape[-1] for i in (0, 2)])
    if not options.gpu or not sizes or not 0 < max(sizes) <= _WIDEST_ON_CUDA:
        return None
    code = f"enum {{ WIDTH = {-(-max(sizes) // 16) * 16} }};\n{kernels.cuda_source('attention.cu')}"
    kernel = kernels.cuda_kernel("attention.c", _FUNCTIONS[node.operator], code, options.gpu)
    return kernels.launch_for(node, kernel, _arguments(node))


def _arguments(node: Node) -> kernels.Arguments:
    return {
        "has_allowed": "allowed" in node.attrs["names"],
        "has_bias": "bias" in node.attrs["names"],
        "has_dropout": "threshold" in node.attrs["names"],
        "is_safe": node.attrs["is_safe"],
        "wants_d_bias": len(node.outputs) == 4,
    }
