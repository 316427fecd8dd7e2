"""A set of nodes that runs as one loop nest, and what may join it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gradient_builders.core import Node, Tensor, dims
from gradient_builders.core.dims import Shape
from ortgrad.compiler.fusion.operators import REDUCTIONS, VARIANCE, operands
from ortgrad.compiler.reductions import reduced_axes

_MOST_NODES = 96  # a larger group runs out of registers, and is slow to compile


@dataclass(eq=False)
class Group:
    """Nodes that loop over one shape. A node that cannot be fused is a group with no shape.

    Attributes:
        row_rank: How many trailing axes its row reductions cover. A node gives a value for each
            element, one for each such row, or one of `sums`.
        sums: Reductions over other axes, the same for all. They are complete only at the end.
    """

    position: int
    shape: Shape | None
    nodes: list[Node] = field(default_factory=list)
    row_rank: int = 0
    sums: set[Node] = field(default_factory=set)
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        own = {y for node in self.nodes for y in node.outputs}
        read = (x for node in self.nodes for x in self._reads(node))
        return [x for x in dict.fromkeys(read) if x is not None and x not in own]

    def _reads(self, node: Node) -> Sequence[Tensor | None]:
        return node.operands if self.shape is None else operands(node)

    def row_rank_with(self, node: Node) -> int | None:
        """What it would be if `node` joined, or None if it cannot."""
        if self.shape is None or len(self.nodes) >= _MOST_NODES:
            return None
        needed: int | None = 0
        if node.operator in REDUCTIONS:
            fits = node.input().shape == self.shape and node.attr("keepdims")
            needed = reduced_row_rank(node) if fits else None
        elif node.outputs[0].shape != self.shape:
            needed = _row_rank_of(node.outputs[0].shape, self.shape)
        return None if needed is None else self._agreed(needed, [node])

    def has_room_for(self, nodes: Sequence[Node]) -> bool:
        """For elementwise nodes of its own shape."""
        return len(self.nodes) + len(nodes) <= _MOST_NODES and self._agreed(0, nodes) is not None

    def row_rank_merged(self, other: "Group") -> int | None:
        if self.shape != other.shape or len({*self.nodes, *other.nodes}) > _MOST_NODES:
            return None
        if not {node.outputs[0] for node in self.sums}.isdisjoint(other.inputs):
            return None
        if len({tuple(reduced_axes(node) or ()) for node in (*self.sums, *other.sums)}) > 1:
            return None
        return self._agreed(other.row_rank, other.nodes, other.sums)

    def _agreed(self, rank: int, more: Sequence[Node], sums: Collection[Node] = ()) -> int | None:
        if rank and self.row_rank and rank != self.row_rank:
            return None
        rank = rank or self.row_rank
        if rank and any(node.operator == VARIANCE for node in (*self.sums, *sums)):
            return None  # it takes one term in each turn, so a thread must keep to its columns
        assert self.shape is not None
        axes = [axis for axis in range(-rank, 0) if self.shape[axis] != 1]
        if len(axes) < 2:
            return rank
        # Several axes make one row only if everything runs along all of them, or along none.
        for x in (x for node in (*self.nodes, *more) for x in operands(node)):
            sizes = [dims.aligned(x.shape, len(self.shape))[axis] for axis in axes]
            if sizes not in ([self.shape[axis] for axis in axes], [1] * len(axes)):
                return None
        summed = (
            {axis - len(self.shape) for axis in reduced_axes(n) or ()} for n in (*self.sums, *sums)
        )
        return rank if all(s.issuperset(axes) or s.isdisjoint(axes) for s in summed) else None


def reduced_row_rank(node: Node) -> int | None:
    """How many trailing axes a reduction covers, if it covers no others and leaves several rows."""
    shape, axes = node.input().shape, reduced_axes(node) or ()
    return _row_rank_of(tuple(1 if i in axes else n for i, n in enumerate(shape)), shape)


def _row_rank_of(shape: Shape, whole: Shape) -> int | None:
    """For a tensor with one value for each row of `whole`, how many axes a row has."""
    if len(shape) != len(whole) or shape == whole or all(n == 1 for n in shape):
        return None
    outer = max(axis for axis, n in enumerate(shape) if n != 1) + 1
    return len(whole) - outer if shape[:outer] == whole[:outer] else None
