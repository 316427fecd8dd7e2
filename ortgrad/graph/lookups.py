"""Following indices back to where they come from."""

from collections.abc import Container, Iterable

from gradient_builders import traits
from gradient_builders.core import Node, Tensor
from gradient_builders.core.node import source
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.graph.validate import node_errors

_AXIS_OF_LOOKUP = {"Gather": "axis", f"{MICROSOFT}::GatherBlockQuantized": "gather_axis"}


def origin(x: Tensor, through: Container[str] = traits.COPY | traits.VIEW) -> Tensor:
    """The tensor whose values `x` holds, perhaps in another type or shape."""
    return source(x, through)


def table_sizes(nodes: Iterable[Node], *, stored_only: bool = False) -> dict[Tensor, int]:
    """For tensors of indices, the rows of the shortest table that they look up."""
    sizes: dict[Tensor, int] = {}
    for node in nodes:
        if node.operator not in _AXIS_OF_LOOKUP:
            continue
        table, indices = node.input(0), node.input(1)
        if not table.has_rank or (stored_only and table.data is None):
            continue
        with node_errors(node.op_type, node.name):
            rows = table.shape[node.attr(_AXIS_OF_LOOKUP[node.operator]) or 0]
        if isinstance(rows, int):
            ids = origin(indices)
            sizes[ids] = min(rows, sizes.get(ids, rows))
    return sizes
