"""Filling in the cache inputs of a decoder that was exported for generation."""

import logging
import re
from dataclasses import replace

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    Node,
    Rewriter,
    Size,
    Tensor,
    emitting,
    full,
    nested,
    op,
    replay,
)
from gradient_builders.core.dims import Shape
from ortgrad.graph.dialect import Outputs
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import origin

_CACHE = re.compile(r"past(_key_values?|_key|_value)?[._]\w*\d")
# What a convolution or a linear attention hands from call to call. Its size is fixed.
_STATE = re.compile(r"past\w*\.\d+\.(conv|recurrent)(_state)?$|past_(conv|recurrent)\.\d+$")
SWITCH = "use_cache_branch"  # of a file that holds the decoder both with and without its cache


def with_empty_caches(graph: Graph) -> Graph:
    """Training sees whole sequences, so nothing has come before them."""
    names = (name for name in graph.inputs if _CACHE.match(name) or _STATE.match(name))
    caches = {name: x for name in names if (x := graph.inputs[name]).has_rank}
    rest = {n: x for n, x in graph.inputs.items() if n not in caches and n != SWITCH}
    tokens = next((x for x in rest.values() if x.spec.shape), None)
    # Attention to an encoder reads nothing but its cache, unless the file can also compute it.
    needs_contents = SWITCH not in graph.inputs and any("encoder" in name for name in caches)
    if not caches or tokens is None or needs_contents:
        return graph
    filled = {}
    joins = {
        origin(x, traits.COPY): node
        for node in nested(graph.nodes)
        if node.operator == "Concat"
        for x in node.inputs
        if x is not None
    }
    with emitting(name="empty_cache"):
        for name, x in caches.items():
            is_state = _STATE.match(name)
            sizes = _state_sizes(x, tokens) if is_state else _empty_sizes(x, tokens, joins.get(x))
            if sizes is None:
                return graph
            filled[x] = full(sizes, 0, x.dtype)
        if (switch := graph.inputs.get(SWITCH)) is not None:
            filled[switch] = full([1] * len(switch.spec.shape or ()), False, switch.dtype)
    logging.getLogger("ortgrad").debug("The model's %d cache inputs are left empty.", len(caches))
    return replace(graph.rewritten(Rewriter(filled, _shorten)), inputs=rest)


def reads_leading_padding(graph: Graph) -> bool:
    """GroupQueryAttention takes a row's first tokens, as many as the mask has ones. A layer with a
    state takes no mask at all."""
    operators = {"GroupQueryAttention", "CausalConvWithState", "LinearAttention", "GatedDeltaNet"}
    return any(node.op_type in operators for node in graph.node_origins.values())


def _empty_sizes(cache: Tensor, tokens: Tensor, join: Node | None) -> list[Size] | None:
    """The last axis that is not fixed is time. One before it can only be the batch."""
    shape = cache.shape if join is None else _like_new_entries(cache, join)
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if len(free) not in (1, 2) or shape[free[-1]] == tokens.shape[0]:
        return None
    return [
        size if isinstance(size, int) else 0 if axis == free[-1] else tokens.size(0)
        for axis, size in enumerate(shape)
    ]


def _state_sizes(state: Tensor, tokens: Tensor) -> list[Size] | None:
    """A state starts as zeros. Only its batch may be open."""
    if sum(not isinstance(size, int) for size in state.shape) > 1:
        return None
    return [size if isinstance(size, int) else tokens.size(0) for size in state.shape]


def _like_new_entries(cache: Tensor, join: Node) -> Shape:
    """The cache's shape, where a size that it only names is that of what `join` appends to it."""
    shape, time = list(cache.shape), join.attr("axis") % cache.rank
    for entries in join.inputs:
        for axis, size in enumerate(() if entries is None else entries.spec.shape or ()):
            if axis != time and axis < cache.rank and isinstance(size, int):
                shape[axis] = size
    return tuple(shape)


def _shorten(node: Node, _original: Node) -> Outputs | None:
    """Leave out the branch that is not taken, and the copies that join nothing to the keys."""
    inputs = [x for x in node.inputs if x is not None]
    if node.operator == "If" and (condition := inputs[0].value) is not None:
        return replay(node.attrs["then_branch" if condition.item() else "else_branch"], ())
    if node.operator == f"{COMPOSITE}::UnlessEmpty" and 0 in (inputs[1].spec.shape or ())[2:3]:
        return [op.Identity(inputs[2])]
    if node.operator == "Concat":
        axis = node.attr("axis")
        parts = [x for x in inputs if not x.spec.shape or x.shape[axis] != 0]
        if len(parts) == 1 < len(inputs):
            return [op.Identity(parts[0])]
    return None
