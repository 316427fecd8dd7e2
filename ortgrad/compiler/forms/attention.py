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
def in_tiles(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    if options.half:
        return None
    return kernels.launch_for(node, "attention.c", _FUNCTIONS[node.operator], _arguments(node))


@form(*_FUNCTIONS, kernels="cuda")
def in_blocks(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    sizes = dims.static([node.input(i).shape[-1] for i in (0, 2)])
    if not options.gpu or not sizes or not 0 < max(sizes) <= _WIDEST_ON_CUDA:
        return None
    code = f"enum {{ WIDTH = {-(-max(sizes) // 16) * 16} }};\n{kernels.cuda_source('attention.cu')}"
    entries = "forward", "query_gradients", "key_gradients"
    kernel = kernels.cuda_kernel(
        "attention.c", _FUNCTIONS[node.operator], code, entries, options.gpu
    )
    inputs = [x for x in node.inputs if x is not None]
    return kernels.launch(kernel, inputs, [y.spec for y in node.outputs], _arguments(node))


def _arguments(node: Node) -> list[int]:
    has = [name in node.attrs["names"] for name in ("allowed", "bias", "row_draws")]
    wants_bias_gradient = len(node.outputs) == 4
    return [*has, node.attrs["is_safe"], wants_bias_gradient]
