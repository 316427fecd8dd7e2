"""The last linear layer with its loss, in chunks: c/linear_cross_entropy.c."""

from gradient_builders.core import COMPOSITE, Node, NodeContext, Tensor
from gradient_builders.rules.cross_entropy import LastLayer
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.packed import still_packed
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::LastLayer", f"{COMPOSITE}::LastLayerGradient", kernels="cpu")
def in_chunks(node: Node, _options: CompileOptions) -> tuple[Tensor, ...]:
    operands, has_gradients = NodeContext(node).inputs, "wanted" in node.attrs
    d_log_p, operands = operands[:has_gradients], operands[has_gradients:]
    labels, ignored, terms, bias = LastLayer.of(operands, node.attrs["transposed"])
    wanted = node.attrs.get("wanted", [False] * len(operands))
    inputs, per_term = [labels, ignored, *d_log_p], []
    for term, wants_dx, wants_dw in zip(terms, wanted[::2], wanted[1::2], strict=False):
        packed = still_packed(term.w) if term.is_transposed and not wants_dw else None
        weights, quantization = packed or ([term.w], None)
        inputs += [term.x, *weights]
        flags = {"is_transposed": term.is_transposed, "wants_dx": wants_dx, "wants_dw": wants_dw}
        per_term.append({**flags, "weight_inputs": len(weights), "quantization": quantization})
    arguments = {
        "classes": terms[0].w.shape[0 if terms[0].is_transposed else 1],
        "has_gradients": has_gradients,
        "has_bias": bool(bias),
        "wants_d_bias": bool(bias) and wanted[-1],
        "term_count": len(terms),
        "terms": per_term,
    }
    kernel = kernels.Kernel(kernels.source("linear_cross_entropy.c"), "linear_cross_entropy")
    return kernels.launch(kernel, [*inputs, *bias], [y.spec for y in node.outputs], arguments)
