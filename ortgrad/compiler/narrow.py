"""Computing only the position that is read, as when a classifier takes the first token.

The layers before such a Gather work on each position alone, back to the last attention. For every
other position their results are dropped and their gradients are zero.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradient_builders import traits
from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Node, Rewriter, Tensor, emitting, op, topological
from gradient_builders.core.ops import emit
from ortgrad.graph.graph import Graph


class _Position(NamedTuple):
    axis: int  # from the end, which broadcasting keeps
    at: int


def narrowed(outputs: Sequence[Tensor], rules: RuleBook) -> list[Tensor]:
    """The same values, with each Gather of one position moved as early as it can go."""
    plan = _plan(outputs, rules)
    narrow: dict[Tensor, Tensor] = {}  # with 1 along the axis

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        if original.operator == "Gather" and original.input() in narrow:
            source = original.input()
            assert source.node is not None
            return [narrow[source].squeeze(plan[source.node][0].axis)]
        if original in plan:
            position, cut = plan[original]
            inputs = list(node.inputs)
            for i in cut:
                if (part := narrow.get(original.input(i))) is None:
                    with emitting(name=node.name, internal=True):
                        part = op.Gather(node.input(i), [position.at], axis=position.axis)
                inputs[i] = part
            with emitting(internal=node.internal):
                identity = {"domain": node.domain, "version": node.version, "name": node.name}
                made = emit(node.op_type, inputs, node.attrs, **identity)  # type: ignore[arg-type]
            narrow[original.outputs[0]] = made.outputs[0]
        return None

    return Rewriter(visit=visit, exact=True)(outputs) if plan else list(outputs)


def narrowed_graph(graph: Graph, rules: RuleBook, keep: Iterable[str] = ()) -> Graph:
    """Of the inner tensors only those in `keep` stay whole, and so keep their names."""
    kept = set(keep)
    named = {name: x for name, x in graph.tensors.items() if name in kept or x.node is None}
    return replace(graph, tensors=named).rewritten(lambda ys: narrowed(list(ys), rules))


def _plan(outputs: Sequence[Tensor], rules: RuleBook) -> dict[Node, tuple[_Position, list[int]]]:
    """The nodes of which all readers want one position, and their inputs that have that axis."""
    nodes = topological(outputs)
    reads = Counter([*outputs, *(x for node in nodes for x in node.operands)])
    wanted: defaultdict[Tensor, Counter[_Position]] = defaultdict(Counter)
    plan = {}
    for node in reversed(nodes):
        y = node.outputs[0]
        if rules.users_rule(node) or any(reads[other] for other in node.outputs[1:]):
            continue
        if position := _gathered(node):
            wanted[node.input()][position] += 1
        for position, count in wanted[y].items():
            if count == reads[y] and (cut := _inputs_along(node, position.axis)):
                plan[node] = position, cut
                for i in cut:
                    wanted[node.input(i)][position] += 1
    return plan


def _gathered(node: Node) -> _Position | None:
    if node.operator != "Gather" or not node.input().spec.shape:
        return None
    index, rank = node.input(1).value, node.input().rank
    if index is None or index.ndim:
        return None
    return _Position(node.attr("axis") % rank - rank, int(index))


def _inputs_along(node: Node, axis: int) -> list[int] | None:
    """None unless the node treats each position of the axis alone, and shapes prove it."""
    is_packed = node.op_type == "MatMulNBits"  # whose optional inputs are all the weight's
    inputs = [x for x in node.inputs if x is not None]
    if (len(inputs) < len(node.inputs) and not is_packed) or not all(x.has_rank for x in inputs):
        return None
    if is_packed or (node.operator == "MatMul" and inputs[1].rank == 2):
        inputs, mixed = inputs[:1], [-1]
    elif node.operator == "LayerNormalization":
        mixed = list(range(node.attr("axis") % inputs[0].rank, inputs[0].rank))
    elif node.operator == "ReduceMean" and node.attr("keepdims") and len(inputs) == 2:
        inputs, mixed = inputs[:1], [] if inputs[1].value is None else list(inputs[1].value)
        if not mixed:
            return None
    elif node.operator in traits.ELEMENTWISE:
        mixed = []
    else:
        return None
    y = node.outputs[0]
    if not all(x.is_float for x in inputs):
        return None  # the gradient of a quantized model needs each Cast next to its integers
    if any((other - axis) % y.rank == 0 for other in mixed):
        return None
    sizes = [x.shape[axis] if x.rank >= -axis else 1 for x in inputs]
    if any(size not in (1, y.shape[axis]) for size in sizes):
        return None
    return [i for i, size in enumerate(sizes) if size != 1]
