"""Reading a reduction's axes."""

from gradient_builders.core import Node


def reduced_axes(node: Node) -> list[int] | None:
    """In order, if they are known."""
    x, given = node.input(), node.optional(1)
    if not x.has_rank or (given is not None and given.value is None):
        return None
    listed = [] if given is None or given.value is None else given.value.ravel().tolist()
    if not listed:
        return [] if node.attr("noop_with_empty_axes") else list(range(x.rank))
    return sorted({axis % x.rank for axis in listed}) if x.rank else None
