"""One backward pass from which the work of any outputs can be cut, without differentiating again.

Wherever gradients of different sets of outputs meet, each passes a gate. To prune is to replace
the gates that no seeded output reaches by zeros. What is left reads nothing that the whole did not.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from gradient_builders.catalogue import Rule
from gradient_builders.core import Context, Node, Partial, Rewriter, Spec, Tensor, full, op
from gradient_builders.core.ops import emit
from ortgrad.autodiff.activity import differentiable_inputs
from ortgrad.autodiff.reverse import ReversePass

_DOMAIN = "ortgrad.gates"


class GatedPass(ReversePass):
    """Outputs are known by their positions among the seeds."""

    def run(self, seeded: Iterable[tuple[Tensor, Tensor]]) -> None:
        pairs = list(seeded)
        self._reached_by: defaultdict[Tensor, frozenset[int]] = defaultdict(frozenset)
        for position, (y, _) in enumerate(pairs):
            self._reached_by[y] |= {position}
        for node in reversed(self._activity.path):
            outputs = self._behind(node)
            for x in differentiable_inputs(node, self._rules.rule(node)):
                self._reached_by[x] |= outputs
        super().run((y, _gate(seed, y, {position})) for position, (y, seed) in enumerate(pairs))

    def result(self, x: Tensor) -> Tensor | None:
        total = self.total(x)
        return None if total is None else _gate(total, x, self._reached_by[x])

    def call(
        self, rule: Rule, ctx: Context, seeds: Sequence[Tensor | None]
    ) -> list[Tensor | Partial | None]:
        node, outputs = ctx.node, self._behind(ctx.node)
        ends = [*differentiable_inputs(node, rule), *node.outputs]
        if all(self._reached_by[t] in (outputs, frozenset()) for t in ends):
            return super().call(rule, ctx, seeds)
        # Seeds too, for a rule that mixes them or whose result is a `Partial`.
        pairs = zip(seeds, node.outputs, strict=True)
        gated = [None if g is None else _gate(g, y, self._reached_by[y]) for g, y in pairs]
        return [
            _gate(g, x, outputs) if isinstance(g, Tensor) and x is not None else g
            for g, x in zip(super().call(rule, ctx, gated), node.operands, strict=True)
        ]

    def _behind(self, node: Node) -> frozenset[int]:
        return frozenset().union(
            *(self._reached_by[y] for y in node.outputs if y not in self._stop)
        )


def _gate(gradient: Tensor, primal: Tensor, outputs: Set[int]) -> Tensor:
    if primal.spec.kind != "tensor":
        return gradient
    spec = Spec(gradient.dtype, gradient.spec.shape).refined(primal.spec)
    inputs, attrs = [gradient, op.Shape(primal)], {"outputs": frozenset(outputs)}
    return emit("Gate", inputs, attrs, [spec], domain=_DOMAIN, version=1).outputs[0]


def pruned(grads: Sequence[Tensor], seeded: Set[int]) -> list[Tensor | None]:
    """The results of a `GatedPass` when only some outputs have a seed. None is zero."""
    zeros: set[Tensor] = set()

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if node.domain == _DOMAIN:
            gradient, shape = node.input(0), node.input(1)
            if node.attrs["outputs"] & seeded:
                return [gradient.assume(node.outputs[0].spec.shape)]
            zeros.add(zero := full(shape, 0, gradient.dtype))
            return [zero]
        if node.operator == "Add":
            for zero_term, other in (node.inputs, node.inputs[::-1]):
                if zero_term in zeros and other is not None and other.same_shape(node.outputs[0]):
                    return [other]
        return None

    return [None if g in zeros else g for g in Rewriter(visit=visit, exact=True)(grads)]
