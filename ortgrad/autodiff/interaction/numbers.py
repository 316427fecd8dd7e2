"""Indexing by the numbers of the rows, as exporters write `x[arange(rows), at]` and `x[mask]`."""

from collections.abc import Sequence
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.batching.axes import equation
from gradient_builders.core import Node, Tensor, dims
from gradient_builders.core.node import source
from gradient_builders.core.properties import is_single
from ortgrad.autodiff.interaction.flow import SHARED, Flow, RowAxis, RowNumbers, by_equation


def by_numbers(node: Node, flows: Sequence[Flow]) -> Flow | None:
    """The result of a node that makes such indices, passes them on or uses them."""
    if node.operator == "NonZero" and (rows := flows[0].rows) and flows[0].is_per_row:
        numbers = RowNumbers(rows.inner, (0, 0))
        found = Flow(RowAxis(1, 1, dims.fresh()), mixed=node, numbers=numbers)
        return found if (rows.axis, rows.outer) == (0, 1) else None
    numbered = [(position, flow.numbers) for position, flow in enumerate(flows) if flow.numbers]
    if len(numbered) != 1 or len(node.outputs) != 1 or equation(node) is None:
        return None
    ((position, numbers),) = numbered
    plain = [Flow(flow.rows) if flow.numbers else flow for flow in flows]
    if position == 1 and node.operator in ("Gather", "GatherND", "ScatterND"):
        return _picked(node, plain, numbers)
    (result,) = by_equation(node, plain) or [SHARED]
    if not result.is_per_row:
        return None
    if (column := _column_taken(node, numbers)) is None:
        return replace(result, mixed=flows[position].mixed, numbers=_moved(node, position, numbers))
    if (node.attr("axis"), column) != numbers.column:
        return result
    return replace(result, mixed=flows[0].mixed, numbers=RowNumbers(numbers.stride))


def _picked(node: Node, flows: Sequence[Flow], numbers: RowNumbers) -> Flow | None:
    """The indices must number the rows of the data."""
    (data, indices, *updates), last = flows, node.input(1).rank - 1
    if node.op_type == "Gather":
        axis = None if numbers.column else node.attr("axis") % node.input().rank
    else:
        along, index = numbers.column or (last if node.input(1).shape[-1] == 1 else None, 0)
        axis = index if along == last and not node.attr("batch_dims") else None
    if axis is None or data.rows != RowAxis(axis, 1, numbers.stride):
        return None
    if node.op_type == "ScatterND":
        is_own = updates == [indices] or _is_one_constant(node.input(2))
        return data if is_own and data.is_per_row else None
    (result,) = by_equation(node, [SHARED, indices]) or [SHARED]
    return replace(data, rows=result.rows, numbers=None) if result.rows else None


def _is_one_constant(x: Tensor) -> bool:
    x = source(x, {*traits.VIEW, "Expand"})
    return x.data is not None and is_single(x)


def _column_taken(node: Node, numbers: RowNumbers) -> int | None:
    if node.operator != "Gather" or not numbers.column or numbers.column[0] != node.attr("axis"):
        return None
    index = node.input(1).value
    return None if index is None or index.ndim or index < 0 else int(index)


def _moved(node: Node, position: int, numbers: RowNumbers) -> RowNumbers | None:
    name, (stride, column) = node.operator, numbers
    if name in ("Mul", "Add") and column is None:
        other = node.input(1 - position).spec.value
        entries = [None] if other is None else other.ravel().tolist()
        if any(isinstance(n, int | float) and n < 0 for n in entries):
            return None
        if name == "Add":  # a position past the end of its row fails when that row runs alone
            return None if stride == 1 else numbers
        if len(entries) == 1 and isinstance(factor := entries[0], int | dims.Symbol):
            return RowNumbers(dims.product([stride, factor]))
    if name == "Concat" and column is None:
        axis = node.attr("axis") % node.outputs[0].rank
        widths = dims.static([node.input(i).shape[axis] for i in range(position + 1)])
        return RowNumbers(stride, (axis, sum(widths) - 1)) if widths and widths[-1] == 1 else None
    if position or name not in traits.MOVEMENT or (found := equation(node)) is None:
        return None
    if column is None:
        return numbers
    label, labels = found[0][0][column[0]], list(found[1][0])
    is_kept = label is not None and label in labels
    return RowNumbers(stride, (labels.index(label), column[1])) if is_kept else None
