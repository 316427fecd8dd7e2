"""The last linear layer with its loss, in chunks: c/linear_cross_entropy.c."""

from gradient_builders.core import COMPOSITE, Node, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(
    f"{COMPOSITE}::LinearCrossEntropy",
    f"{COMPOSITE}::LinearCrossEntropyWithGradients",
    kernels="cpu",
)
def in_chunks(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    if options.half:
        return None
    arguments = [node.attrs["is_transposed"], *node.attrs["wanted"]]
    return kernels.launch_for(node, "linear_cross_entropy.c", "linear_cross_entropy", arguments)
