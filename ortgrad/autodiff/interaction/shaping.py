"""Operators that are given a shape, in which the number of rows may stand."""

from collections.abc import Sequence
from dataclasses import replace

from gradient_builders.core import Node, Tensor, dims
from gradient_builders.core.dims import Dim
from gradient_builders.core.properties import is_single
from gradient_builders.core.values import Element
from ortgrad.autodiff.interaction.flow import SHARED, Flow, RowAxis, RowNumbers, may_be_one
from ortgrad.autodiff.interaction.sizes import ROWS, Sizes, counts_rows, exact_quotient, shape_of


def by_sizes(node: Node, flows: Sequence[Flow], sizes: Sizes) -> Flow | None:
    """The result of a node that moves the rows to another axis, or makes an axis for them."""
    if node.operator == "Range" and [sizes[x] for x in node.inputs] == [[0], [ROWS], [1]]:
        return Flow(RowAxis(0), mixed=node, numbers=RowNumbers())
    if node.operator in ("Reshape", "Flatten") and (rows := flows[0].rows):
        wanted = _new_shape(node, shape_of(node.input(), rows), sizes)
        moved = None if wanted is None else _reshaped(node.input(), rows, wanted)
        numbers = None if (kept := flows[0].numbers) is None or kept.column else kept
        return None if moved is None else replace(flows[0], rows=moved, numbers=numbers)
    if node.operator in ("Expand", "Tile", "ConstantOfShape") and node.outputs[0].has_rank:
        return _repeated(node, flows[0], sizes[node.inputs[-1]] or [])
    return None


def without_own_size(node: Node, flows: Sequence[Flow], sizes: Sizes) -> Sequence[Flow]:
    """An Expand, a Slice or a Resize may be given the size that the rows' axis already has."""
    position = {"Expand": 1, "Slice": 2, "Resize": 3}.get(node.operator, len(flows))
    if position >= len(flows) or not (rows := flows[0].rows) or not (x := node.input()).has_rank:
        return flows
    given = sizes[node.inputs[position]] or [None]
    axes: Sequence[Element] = node.attr("axes") or range(len(given))
    if node.op_type == "Expand":
        axes = range(x.rank - len(given), x.rank)
    elif node.op_type == "Slice" and len(flows) > 3 and node.inputs[3] is not None:
        axes = sizes[node.inputs[3]] or [None]
    counted = [(axis, n) for axis, n in zip(axes, given, strict=False) if counts_rows(n)]
    if [axis for axis, n in counted if _per_row(n)] != [rows.axis] or len(counted) > 1:
        return flows
    return [SHARED if i == position else flow for i, flow in enumerate(flows)]


def _repeated(node: Node, flow: Flow, sizes: list[Element]) -> Flow | None:
    """The same for each row."""
    rank = node.outputs[0].rank
    counted = [(axis, n) for axis, n in enumerate(sizes, rank - len(sizes)) if counts_rows(n)]
    if len(counted) != 1 or (factor := _per_row(counted[0][1])) is None:
        return None
    x, rows = node.input(), RowAxis(counted[0][0], 1, factor)
    if node.op_type == "ConstantOfShape":
        return Flow(rows)
    if not x.has_rank or not (flow == SHARED or (flow.is_count and is_single(x))):
        return None
    size = dims.aligned(x.shape, rank)[rows.axis]
    if node.op_type == "Tile":
        return replace(flow, rows=rows._replace(inner=dims.product([factor, size])))
    return replace(flow, rows=rows) if may_be_one(size) else None


def _new_shape(node: Node, old: list[Dim], sizes: Sizes) -> list[Element] | None:
    if node.op_type == "Flatten":
        axis = node.attr("axis")
        return [dims.product(old[:axis]), dims.product(old[axis:])] if old else None
    if (wanted := sizes[node.input(1)]) is None:
        return None
    copied = {} if node.attr("allowzero") else dict(enumerate(old))
    return [copied.get(axis) if n == 0 and copied else n for axis, n in enumerate(wanted)]


def _reshaped(x: Tensor, rows: RowAxis, wanted: list[Element]) -> RowAxis | None:
    """Where the rows lie in `x` with another shape. None, if that may spread them over two axes."""
    if x.has_rank:
        before = dims.product([*x.shape[: rows.axis], rows.outer])
        after = dims.product([rows.inner, *x.shape[rows.axis + 1 :]])
    else:
        before, after = dims.fresh() if rows.axis else rows.outer, dims.fresh()
    places = [axis for axis, n in enumerate(wanted) if counts_rows(n)]
    places = places or [axis for axis, n in enumerate(wanted) if n == -1]
    if len(places) != 1:
        return None
    (axis,), total = places, dims.product([before, after])
    others = [n for i, n in enumerate(wanted) if i != axis and n is not None]
    factor = _per_row(wanted[axis])
    if -1 in others:
        if factor is None:
            return None
        known = dims.product([factor, *(n for n in others if n != -1)])
        others[others.index(-1)] = dims.quotient(total, known)
    factor = factor or dims.quotient(total, dims.product(others))
    # What came before the rows must fill the axes before theirs, or what came after the others.
    outer = exact_quotient(before, dims.product(others[:axis]))
    if outer and (inner := exact_quotient(factor, outer)):
        return RowAxis(axis, outer, inner)
    inner = exact_quotient(after, dims.product(others[axis:]))
    if inner and (outer := exact_quotient(factor, inner)):
        return RowAxis(axis, outer, inner)
    return None


def _per_row(size: Element) -> Dim | None:
    """What the number of rows is multiplied by to give `size`."""
    factor = None if size is None else exact_quotient(size, ROWS)
    return None if counts_rows(factor) else factor
