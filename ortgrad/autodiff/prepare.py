"""Before either mode: fuse what is best differentiated as one, and lower what has no rule."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from functools import partial

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import COMPOSITE, Node, PatternContext, Rewriter, Tensor, topological
from gradient_builders.core.registry import LOWERING_STAGES, invoke, rewrites_of
from gradient_builders.core.rewrite import inlined
from ortgrad.autodiff.activity import Activity, refuse_lost_gradients
from ortgrad.graph.dialect import Outputs, apply_lowerings, stand_in
from ortgrad.graph.graph import Graph
from ortgrad.graph.translate import expand_schema_function


def prepare(
    of: Sequence[Tensor],
    wrt: Sequence[Tensor],
    stop: Collection[Tensor],
    keep: Iterable[Tensor],
    parameters: Iterable[Tensor],
    rules: RuleBook,
    since: int = -1,
) -> tuple[dict[Tensor, Tensor], Activity]:
    """What each of the first four has become, and the path from `wrt` to `of` in that graph."""
    current, parameters = {t: t for t in (*of, *wrt, *stop, *keep)}, list(parameters)
    rewrite = pattern_matcher([*wrt, *stop, *parameters], rules, since)
    awaits_kernels = rules.target.has_kernels
    while True:
        current = dict(zip(current, rewrite(current.values()), strict=True))
        ends, stops = [current[y] for y in of], {current[x] for x in stop}
        nodes = topological(ends, since=since)
        activity = Activity(nodes, ends, (current[x] for x in wrt), stops, rules)
        if not isinstance(rewrite, Lowerer) or rewrite.changed:
            rewrite = Lowerer(rules, set(activity.path), since)
        elif awaits_kernels:
            awaits_kernels = False
            protected = [*(current[x] for x in wrt), *stops, *parameters]
            shared = _shared(current.values(), since)
            rewrite = pattern_matcher(protected, rules, since, shared, for_kernels=True)
        else:
            refuse_lost_gradients(nodes, ends, activity.varied, stops, rules)
            return current, activity


def _shared(outputs: Collection[Tensor], since: int) -> list[Tensor]:
    nodes = (n for n in topological(outputs, since=since) if n.operator not in traits.SHAPE_ONLY)
    reads = Counter([*set(outputs), *(x for node in nodes for x in node.operands)])
    return [x for x, count in reads.items() if x is not None and count > 1]


def pattern_matcher(
    protected: Iterable[Tensor],
    rules: RuleBook,
    since: int = -1,
    shared: Iterable[Tensor] = (),
    *,
    for_kernels: bool = False,
) -> Rewriter:
    """Applies patterns that bypass no `protected` tensor and no node with a user's rule."""
    singled_out, read_again = set(protected), set(shared)

    def is_protected(tensor: Tensor) -> bool:
        node = tensor.node
        return tensor in singled_out or bool(
            node and (node.serial < since or rules.users_rule(node))
        )

    def visit(node: Node, original: Node) -> Outputs | None:
        outputs = None
        if not rules.users_rule(node):
            ctx = PatternContext(node, is_protected, read_again.__contains__)
            for pattern in rewrites_of(
                node, ["recognition" if for_kernels else "derivatives"], rules.target
            ):
                outputs = outputs or stand_in(
                    node, partial(invoke, pattern.function, ctx, node.inputs)
                )
        for old, new in zip(original.outputs, outputs or node.outputs, strict=True):
            for marked in (singled_out, read_again):
                if old in marked and new is not None:
                    marked.add(new)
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
        stages = LOWERING_STAGES if on_path else ("read", "always")
        outputs = apply_lowerings(node, rewrites_of(node, stages, self._rules.target))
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
