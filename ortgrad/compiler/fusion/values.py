"""The tensors of a loop nest as variables: their names, and when each is known.

Tensors are known by their positions and operators by a table, so no text from a model gets into
the code. A row is passed over once for each reduction that waits for another.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gradient_builders.core import DataType, Node, Tensor
from ortgrad.compiler.fusion.nest import Nest
from ortgrad.compiler.fusion.operators import FLOATS, REDUCTIONS, operands, spelling


class Type(NamedTuple):
    element: str  # in memory
    value: str  # in registers


TYPES = {
    DataType.INT32: Type("int32_t", "ints"),
    DataType.BOOL: Type("int8_t", "bools"),
    **{dtype: Type(name, "floats") for dtype, name in FLOATS.items()},
}


class Values:
    """
    Attributes:
        places: Of the inputs and outputs, among the kernel's operands.
        names: Of all tensors, in an order in which they can be computed.
        stages: The first pass in which each tensor is known.
        constant: The tensors that are the same all along a row.
    """

    def __init__(self, nest: Nest) -> None:
        self.nest, self.group = nest, nest.group
        self.places = {x: i for i, x in enumerate(nest.operands)}
        self.names = {x: f"x{i}" for i, x in enumerate(nest.group.inputs)}
        self.stages = dict.fromkeys(self.names, 0)
        self.constant = {x for x in self.names if x not in nest.inputs or nest.step(x) == 0}
        self.reductions: list[Node] = []
        for i, node in enumerate(nest.group.nodes):
            y, reduces = node.outputs[0], node.operator in REDUCTIONS
            self.names[y] = f"t{i}"
            self.stages[y] = max(self.stages[x] for x in operands(node)) + reduces
            if reduces or self.constant.issuperset(operands(node)):
                self.constant.add(y)
            if reduces:
                self.reductions.append(node)

    @property
    def passes(self) -> range:
        return range(max(self.stages.values()) + 1)

    def constants_of(self, stage: int) -> list[Tensor]:
        return [x for x in self.names if x in self.constant and self.stages[x] == stage]

    def reduced_in(self, stage: int) -> list[Node]:
        return [node for node in self.reductions if self.stages[node.input()] == stage]

    def stored_in(self, stage: int) -> list[Tensor]:
        """The outputs that this pass writes along the row."""
        stored = (y for y in self.group.outputs if y.node not in self.reductions)
        along = (y for y in stored if self.nest.step(y) or y not in self.constant)
        return [y for y in along if self.stages[y] == stage]

    def needed_for(self, wanted: Iterable[Tensor], known: Collection[Tensor] = ()) -> list[Tensor]:
        """What has to be read or computed along the row, in order."""
        given = self.constant.union(known)
        needed = set(wanted) - given
        for node in reversed(self.group.nodes):
            if node.outputs[0] in needed:
                needed |= set(operands(node)) - given
        return [x for x in self.names if x in needed]


def formula(y: Tensor, name_of: Callable[[Tensor], str]) -> str:
    """Of an elementwise node's result, before it is rounded to half precision."""
    assert y.node is not None
    return str(spelling(y.node)).format(*map(name_of, operands(y.node)))


def number(x: Tensor) -> str:
    assert x.data is not None
    value = x.data.numpy().item()
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{value!r}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
