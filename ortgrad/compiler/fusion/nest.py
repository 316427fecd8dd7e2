"""How the operands of a group lie along its loops. c/loops.c reads the result."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gradient_builders.core import Node, Tensor, dims
from gradient_builders.core.dims import Dim, Shape
from ortgrad.compiler.fusion.groups import Group
from ortgrad.compiler.fusion.operators import MAX_RANK, REDUCTIONS, SUMS
from ortgrad.compiler.kernels import Arguments
from ortgrad.compiler.reductions import reduced_axes


class Axis(NamedTuple):
    loop: int  # -1 for an axis of which one element is read
    size: Dim  # of the part that is read
    start: int | None = None  # None is the whole axis


@dataclass(frozen=True)
class View:
    """An input, as a part of a stored tensor. Reading that part in place saves a copy."""

    base: Tensor
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, x: Tensor, rank: int) -> Self:
        loops = enumerate(x.shape, rank - x.rank)
        return cls(x, tuple(Axis(-1 if size == 1 else loop, size) for loop, size in loops))

    def size_along(self, loop: int) -> Dim:
        return next((axis.size for axis in self.axes if axis.loop == loop), 1)

    def step(self, shape: Shape, row_rank: int) -> int | None:
        """Along a row: 1 or 0 elements, -1 if only the run will tell, and None if it is uneven."""
        loops = [loop for loop in range(len(shape) - row_rank, len(shape)) if shape[loop] != 1]
        sizes = [self.size_along(loop) for loop in loops]
        if all(size == 1 for size in sizes):
            return 0
        inner = [a for a, size in zip(self.axes, self.base.shape, strict=True) if size != 1]
        # Along a loop of one turn, even a size that is not known must be 1.
        inner = [a for a in inner if a.loop < 0 or shape[a.loop] != 1][-len(loops) :]
        if [axis.loop for axis in inner] != loops or any(a.start is not None for a in inner[1:]):
            return None
        if sizes == [shape[loop] for loop in loops]:
            return 1
        return -1 if len(loops) == 1 else None

    def source(self) -> "View | None":
        """The same elements, in the tensor from which a node has moved them to `base`."""
        node = self.base.node
        if node is None or node.domain or not node.inputs or not node.input().has_rank:
            return None
        x = node.input()
        if x.rank > MAX_RANK:
            return None
        if node.op_type == "Transpose":
            order = node.attr("perm") or range(x.rank - 1, -1, -1)
            return View(x, tuple(self.axes[list(order).index(i)] for i in range(x.rank)))
        if node.op_type == "Expand" and all(axis.start is None for axis in self.axes):
            pairs = list(zip(self.axes[len(self.axes) - x.rank :], x.shape, strict=True))
            return View(x, tuple(Axis(-1 if n == 1 else axis.loop, n) for axis, n in pairs))
        if (starts := _starts(node, self.base)) is not None:
            axes = list(self.axes)
            for i, start in starts.items():
                axes[i] = axes[i]._replace(start=start + (axes[i].start or 0))
            return View(x, tuple(axes))
        return None


@dataclass(frozen=True)
class Nest:
    """A group's loops. The last `row_rank` are merged into the row that vectors run along."""

    group: Group
    shape: Shape
    row_rank: int
    inputs: dict[Tensor, View]  # all but the numbers that are written into the code

    @classmethod
    def of(cls, group: Group) -> Self:
        assert group.shape is not None
        shape, rank = group.shape, len(group.shape)
        views = {x: View.of(x, rank) for x in group.inputs if not is_number(x)}
        least = next((n for n in range(1, rank + 1) if shape[-n] != 1), 0)
        nest = cls(group, shape, group.row_rank or least, views)
        for x, view in views.items():
            while (deeper := view.source()) is not None:
                trial = replace(nest, inputs={**nest.inputs, x: (view := deeper)})
                if trial._is_even() and trial._covers(nest):
                    nest = trial
        while not group.row_rank and nest.row_rank < rank:
            if not (longer := replace(nest, row_rank=nest.row_rank + 1))._is_even():
                break
            nest = longer
        assert nest._is_even()
        return nest

    def step(self, x: Tensor) -> int | None:
        """Of an input or an output, as `View.step` gives it."""
        if x in self.inputs:
            return self.inputs[x].step(self.shape, self.row_rank)
        row = [
            n for n in range(len(self.shape) - self.row_rank, len(self.shape)) if self.shape[n] != 1
        ]
        varying = self._varying(x).intersection(row)
        return 0 if not varying else 1 if len(varying) == len(row) else None

    @property
    def operands(self) -> list[Tensor]:
        return [*self.inputs, *self.group.outputs]

    def is_same_in_all_rows(self, x: Tensor) -> bool:
        """Of an input."""
        outer = (n for n in range(len(self.shape) - self.row_rank) if self.shape[n] != 1)
        return all(self.inputs[x].size_along(loop) == 1 for loop in outer)

    def arguments(self, tiling: Arguments | None = None) -> Arguments:
        views = [*map(self._input, self.inputs.values()), *map(self._output, self.group.outputs)]
        steps = map(self.step, self.operands)
        return {
            "loops": len(self.shape),
            "row_loops": self.row_rank,
            "has_whole_rows": bool(self.group.row_rank),
            "output_count": len(self.group.outputs),
            "tiling": tiling,
            "views": [{**v, "runs_along_row": bool(n)} for v, n in zip(views, steps, strict=True)],
        }

    def _input(self, view: View) -> Arguments:
        axes = [self._axis(axis) for axis in view.axes]
        return {"type": view.base.dtype, "kind": None, "rank": len(axes), "axes": axes}

    def _output(self, y: Tensor) -> Arguments:
        assert y.node is not None
        kind = SUMS[y.node.operator] if y.node in self.group.sums else "STORE"
        dropped = () if y.rank == len(self.shape) else reduced_axes(y.node) or ()
        loops, varying = [n for n in range(len(self.shape)) if n not in dropped], self._varying(y)
        axes = [self._axis(Axis(loop if loop in varying else -1, 1)) for loop in loops]
        return {"type": y.dtype, "kind": kind, "rank": len(axes), "axes": axes}

    def _axis(self, axis: Axis) -> Arguments:
        loop, size, start = axis
        may_broadcast = loop >= 0 and size != self.shape[loop]
        size = size if start is not None and isinstance(size, int) else -1
        return {"loop": loop, "may_broadcast": may_broadcast, "start": start or 0, "size": size}

    def _varying(self, y: Tensor) -> set[int]:
        assert y.node is not None
        loops = set(range(len(self.shape)))
        if y.node.operator in REDUCTIONS:
            return loops.difference(reduced_axes(y.node) or ())
        return {loop for loop in loops if y.shape[loop] == self.shape[loop]}

    def _is_even(self) -> bool:
        return all(self.step(x) is not None for x in self.operands)

    def _covers(self, other: "Nest") -> bool:
        """Whether the inputs still tell how long each loop is, as those of `other` do."""
        for loop, extent in enumerate(self.shape):
            ours, theirs = ({v.size_along(loop) for v in n.inputs.values()} for n in (self, other))
            if extent != 1 and extent not in ours and not ours >= theirs - {1}:
                return False
        return True


def is_number(x: Tensor) -> bool:
    return x.is_literal and dims.product(x.shape) == 1


def _starts(node: Node, part: Tensor) -> dict[int, int] | None:
    """Where a part of fixed size begins along each axis that a Slice or a Split cuts."""
    whole = node.input().shape
    if node.op_type == "Split":
        axis = node.attr("axis") % len(whole)
        sizes = dims.static([y.shape[axis] for y in node.outputs if y.has_rank])
        if sizes is None or len(sizes) < len(node.outputs):
            return None
        return {axis: sum(sizes[: node.outputs.index(part)])}
    if node.op_type != "Slice" or any(x is not None and x.value is None for x in node.inputs[1:]):
        return None
    firsts, _, axes, steps = (
        None if x is None or x.value is None else x.value.tolist()
        for x in (*node.inputs, None, None)[1:5]
    )
    starts = {}
    for first, axis in zip(firsts or (), axes or range(len(whole)), strict=False):
        size = whole[axis]
        if not isinstance(size, int) or not isinstance(part.shape[axis], int):
            return None
        starts[axis % len(whole)] = slice(first, None).indices(size)[0]
    return starts if set(steps or [1]) == {1} else None
