"""The reverse walk. A zero gradient is an absence here, and costs no node."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gradient_builders.catalogue import Rule, RuleBook
from gradient_builders.core import (
    Context,
    Node,
    Partial,
    Rewriter,
    SparseRows,
    Tensor,
    emitting,
    op,
    topological,
    zeros_like,
)
from gradient_builders.core.node import now, site
from gradient_builders.core.partial import add_all
from ortgrad.autodiff.activity import (
    Activity,
    differentiable_inputs,
    differentiable_outputs,
)
from ortgrad.autodiff.poles import singular_nodes
from ortgrad.autodiff.prepare import Scope, prepare
from ortgrad.autodiff.rule_call import MissingRules, call_rule


@dataclass(frozen=True)
class Derivative:
    # The forward pass may have been fused, lowered or extended. This maps each of `of`, `wrt` and
    # `keep` to the tensor that shares its work with the gradients.
    forward: Mapping[Tensor, Tensor]
    grads: list[Tensor | None]  # for each of `wrt`
    rows: list[SparseRows | None]  # the same gradient as rows and indices, where it has that form


@emitting(by_user=False)  # a user's loss or rule may ask for a gradient
def differentiate(
    of: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    wrt: Sequence[Tensor],
    scope: Scope | None = None,
    *,
    keep: Iterable[Tensor] = (),
    since: int = -1,
    missing: list[Node] | None = None,
    pass_type: "type[ReversePass] | None" = None,
) -> Derivative:
    """Pull `seeds` back from `of` to `wrt`. Nodes older than `since` count as constants.

    Nodes without a rule are an error, unless the caller collects them in `missing`.
    """
    scope = scope or Scope()
    seeded = [(y, seed) for y, seed in zip(of, seeds, strict=True) if seed is not None]
    ends, others = [y for y, _ in seeded], [*of, *keep, *(seed for _, seed in seeded)]
    current, active = prepare(ends, wrt, others, scope, since)
    stops = {current[x] for x in scope.stop}
    starts = [(current[y], current[seed]) for y, seed in seeded]
    # Inside a rule, the gradients of `wrt` are not yet results: a mask may still follow.
    results = [current[x] for x in wrt] if since < 0 else []
    singular = singular_nodes(active, results, starts, scope.rules, is_singular=site().singular)
    walk = (pass_type or ReversePass)(active, stops, scope.rules, singular)
    walk.run(starts)
    found = [node for nodes in walk.missing.values() for node in nodes]
    if missing is not None:
        missing += found
    elif found:
        raise MissingRules(found[::-1], _between([*walk.missing][-1], found, wrt, seeded, current))
    grads = [walk.result(current[x]) for x in wrt]
    rows = [walk.rows(current[x]) for x in wrt]
    if not walk.replacements:
        return Derivative(current, grads, rows)

    def replace(_: Node, original: Node) -> list[Tensor] | None:
        return rewrite(walk.replacements[original]) if original in walk.replacements else None

    rewrite = Rewriter(visit=replace, exact=True, since=since)
    parts = [part for r in rows if r for part in (r.indices, r.values)]
    rewrite([*current.values(), *(g for g in grads if g is not None), *parts])
    return Derivative(
        {x: rewrite[y] for x, y in current.items()},
        [None if g is None else rewrite[g] for g in grads],
        [r and SparseRows(rewrite[r.indices], rewrite[r.values]) for r in rows],
    )


def vjp(
    function: Callable[..., Sequence[Tensor]],
    primals: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    rules: RuleBook,
    missing: list[Node] | None = None,
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The outputs of `function(*primals)`, and the gradient of each primal."""
    copies = [op.Identity(x) for x in primals]  # one primal may be computed from another
    since = now()
    outputs = function(*copies)
    derivative = differentiate(outputs, seeds, copies, Scope(rules), since=since, missing=missing)
    return [derivative.forward[y] for y in outputs], derivative.grads


