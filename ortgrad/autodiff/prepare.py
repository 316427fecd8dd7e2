"""Before the reverse pass: fuse what is best differentiated as one, lower what has no rule."""

from collections.abc import Container, Iterable
from functools import partial

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import COMPOSITE, Node, PatternContext, Rewriter, Tensor
from gradient_builders.core.registry import PATTERNS, invoke, lowerings_of
from gradient_builders.core.rewrite import inlined
from ortgrad.graph.dialect import Outputs, apply_lowerings, stand_in
from ortgrad.graph.graph import Graph
from ortgrad.graph.translate import expand_schema_function


def pattern_matcher(protected: Iterable[Tensor], rules: RuleBook, since: int = -1) -> Rewriter:
    """Applies patterns that bypass no `protected` tensor and no node with a user's rule."""
    singled_out = set(protected)

    def is_protected(tensor: Tensor) -> bool:
        node = tensor.node
        return tensor in singled_out or bool(
            node and (node.serial < since or rules.users_rule(node))
        )

    def visit(node: Node, original: Node) -> Outputs | None:
        outputs = None
        if not rules.users_rule(node):
            ctx = PatternContext(node, is_protected)
            for pattern in PATTERNS.get((node.domain, node.op_type), ()):
                outputs = outputs or stand_in(node, partial(invoke, pattern, ctx, node.inputs))
        for old, new in zip(original.outputs, outputs or node.outputs, strict=True):
            if old in singled_out and new is not None:
                singled_out.add(new)
        return outputs

    return Rewriter(visit=visit, exact=True, since=since)


class Lowerer(Rewriter):
    """Lowers the nodes of `path` that need it, and elsewhere those that are always lowered.

    What it makes may need lowering in turn: repeat while `changed`.
    """

    def __init__(self, rules: RuleBook, path: Container[Node] = (), since: int = -1) -> None:
        super().__init__(visit=self._lower, exact=True, since=since)
        self._rules, self._path = rules, path
        self.changed = False

    def _lower(self, node: Node, original: Node) -> Outputs | None:
        if self._rules.users_rule(node):
            return None
        on_path = original in self._path
        due = [entry for entry in lowerings_of(node) if on_path or entry.when != "differentiated"]
        outputs = apply_lowerings(node, due)
        if outputs is None and on_path and self._rules.rule(node) is None:
            outputs = inlined(node) if node.domain == COMPOSITE else expand_schema_function(node)
        self.changed |= outputs is not None
        return outputs


def runnable(graph: Graph, rules: RuleBook) -> Graph:
    """`graph` without the nodes that are always lowered, for running it with no gradient."""
    while True:
        graph = graph.rewritten(lowerer := Lowerer(rules))
        if not lowerer.changed:
            return graph
