"""Transforming a graph by making its nodes again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gradient_builders.core import control, shapes
from gradient_builders.core.node import Body, Node, emitting, now, topological
from gradient_builders.core.ops import emit
from gradient_builders.core.tensor import Tensor

Visit = Callable[[Node, Node], Sequence[Tensor | None] | None]
"""Given a node that reads rewritten tensors, and the node that it was made from, return tensors
to use for its outputs, or None to keep it."""


class Rewriter:
    """Maps tensors to what they become when some are replaced and `visit` has seen each node.

    Only nodes whose operands change are made again, unless `copy` is set. Subgraphs are rewritten
    too. Nodes older than `since` are left alone. `exact` promises that every tensor keeps its
    shape, so that what was proved about shapes carries over.
    """

    def __init__(
        self,
        replace: Mapping[Tensor, Tensor] | None = None,
        visit: Visit | None = None,
        *,
        exact: bool = False,
        copy: bool = False,
        since: int = -1,
    ) -> None:
        self._done = dict(replace or {})
        self._visit, self._exact, self._copy, self._since = visit, exact, copy, since

    def __call__(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        wanted = list(tensors)
        for node in topological(wanted, since=self._since, stop=self._done):
            if not all(y in self._done for y in node.outputs):  # `visit` may have called back
                self._rewrite(node)
        return [self[tensor] for tensor in wanted]

    def __getitem__(self, tensor: Tensor) -> Tensor:
        """What `tensor` has become so far."""
        return self._done.get(tensor, tensor)

    def _rewrite(self, original: Node) -> None:
        start, node = now(), original
        changed = any(self._done.get(x, x) is not x for x in original.operands if x is not None)
        if changed or self._copy or (self._visit and original.bodies):
            node = self._remade(original, [None if x is None else self[x] for x in original.inputs])
            self._inherit(original.outputs, node.outputs, start)
        results = self._visit(node, original) if self._visit else None
        if results is not None:
            self._inherit(original.outputs, results, start)
        for old, new in zip(original.outputs, results or node.outputs, strict=False):
            if new is not None:
                self._done.setdefault(old, new)

    def _inherit(self, olds: Sequence[Tensor], news: Sequence[Tensor | None], start: int) -> None:
        for old, new in zip(olds, news, strict=False):
            if new is not None and new.node is not None and new.node.serial > start:
                new.name = old.name if new.name is None else new.name
                if self._exact and new.spec is not old.spec:
                    new.spec = new.spec.refined(old.spec)

    def _remade(self, node: Node, inputs: Sequence[Tensor | None]) -> Node:
        identity: dict[str, Any] = {
            "domain": node.domain,
            "version": node.version,
            "name": node.name,
        }
        is_alike = self._exact and all(map(_alike, node.inputs, inputs))
        if node.bodies or (node.definition and (node.captures or not is_alike)):
            with emitting(internal=node.internal):
                return self._retraced(node, inputs, identity)
        # All that is known of an unknown operator's results is what the file declared.
        has_rule = node.operator in shapes.RULES and inputs[0] is not None and inputs[0].has_rank
        is_known = is_alike or not (node.schema or has_rule)
        outputs = [y.spec for y in node.outputs] if is_known else len(node.outputs)
        identity |= {"definition": node.definition, "internal": node.internal}
        return emit(node.op_type, inputs, node.attrs, outputs, **identity)

    def _retraced(
        self, node: Node, inputs: Sequence[Tensor | None], identity: dict[str, Any]
    ) -> Node:
        if node.definition:
            function = partial(self._replay, node.definition, None)
            return control.call(node.op_type, inputs, node.attrs, function, **identity)
        functions: dict[str, control.Function] = {
            name: partial(self._replay, body, self._visit)
            for name, body in node.attrs.items()
            if isinstance(body, Body)
        }
        return control.with_bodies(node.op_type, inputs, node.attrs, functions, **identity)

    def _replay(self, body: Body, visit: Visit | None, *inputs: Tensor) -> list[Tensor]:
        return replay(body, inputs, {x: self[x] for x in body.captures}, visit, exact=self._exact)


def _alike(old: Tensor | None, new: Tensor | None) -> bool:
    """Whether inference would learn nothing from `new` that it has not from `old`."""
    if old is None or new is None or old is new:
        return old is new
    if new.data is not None or old.spec.value is not new.spec.value:
        return False
    return old.spec is new.spec or old.spec == new.spec


def replay(
    body: Body,
    inputs: Sequence[Tensor],
    captures: Mapping[Tensor, Tensor] | None = None,
    visit: Visit | None = None,
    *,
    exact: bool = False,
) -> list[Tensor]:
    """Make the nodes of `body` again, here, on other inputs and perhaps other outer tensors."""
    replace = {**(captures or {}), **dict(zip(body.inputs, inputs, strict=True))}
    return Rewriter(replace, visit, exact=exact, copy=True, since=body.since)(body.outputs)


def with_inputs(node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """The outputs of a node like `node`, which reads `inputs`."""
    return Rewriter()._remade(node, inputs).outputs


def inlined(node: Node) -> list[Tensor]:
    """The outputs of a function call, computed by the nodes of its definition."""
    assert node.definition is not None
    return replay(node.definition, [x for x in node.inputs if x is not None])