class ReversePass:
    def __init__(
        self,
        activity: Activity,
        stop: Collection[Tensor],
        rules: RuleBook,
        singular: Collection[Node],
    ) -> None:
        self._activity, self._stop, self._rules = activity, stop, rules
        self._singular = singular
        self._contributions: defaultdict[Tensor, list[Tensor | Partial]] = defaultdict(list)
        self._totals: dict[Tensor, Tensor] = {}
        self.missing: dict[Node, list[Node]] = {}  # by the node that is, or holds, them
        self.replacements: dict[Node, Sequence[Tensor]] = {}

    def run(self, seeded: Iterable[tuple[Tensor, Tensor]]) -> None:
        for y, seed in seeded:
            self._contributions[y].append(seed)
        for node in reversed(self._activity.path):
            with emitting(name=f"{node.name}_grad", internal=True, singular=node in self._singular):
                self._step(node, self._rules.rule(node))

    def total(self, x: Tensor) -> Tensor | None:
        """The gradient of `x`, once everything that reads `x` has been walked."""
        if x not in self._totals and x in self._contributions:
            owner = x.node.name if x.node else x.name
            with emitting(name=f"{owner}_grad", internal=True):
                self._totals[x] = add_all(x, self._contributions[x]).assume(x.spec.shape)
        return self._totals.get(x)

    def result(self, x: Tensor) -> Tensor | None:
        """The gradient of one of `wrt`, after the reverse pass."""
        return self.total(x)

    def call(
        self, rule: Rule, ctx: Context, seeds: Sequence[Tensor | None]
    ) -> list[Tensor | Partial | None]:
        return call_rule(rule, ctx, seeds)

    def rows(self, x: Tensor) -> SparseRows | None:
        parts = self._contributions.get(x, [])
        rows = [part for part in parts if isinstance(part, SparseRows)]
        return SparseRows.join(rows) if rows and len(rows) == len(parts) else None

    def _step(self, node: Node, rule: Rule | None) -> None:
        outputs = set(differentiable_outputs(node, rule))
        seeds = [
            self.total(y) if y in outputs and y not in self._stop else None for y in node.outputs
        ]
        if all(seed is None for seed in seeds):
            return None
        if rule is None:
            return self._go_on_without(node)
        if rule.materialize_grads:
            pairs = zip(node.outputs, seeds, strict=True)
            seeds = [zeros_like(y) if seed is None and y in outputs else seed for y, seed in pairs]
        inside: list[Node] = []
        ctx = rule_context(node, rule, self._activity.varied, self._rules, inside)
        contributions = self.call(rule, ctx, seeds)
        if inside:  # a body may have been traced several times
            self.missing[node] = list({inner.name: inner for inner in inside}.values())
        for x, contribution in zip(node.operands, contributions, strict=True):
            if x is not None and contribution is not None:
                self._contributions[x].append(contribution)
        if ctx.replacement is not None:
            self.replacements[node] = ctx.replacement
        return None

    def _go_on_without(self, node: Node) -> None:
        """The reverse pass has failed. It goes on so that the error can name every such node."""
        self.missing[node] = [node]
        for x in differentiable_inputs(node, None):
            self._contributions[x].append(x)


def rule_context(
    node: Node,
    rule: Rule,
    varied: Collection[Tensor],
    rules: RuleBook,
    missing: list[Node] | None = None,
) -> Context:
    """The `ctx` of a rule. Nodes without a rule that its `vjp` meets are added to `missing`."""
    needs = [
        x is not None and x in varied and (rule.wrt is None or i in rule.wrt)
        for i, x in enumerate(node.operands)
    ]
    formals = len(node.schema.inputs) if node.schema and not node.bodies else 0
    needs += [False] * (max(formals, max(rule.wrt or [0]) + 1) - len(needs))
    inner_vjp = partial(vjp, rules=rules, missing=missing)
    return Context(node, tuple(needs), inner_vjp, rule.opset, rules.target.kind)


def _between(
    first: Node,
    missing: Sequence[Node],
    wrt: Sequence[Tensor],
    seeded: Sequence[tuple[Tensor, Tensor]],
    current: Mapping[Tensor, Tensor],
) -> str:
    """Names one end of a path through the missing nodes on each side."""
    upstream = {x for node in topological(first.outputs) for x in node.operands}
    source = next((x for x in wrt if current[x] in upstream), wrt[0])
    sinks = (y for y, _ in seeded if first in topological([current[y]]))
    verb = "lies" if len(missing) == 1 else "lie"
    return f", which {verb} between {source.label} and {next(sinks, seeded[0][0]).label}"
