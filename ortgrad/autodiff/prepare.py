"""Before either mode: fuse what is best differentiated as one, and lower what has no rule."""

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import COMPOSITE, Node, Rewriter, Tensor, topological
from gradient_builders.core.registry import LOWERING_STAGES, Stage, rewrites_of
from gradient_builders.core.rewrite import inlined
from ortgrad.autodiff.activity import Activity
from ortgrad.compiler.recognition import pattern_matcher
from ortgrad.graph.dialect import Outputs, apply_lowerings
from ortgrad.graph.graph import Graph
from ortgrad.graph.translate import expand_schema_function


@dataclass(frozen=True)
class Scope:
    """What a derivative is taken under, in either mode."""

    rules: RuleBook = field(default_factory=RuleBook)
    stop: Collection[Tensor] = ()  # no gradient passes these
    parameters: Collection[Tensor] = ()  # the result does not rely on their present values


def prepare(
    of: Sequence[Tensor], wrt: Sequence[Tensor], keep: Iterable[Tensor], scope: Scope, since: int
) -> tuple[dict[Tensor, Tensor], Activity]:
    """What each of these tensors and of the stops has become, and the path from `wrt` to `of`."""
    rules, stop = scope.rules, scope.stop
    current = {t: t for t in (*of, *wrt, *stop, *keep)}

    def apply(rewrite: Rewriter) -> None:
        current.update(zip(list(current), rewrite(current.values()), strict=True))

    def match(stage: Stage) -> None:
        protected = [*(current[x] for x in (*wrt, *stop)), *scope.parameters]
        apply(pattern_matcher(stage, current.values(), rules, protected, since))

    def activity() -> Activity:
        ends, starts, stops = ([current[x] for x in some] for some in (of, wrt, stop))
        return Activity(topological(ends, since=since), ends, starts, set(stops), rules)

    match("derivatives")
    while True:
        if rules.target.has_kernels:
            match("recognition")
        apply(lowerer := Lowerer(rules, set(activity().path), since))
        if not lowerer.changed:
            (final := activity()).refuse_lost_gradients()
            return current, final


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
