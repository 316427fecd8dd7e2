"""Linear attention by the delta rule, with one decay for each head: c/linear_attention.c."""

from gradient_builders.core import COMPOSITE, DataType, Node, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

# The function for each, and how many inputs it has if beta is among them.
_KERNELS = {
    f"{COMPOSITE}::LinearAttention": ("linear_attention", 6),
    f"{COMPOSITE}::LinearAttentionGradient": ("linear_attention_gradient", 8),
}


@form(*_KERNELS, kernels="cpu")
def head_by_head(node: Node, _options: CompileOptions) -> tuple[Tensor, ...] | None:
    function, count = _KERNELS[node.operator]
    state, decay = node.input(3), node.input(4)
    sizes = {"key_size": state.shape[2], "value_size": state.shape[3]}
    if len(node.inputs) != count or decay.shape[3] != 1 or state.dtype != DataType.FLOAT:
        return None
    if not all(isinstance(size, int) and size for size in sizes.values()):
        return None
    return kernels.launch_for(node, kernels.cpu_kernel("linear_attention.c", function), sizes)
