"""Computing a tensor again in a group that reads it, where that moves fewer bytes.

On a GPU a loop costs what it reads and writes. So a ReLU's mask is made again from the input of the
BatchNorm before it, which the backward pass reads anyway, and a float32 tensor is made again from
its sources in half precision.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from gradient_builders.core import Node, Tensor, dims
from ortgrad.compiler.fusion.groups import Group
from ortgrad.compiler.fusion.operators import REDUCTIONS, operands

_LONGEST_CHAIN = 12  # of nodes; more arithmetic would no longer hide behind memory


class _Recipe(NamedTuple):
    nodes: frozenset[Node] = frozenset()
    sources: frozenset[Tensor] = frozenset()  # the large tensors that it adds to a group's inputs

    @property
    def bytes(self) -> float:
        """For each element."""
        return sum(x.dtype.itemsize for x in self.sources)


def with_less_traffic(
    groups: Sequence[Group], nodes: Sequence[Node], outputs: Collection[Tensor]
) -> list[Group]:
    """No group reads more than before, so about as much memory is in use."""
    fused = {node for group in groups if group.shape for node in group.nodes}
    elementwise = {node for node in fused if node.operator not in REDUCTIONS}
    readers: defaultdict[Tensor, set[Group]] = defaultdict(set)
    for group in groups:
        for x in group.inputs:
            readers[x].add(group)
    for node in reversed(nodes):
        if node not in elementwise or (y := node.outputs[0]).rank < 2:
            continue
        recipes = {
            group: recipe
            for group in readers[y]
            if (recipe := _cheapest(node, group, elementwise, readers))
            and recipe.bytes <= y.dtype.itemsize
            and group.has_room_for([*recipe.nodes])
        }
        saves_store = len(recipes) == len(readers[y]) and y not in outputs
        for group, recipe in recipes.items():
            if saves_store or recipe.bytes < y.dtype.itemsize:
                group.nodes += recipe.nodes
                readers[y].remove(group)
                for x in group.inputs:
                    readers[x].add(group)
    return _without_unread(groups, nodes, outputs)


def _cheapest(
    last: Node, group: Group, elementwise: Collection[Node], stored: dict[Tensor, set[Group]]
) -> _Recipe | None:
    """How `group` can compute the result of `last`. Of equal ways, that which computes least."""
    at_hand = {*group.inputs, *(node.outputs[0] for node in group.nodes)}

    def computed(node: Node, depth: int) -> _Recipe | None:
        if node not in elementwise or node.outputs[0].shape != group.shape or not depth:
            return None
        parts = [found for x in operands(node) if (found := obtained(x, depth - 1))]
        if len(parts) < len(operands(node)):
            return None
        nodes, sources = (frozenset().union(*sets) for sets in zip(*parts, strict=True))
        return _Recipe(nodes | {node}, sources)

    @cache
    def obtained(x: Tensor, depth: int) -> _Recipe | None:
        if x in at_hand or _is_broadcast(x, last.outputs[0]):
            return _Recipe()
        if not x.node:
            return None  # an update may overwrite an input of the graph in place
        ways = [_Recipe(sources=frozenset([x])) if stored.get(x) else None, computed(x.node, depth)]
        return min(filter(None, ways), key=lambda way: way.bytes, default=None)

    return computed(last, _LONGEST_CHAIN)


def _is_broadcast(x: Tensor, y: Tensor) -> bool:
    return any(n == 1 != m for n, m in zip(dims.aligned(x.shape, y.rank), y.shape, strict=True))


def _without_unread(
    groups: Sequence[Group], nodes: Sequence[Node], outputs: Collection[Tensor]
) -> list[Group]:
    """A tensor that other groups read is stored by the first that has it."""
    order = {node: position for position, node in enumerate(nodes)}
    makers = {node: group for group in reversed(groups) for node in group.nodes}
    wanted = set(outputs)
    for group in reversed(groups):
        if group.shape is not None:
            needed: set[Tensor] = set()
            kept = []
            for node in sorted(group.nodes, key=order.__getitem__, reverse=True):
                if (y := node.outputs[0]) in needed or (y in wanted and makers[node] is group):
                    kept.append(node)
                    needed.update(operands(node))
            group.nodes = kept
            group.sums.intersection_update(kept)
        wanted.update(group.inputs)
    return [group for group in groups if group.nodes]
