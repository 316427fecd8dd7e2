"""Forward mode. It has no formulas of its own: every tangent is derived from a gradient rule.

A linear operator is applied to the tangents. An elementwise rule is its own transpose. Any other
rule is linear in its output gradients, so a reverse pass through the rule transposes it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from gradient_builders import traits
from gradient_builders.catalogue import Rule, RuleBook
from gradient_builders.core import (
    Body,
    Node,
    Rewriter,
    Spec,
    Tensor,
    emitting,
    op,
    placeholder,
    replay,
    topological,
)
from gradient_builders.core.node import now
from gradient_builders.core.ops import emit
from gradient_builders.core.partial import add_all
from gradient_builders.core.registry import invoke
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.core.sequences import plus, zero
from gradient_builders.core.spec import Kind
from gradient_builders.formulas import singular_input
from ortgrad.autodiff.activity import differentiable_inputs, differentiable_outputs
from ortgrad.autodiff.carrying import CARRIERS, Tangents
from ortgrad.autodiff.prepare import Scope, prepare
from ortgrad.autodiff.reverse import differentiate, rule_context
from ortgrad.autodiff.rule_call import MissingRules, call_rule


@dataclass(frozen=True)
class Linearization:
    forward: Mapping[Tensor, Tensor]  # as that of a `Derivative`
    tangents: Tangents  # for each of `of`, with None for zero


def linearize(
    of: Sequence[Tensor],
    wrt: Sequence[Tensor],
    tangents: Sequence[Tensor],
    scope: Scope | None = None,
    *,
    keep: Iterable[Tensor] = (),
    since: int = -1,
) -> Linearization:
    """Push `tangents` from `wrt` to `of`. The other arguments are those of `differentiate`."""
    scope = scope or Scope()
    current, activity = prepare(of, wrt, [*keep, *tangents], scope, since)
    if missing := [node for node in activity.path if scope.rules.rule(node) is None]:
        raise MissingRules(missing)
    given = {current[x]: current[t] for x, t in zip(wrt, tangents, strict=True)}
    forward = _ForwardPass(activity.path, given, {current[x] for x in scope.stop}, scope.rules)
    primals = forward.run(current.values(), since)
    results = [forward.tangents.get(current[y]) for y in of]
    return Linearization(dict(zip(current, primals, strict=True)), results)


class _ForwardPass:
    """Makes each node again, since a rule may replace the outputs of those before it."""

    def __init__(
        self,
        path: Iterable[Node],
        tangents: Mapping[Tensor, Tensor],
        stop: Collection[Tensor],
        rules: RuleBook,
    ) -> None:
        self._path, self._stop, self._rules = set(path), stop, rules
        self.tangents = dict(tangents)

    def run(self, tensors: Collection[Tensor], since: int) -> list[Tensor]:
        primals: dict[Tensor, Tensor] = {}
        for original in topological(tensors, since=since):
            operands = {x: primals.get(x, x) for x in original.operands if x is not None}
            outputs: Sequence[Tensor] = Rewriter(operands, exact=True)(original.outputs)
            if original in self._path:
                with emitting(name=f"{original.name}_tangent", internal=True):
                    outputs = self._step(original, outputs, operands)
            primals.update(zip(original.outputs, outputs, strict=True))
        return [primals.get(x, x) for x in tensors]

    def _step(
        self, original: Node, outputs: Sequence[Tensor], operands: Mapping[Tensor, Tensor]
    ) -> Sequence[Tensor]:
        node, rule = outputs[0].node, self._rules.rule(original)
        assert node is not None
        assert rule is not None
        varied = (x for x in differentiable_inputs(original, rule) if x in self.tangents)
        if not (tangents := {operands[x]: self.tangents[x] for x in varied}):
            return outputs
        primals, results = self._pushed(node, rule, tangents)
        passing = set(differentiable_outputs(original, rule))
        for y, tangent in zip(original.outputs, results, strict=True):
            if tangent is not None and y in passing and y not in self._stop:
                tangent = tangent.assume(y.spec.shape) if y.spec.kind == "tensor" else tangent
                given = self.tangents.get(y)  # an inner tensor may be in `wrt`
                self.tangents[y] = tangent if given is None else plus(given, tangent)
        for old, new in zip(original.outputs, primals, strict=True):
            new.name, new.spec = new.name or old.name, new.spec.refined(old.spec)
        return primals

    def _pushed(
        self, node: Node, rule: Rule, tangents: Mapping[Tensor, Tensor]
    ) -> tuple[Sequence[Tensor], Tangents]:
        """The outputs of `node`, and their tangents."""
        if not self._rules.users_rule(node):
            if node.operator in CARRIERS:
                return CARRIERS[node.operator](node, tangents, self._through_body)
            if node.operator in traits.LINEAR:
                return node.outputs, _linear(node, rule, tangents)
            if node.operator in traits.ELEMENTWISE:
                return self._diagonal(node, rule, tangents)
            factors = node.inputs if node.operator == "Einsum" else node.inputs[:2]
            if node.operator in traits.MATMUL | {"Einsum"} and tangents.keys() & factors:
                return node.outputs, [_multilinear(node, len(factors), tangents)]
        return self._transposed(node, rule, tangents)

    def _diagonal(
        self, node: Node, rule: Rule, tangents: Mapping[Tensor, Tensor]
    ) -> tuple[Sequence[Tensor], Tangents]:
        (y,), ctx, terms = node.outputs, rule_context(node, rule, tangents, self._rules), []
        for i, x in enumerate(node.inputs):
            if x is not None and ctx.needs_input_grad[i]:
                result = invoke(rule.function, ctx, [tangents[x].cast(y.dtype)])
                term = result[i] if isinstance(result, tuple | list) else result
                if term is not None and singular_input(node) is x:
                    # What does not move stays so at a pole, where the rule gives 0 / 0.
                    term = op.Where(tangents[x].equal(0) & op.IsNaN(term), 0, term)
                terms += [] if term is None else [term.cast(y.dtype)]
        (y,) = ctx.replacement or node.outputs
        return [y], [reduce(op.Add, terms).expand_like(y) if terms else None]

    def _transposed(
        self, node: Node, rule: Rule, tangents: Mapping[Tensor, Tensor]
    ) -> tuple[Sequence[Tensor], Tangents]:
        ctx = rule_context(node, rule, tangents, self._rules)
        outputs = differentiable_outputs(node, rule)
        cotangents = {y: placeholder(Spec(y.dtype, y.spec.shape, kind=_kind(y))) for y in outputs}
        start = now()
        contributions = call_rule(rule, ctx, [cotangents.get(y) for y in node.outputs])
        reached = [
            (add_all(x, [part]).assume(x.spec.shape), tangents[x])
            for x, part in zip(node.operands, contributions, strict=True)
            if x is not None and part is not None
        ]
        primals = ctx.replacement or node.outputs
        transposed = differentiate(
            [gradient for gradient, _ in reached],
            [tangent for _, tangent in reached],
            list(cotangents.values()),
            Scope(self._rules),
            keep=primals,
            since=start,
        )
        primals = [transposed.forward[y] for y in primals]
        pairs = zip(node.outputs, primals, strict=True)
        zeros = {cotangents[y]: zero(new) for y, new in pairs if y in cotangents}
        at_zero = Rewriter(zeros, exact=True, since=start)
        results = dict(zip(outputs, transposed.grads, strict=True))
        return primals, [
            None if (tangent := results.get(y)) is None else at_zero([tangent])[0]
            for y in node.outputs
        ]

    def _through_body(
        self, body: Body, inputs: Sequence[Tensor], tangents: Mapping[Tensor, Tensor]
    ) -> tuple[list[Tensor], Tangents]:
        values = dict(zip((*body.inputs, *body.captures), (*inputs, *body.captures), strict=True))
        copies = {x: op.Identity(value) for x, value in values.items() if x in tangents}
        fitted = [
            tangents[x].assume(copy.spec.shape) if x.spec.kind == "tensor" else tangents[x]
            for x, copy in copies.items()
        ]
        since = now()
        outputs = replay(body, [(values | copies)[x] for x in body.inputs], copies, exact=True)
        found = linearize(outputs, list(copies.values()), fitted, Scope(self._rules), since=since)
        return [found.forward[y] for y in outputs], found.tangents


def _linear(node: Node, rule: Rule, tangents: Mapping[Tensor, Tensor]) -> Tangents:
    inputs, data = list(node.inputs), differentiable_inputs(node, rule)
    for i, x in enumerate(node.inputs):
        if x is not None and x in data and (rule.wrt is None or i in rule.wrt):
            inputs[i] = tangents[x] if x in tangents else zero(x)
    return list(_like(node, inputs))


def _multilinear(node: Node, factors: int, tangents: Mapping[Tensor, Tensor]) -> Tensor:
    """The product rule. A float after the factors is a bias, whose tangent joins the first term."""
    terms: list[Tensor] = []
    for i, x in enumerate(node.inputs[:factors]):
        if x is not None and x in tangents:
            inputs = [*node.inputs[:i], tangents[x], *node.inputs[i + 1 :]]
            for j, extra in enumerate(node.inputs[factors:], factors):
                if extra is not None and extra.is_float:
                    inputs[j] = None if terms else tangents.get(extra)
            terms.append(_like(node, inputs)[0])
    return reduce(op.Add, terms)


def _like(node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    if node.definition:
        return with_inputs(node, inputs)
    return emit(node.op_type, inputs, node.attrs, len(node.outputs), version=node.version).outputs


def _kind(y: Tensor) -> Kind:
    """The tangent of an optional value is that of the tensor in it."""
    return "sequence" if y.spec.kind == "sequence" else "tensor"
