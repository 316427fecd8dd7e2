"""The last linear layer with its loss, in chunks: c/linear_cross_entropy.c."""

from gradient_builders.core import COMPOSITE, Node, NodeContext, Tensor
from gradient_builders.rules.cross_entropy import PER_ROW, split_layer
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.packed import PACKING, still_packed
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
    operands, wanted = NodeContext(node).inputs, node.attrs["wanted"]
    terms, bias = split_layer(operands, node.attrs["transposed"])
    inputs, classes = list(operands[:PER_ROW]), terms[0].w.size(int(not terms[0].is_transposed))
    assert isinstance(classes, int)
    arguments = [classes, len(terms), len(bias), bool(bias) and wanted[-1]]
    for term, wants_dx, wants_dw in zip(terms, wanted[::2], wanted[1::2], strict=False):
        packed = still_packed(term.w) if term.is_transposed and not wants_dw else None
        weights, packing = packed or ([term.w], [0] * len(PACKING))
        inputs += [term.x, *weights]
        arguments += [len(weights), term.is_transposed, wants_dx, wants_dw, *packing]
    kernel = kernels.Kernel(kernels.source("linear_cross_entropy.c"), "linear_cross_entropy")
    return kernels.launch(kernel, [*inputs, *bias], [y.spec for y in node.outputs], arguments)
