"""Operators that hide a reduction, opened up even where no gradient passes.

The runtime's own kernels lose digits in long sums, and some take variances that are not centred.
"""

from collections.abc import Sequence

from gradient_builders.core import Node, Tensor, op
from gradient_builders.core.registry import rewrites_of
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions
from ortgrad.graph.dialect import apply_lowerings


@form(
    "InstanceNormalization",
    "GroupNormalization",
    f"{MICROSOFT}::SkipLayerNormalization",
    f"{MICROSOFT}::EmbedLayerNormalization",
    "MeanVarianceNormalization",
    "LpNormalization",
    "NegativeLogLikelihoodLoss",
    "SoftmaxCrossEntropyLoss",
)
def as_differentiated(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """So a model is evaluated by the arithmetic that it is trained with."""
    if not node.input().has_rank:
        return None
    outputs = apply_lowerings(node, rewrites_of(node, ["differentiated"]))
    if outputs is None:
        return None
    return [old if new is None else new for old, new in zip(node.outputs, outputs, strict=True)]


@form("GlobalLpPool")
def global_lp_pool(node: Node, options: CompileOptions) -> list[Tensor] | None:
    x, p = node.input(), node.attr("p")
    if not x.has_rank or p not in (1, 2):
        return None
    return [op[f"ReduceL{p}"](x, list(range(2, x.rank)))]


@form("GlobalMaxPool", kernels="cpu")
def global_max_pool(node: Node, options: CompileOptions) -> list[Tensor] | None:
    """The runtime's pool drops NaN, and gives the lowest finite number for -inf."""
    x = node.input()
    return [x.max(range(2, x.rank), keepdims=True)] if x.has_rank else None
