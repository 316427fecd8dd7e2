"""The last linear layer with its loss, in chunks: c/linear_cross_entropy.c."""

from gradient_builders.core import COMPOSITE, Node, NodeContext, Tensor
from gradient_builders.rules.cross_entropy import LastLayer
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.packed import PACKING, still_packed
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::LastLayer", f"{COMPOSITE}::LastLayerGradient", kernels="cpu")
def in_chunks(node: Node, _options: CompileOptions) -> tuple[Tensor, ...]:
    operands, has_gradients = NodeContext(node).inputs, "wanted" in node.attrs
    d_log_p, operands = operands[:has_gradients], operands[has_gradients:]
    labels, ignored, terms, bias = LastLayer.of(operands, node.attrs["transposed"])
    wanted = node.attrs.get("wanted", [False] * len(operands))
    inputs, classes = [labels, ignored, *d_log_p], terms[0].w.size(int(not terms[0].is_transposed))
    assert isinstance(classes, int)
    arguments = [classes, len(terms), has_gradients, len(bias), bool(bias) and wanted[-1]]
    for term, wants_dx, wants_dw in zip(terms, wanted[::2], wanted[1::2], strict=False):
        packed = still_packed(term.w) if term.is_transposed and not wants_dw else None
        weights, packing = packed or ([term.w], [0] * len(PACKING))
        inputs += [term.x, *weights]
        arguments += [len(weights), term.is_transposed, wants_dx, wants_dw, *packing]
    kernel = kernels.Kernel(kernels.source("linear_cross_entropy.c"), "linear_cross_entropy")
    return kernels.launch(kernel, [*inputs, *bias], [y.spec for y in node.outputs], arguments)
