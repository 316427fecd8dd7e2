"""Making one composite node of several: an attention, a last layer, a recurrent layer, a norm.

`compile` does it for every graph. Differentiation does it earlier, to use the composites' rules.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Node, PatternContext, Rewriter, Tensor, nested, topological
from gradient_builders.core.registry import Stage, apply_rewrite, rewrites_of
from ortgrad.graph.dialect import Outputs, stand_in


def pattern_matcher(
    stage: Stage,
    outputs: Iterable[Tensor],
    rules: RuleBook,
    protected: Iterable[Tensor] | None = None,
    since: int = -1,
) -> Rewriter:
    """Applies patterns that bypass no `protected` tensor and no node with a user's rule.

    Only a graph that is about to be differentiated has `protected`.
    """
    singled_out = set(protected or ())
    # A better derivative is worth computing a tensor twice, and a kernel is not.
    shared = _shared(set(outputs), since) if stage == "recognition" else set()

    def is_protected(tensor: Tensor) -> bool:
        node = tensor.node
        return tensor in singled_out or bool(
            node and (node.serial < since or rules.users_rule(node))
        )

    def visit(node: Node, original: Node) -> Outputs | None:
        results = None
        for entry in () if rules.users_rule(node) else rewrites_of(node, [stage], rules.target):
            ctx = PatternContext(
                node,
                is_protected,
                shared.__contains__,
                protected is not None,
                rules.target,
            )
            results = results or stand_in(node, partial(apply_rewrite, entry.function, ctx))
        for old, new in zip(original.outputs, results or node.outputs, strict=True):
            for marked in (singled_out, shared):
                if old in marked and new is not None:
                    marked.add(new)
        return results

    return Rewriter(visit=visit, exact=True, since=since)


def _shared(outputs: set[Tensor], since: int) -> set[Tensor]:
    """The tensors whose elements are read more than once."""
    reads = Counter[Tensor | None](outputs)
    for node in nested(topological(outputs, since=since)):
        if node.operator not in traits.SHAPE_ONLY:
            reads.update([*node.operands, *(y for body in node.bodies for y in body.outputs)])
    return {x for x, count in reads.items() if x is not None and count > 1}
