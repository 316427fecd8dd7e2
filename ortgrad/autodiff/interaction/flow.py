"""How a tensor depends on the batch, and how an operator's equation passes that on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradient_builders import traits
from gradient_builders.batching.axes import equation
from gradient_builders.core import Node, Tensor, dims
from gradient_builders.core.dims import Dim
from gradient_builders.core.properties import is_single

_SUMS = "Add", "Sub", "Sum", "Mean"


class RowAxis(NamedTuple):
    """An axis that is [outer, rows, inner], flattened."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


class RowNumbers(NamedTuple):
    """Indices that are `stride` times their row's number, plus a position within that row."""

    stride: Dim = 1
    column: tuple[int, int] | None = None  # an axis and an index, if only those entries are


@dataclass(frozen=True)
class Flow:
    """What is known of one tensor.

    Attributes:
        pooled: Where the rows were summed or counted, if the tensor is such a total or is scaled
            by one. Only a loss may be.
        has_gradient: Whether what is pooled depends on a parameter, as a count of labels does not.
        mixed: Where the rows interacted in any other way. `rows` then tells only of the shape.
        numbers: What excuses `mixed`, if the tensor only picks from its own rows of another.
    """

    rows: RowAxis | None = None
    pooled: Node | None = None
    has_gradient: bool = False
    mixed: Node | None = None
    numbers: RowNumbers | None = None

    @property
    def is_count(self) -> bool:
        return bool(self.pooled) and not (self.rows or self.has_gradient or self.mixed)

    @property
    def is_per_row(self) -> bool:
        return bool(self.rows) and not (self.pooled or self.mixed)


SHARED = Flow()
"""The same for every batch."""


def first(causes: Iterable[Node | None]) -> Node | None:
    return next(filter(None, causes), None)


def by_equation(node: Node, flows: Sequence[Flow]) -> list[Flow] | None:
    """None, unless all inputs have their rows along one label of the operator's equation."""
    found = equation(node)
    placed = [(position, flow.rows) for position, flow in enumerate(flows) if flow.rows]
    if found is None or not placed or any(flow.mixed and not flow.rows for flow in flows):
        return None
    inputs = [*map(list, found[0]), *[[]] * len(flows)]
    position, rows = min(placed, key=lambda pair: dims.is_vague(pair[1].inner))
    if (label := dict(enumerate(inputs[position])).get(rows.axis)) is None:
        return None
    for x, flow, labels in zip(node.inputs, flows, inputs, strict=False):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if x is not None and not _lines_up(node, x, flow.rows, axes, rows):
            return None
    mixed, pooled = first(f.mixed for f in flows), first(f.pooled for f in flows)
    if pooled and not stays_a_sum(node, flows):
        if node.operator not in traits.ELEMENTWISE:
            return None
        mixed = mixed or pooled
    return [
        Flow(rows._replace(axis=labels.index(label)), pooled, mixed=mixed)
        if label in labels
        else Flow(None, pooled or node, mixed=mixed)
        for labels in map(list, found[1][: len(node.outputs)])
    ]


def _lines_up(node: Node, x: Tensor, own: RowAxis | None, axes: list[int], rows: RowAxis) -> bool:
    """Whether an input, with the rows' label at `axes`, has the same rows or is broadcast."""
    # These do not broadcast, and their indices may be shorter than the data.
    is_exact = node.op_type in ("GatherElements", "ScatterElements")
    if own is None:
        return not axes or (not is_exact and all(may_be_one(x.shape[axis]) for axis in axes))
    is_alike = own.outer == rows.outer and (own.inner == rows.inner or not is_exact)
    return is_alike and axes == [own.axis]


def stays_a_sum(node: Node, flows: Sequence[Flow]) -> bool:
    """Whether `node` makes a weighted sum of the rows' own results of inputs that are pooled."""
    has_rows = any(flow.rows for flow in flows)
    given = {position: flow for position, flow in enumerate(flows) if flow != SHARED}
    if node.operator in ("Mul", "Div"):
        weighted = [
            position
            for position, flow in given.items()
            if flow.pooled
            and not (flow.is_count and (is_single(node.input(position)) or not has_rows))
        ]
        is_linear = weighted in ([], [0]) or (weighted == [1] and node.operator == "Mul")
        return is_linear and all(bool(flows[position].rows) == has_rows for position in weighted)
    if not all(bool(flow.rows) == has_rows for flow in given.values()):
        return False
    if node.operator in _SUMS:
        return all(flow.pooled for flow in given.values())
    return node.operator in traits.LINEAR or node.operator == "Neg"


def may_be_one(size: Dim) -> bool:
    """A size that does not follow the batch's, and is broadcast against it, can be nothing else."""
    return size == 1 or dims.is_vague(size)
