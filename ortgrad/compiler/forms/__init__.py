"""The forms in which a node can run. A rule states a derivative, and this chooses among them."""

from collections.abc import Callable, Sequence

from gradient_builders.core import COMPOSITE, Node, Tensor, op
from gradient_builders.core.rewrite import inlined
from ortgrad.compiler.forms import convolution
from ortgrad.compiler.options import CompileOptions

Form = Callable[[Node, CompileOptions], Sequence[Tensor] | None]


def lowered(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """The best form of `node`, or None to keep it. A composite falls back on its definition."""
    form = _FORMS.get(node.operator)
    outputs = form(node, options) if form else None
    return inlined(node) if outputs is None and node.domain == COMPOSITE else outputs


def _layer_norm(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """SkipLayerNormFusion drops the statistics: on the CPU, not while `x` has a second reader."""
    if options.target != "cpu":
        return None
    return op.LayerNormalization(*node.inputs, outputs=3, **node.attrs)


_FORMS: dict[str, Form] = {
    "Conv": convolution.forward,
    f"{COMPOSITE}::ConvInputGradient": convolution.input_gradient,
    f"{COMPOSITE}::ConvWeightGradient": convolution.weight_gradient,
    f"{COMPOSITE}::LayerNorm": _layer_norm,
}
