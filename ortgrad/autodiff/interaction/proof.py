"""The walk through a graph, its subgraphs and the definitions of its nodes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import Body, Node, Tensor, topological
from gradient_builders.core.node import now
from gradient_builders.core.registry import rewrites_of
from gradient_builders.core.rewrite import inlined
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.interaction.flow import SHARED, Flow, by_equation, first, stays_a_sum
from ortgrad.autodiff.interaction.numbers import by_numbers
from ortgrad.autodiff.interaction.shaping import by_sizes, without_own_size
from ortgrad.autodiff.interaction.sizes import Sizes
from ortgrad.graph.dialect import Outputs, apply_lowerings
from ortgrad.graph.translate import expand_schema_function

_COPIES = traits.COPY | {"CastLike", "Optional", "OptionalGetElement"}
_SEQUENCES = "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt"


class Proof:
    def __init__(self, flows: dict[Tensor, Flow], parameters: Iterable[Tensor]) -> None:
        self._flows, self._sizes = flows, Sizes()
        self._learned: set[Tensor | None] = set(parameters)  # and what is computed from them

    def __getitem__(self, x: Tensor | None) -> Flow:
        return SHARED if x is None else self._flows.get(x, SHARED)

    def run(self, nodes: Iterable[Node], outputs: Iterable[Tensor | None]) -> list[Flow]:
        for node in nodes:
            read = node.inputs[:1] if node.operator == "CastLike" else node.operands
            if node.operator not in traits.SHAPE_ONLY and not self._learned.isdisjoint(read):
                self._learned.update(node.outputs)
            if any(self[x] != SHARED for x in read):
                self._bind(node.outputs, self._visit(node) or self._mixed(node))
            elif any(x in self._sizes for x in read):
                self._sizes.follow(node)
        return [self[y] for y in outputs]

    def _bind(self, tensors: Iterable[Tensor], flows: Iterable[Flow]) -> None:
        for x, flow in zip(tensors, flows, strict=False):
            self._flows[x] = replace(flow, has_gradient=bool(flow.pooled) and x in self._learned)
            if flow != SHARED:
                self._sizes.hide(x)

    def _mixed(self, node: Node) -> list[Flow]:
        flows = [self[x] for x in node.operands]
        causes = [*(flow.mixed for flow in flows), *(flow.pooled for flow in flows), node]
        return [Flow(mixed=first(causes))] * len(node.outputs)

    def _visit(self, node: Node) -> Sequence[Flow] | None:
        flows = without_own_size(node, [self[x] for x in node.inputs], self._sizes)
        if node.bodies:
            return self._branches(node) if node.op_type == "If" else self._loop(node, flows)
        if node.operator in traits.SHAPE_ONLY:
            return self._measured(node, flows[0])
        if node.operator in _SEQUENCES:
            return _elements(node, flows)
        if _keeps_layout(node, flows):
            return flows[:1]
        if found := by_sizes(node, flows, self._sizes) or by_numbers(node, flows):
            return [found]
        return self._of_totals(node, flows) or by_equation(node, flows) or self._by_parts(node)

    def _measured(self, node: Node, flow: Flow) -> list[Flow] | None:
        if node.op_type == "SequenceLength":
            return [SHARED] if flow.rows else None
        if not self._sizes.measure(node, flow.rows):
            return [SHARED]
        return [Flow(pooled=node)] if flow.rows or not flow.mixed else None

    def _of_totals(self, node: Node, flows: Sequence[Flow]) -> list[Flow] | None:
        """Where no input has rows any longer."""
        if any(flow.rows or flow.mixed for flow in flows) or node.captures:
            return None
        if any(flow.has_gradient for flow in flows):
            if not stays_a_sum(node, flows):
                return None
        elif not self._sizes.compute(node):
            return [SHARED] * len(node.outputs)
        return [Flow(pooled=first(flow.pooled for flow in flows))] * len(node.outputs)

    def _by_parts(self, node: Node) -> list[Flow] | None:
        start = now()
        if (outputs := _decomposed(node)) is None:
            return None
        flows = self.run(topological(outputs, since=start), outputs)
        return [replace(flow, mixed=node) if _is_new(flow.mixed, start) else flow for flow in flows]

    def _branches(self, node: Node) -> list[Flow] | None:
        """All rows must take the same branch, and both must leave them along the same axis."""
        if self[node.input()] != SHARED:
            return None
        then, otherwise = (self._inside(node, body, []) for body in node.bodies)
        return [
            Flow(a.rows, a.pooled or b.pooled, mixed=a.mixed or b.mixed)
            if a.rows == b.rows
            else Flow(mixed=a.mixed or b.mixed or node)
            for a, b in zip(then, otherwise, strict=True)
        ]

    def _loop(self, node: Node, flows: Sequence[Flow]) -> list[Flow] | None:
        """All rows must make the same trips, and each trip must leave the state as it found it."""
        (body,), given = node.bodies, [*flows, SHARED, SHARED]
        if node.op_type == "Loop" and given[:2] == [SHARED, SHARED]:
            state = range(1, len(body.inputs))  # it begins with the condition
        elif node.op_type == "Scan":
            state = range(len(flows) - node.attr("num_scan_inputs"))
            axes = node.attr("scan_input_axes") or [0] * len(flows)
            for i, axis in zip(range(len(state), len(flows)), axes, strict=False):
                given[i] = _sliced(node, node.input(i), flows[i], axis)
        else:
            return None
        results = self._inside(node, body, given)
        if empty := [i for i, x in enumerate(node.inputs) if x is not None and x.spec.empty]:
            given = [results[state.index(i)] if i in empty else x for i, x in enumerate(given)]
            results = self._inside(node, body, given)
        carried, slices = results[: len(state)], results[len(state) :]
        if carried != [given[i] for i in state]:
            return [Flow(mixed=first([*(flow.mixed for flow in carried), node]))] * len(
                node.outputs
            )
        axes = node.attr("scan_output_axes") or [0] * len(slices)
        return [*carried[state.start :], *map(_stacked, body.outputs[len(state) :], slices, axes)]

    def _inside(self, node: Node, body: Body, flows: Sequence[Flow]) -> list[Flow]:
        if not self._learned.isdisjoint(node.operands):
            self._learned.update(body.inputs)
        for y in (y for inner in body.nodes for y in inner.outputs):  # of an earlier pass
            self._flows.pop(y, None)
            self._sizes.discard(y)
        self._bind(body.inputs, flows)
        return self.run(body.nodes, body.outputs)


def _keeps_layout(node: Node, flows: Sequence[Flow]) -> bool:
    """Whether the only output is like the first input. This holds also where ranks are unknown."""
    name, own, others = node.operator, flows[0] if flows else SHARED, node.inputs[1:]
    if own.rows is None or len(node.outputs) > 1:
        return False
    if name in _COPIES or name == "Split":
        return True
    if name == "Squeeze" and not others:
        return own.rows.axis == 0 and not own.numbers
    are_scalars = all(x is None or x.spec.shape == () for x in others)
    is_alone = are_scalars and all(flow == SHARED for flow in flows[1:])
    return name in traits.ELEMENTWISE and own.is_per_row and is_alone


def _elements(node: Node, flows: Sequence[Flow]) -> list[Flow] | None:
    """A sequence has the flow that all its elements have."""
    count = {"SequenceConstruct": len(flows), "SequenceInsert": 2}.get(node.op_type, 1)
    held = {flows[i] for i in range(count) if not node.input(i).spec.empty}
    return [*held] if len(held) == 1 and all(flow == SHARED for flow in flows[count:]) else None


def _sliced(node: Node, x: Tensor, flow: Flow, axis: int) -> Flow:
    if flow == SHARED:
        return flow
    if flow.rows is None or not x.has_rank or axis % x.rank == flow.rows.axis:
        return Flow(mixed=flow.mixed or node)
    rows = flow.rows._replace(axis=flow.rows.axis - (axis % x.rank < flow.rows.axis))
    return replace(flow, rows=rows, numbers=None)


def _stacked(y: Tensor, flow: Flow, axis: int) -> Flow:
    if flow.rows is None:
        return flow
    moves = (axis + y.rank + 1 if axis < 0 else axis) <= flow.rows.axis
    return replace(flow, rows=flow.rows._replace(axis=flow.rows.axis + moves), numbers=None)


def _is_new(node: Node | None, start: int) -> bool:
    return node is not None and node.serial > start


def _decomposed(node: Node) -> Outputs | None:
    if node.definition:
        return inlined(node)
    with suppress(OrtgradError):
        return apply_lowerings(node, rewrites_of(node)) or expand_schema_function(node)
    return None
