"""Giving back every token's logits to a language model that was exported for generation.

Such a file may drop all hidden states but the last before its last layer, or as many as an input
says. Training predicts each token.
"""

import logging
from dataclasses import replace

from gradient_builders.core import Node, Rewriter, Tensor, dims, emitting, full, topological
from gradient_builders.core.node import producer
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import table_sizes

_COUNTS = "num_logits_to_keep", "logits_to_keep"  # as in Transformers, where 0 keeps all


def with_all_logits(graph: Graph) -> Graph:
    """The graph as it is, unless it is such a model."""
    if counts := {graph.inputs[name] for name in _COUNTS if name in graph.inputs}:
        with emitting(name="all_logits"):
            zeros = {x: full([1] * len(x.spec.shape or ()), 0, x.dtype) for x in counts}
        inputs = {name: x for name, x in graph.inputs.items() if x not in counts}
        return replace(graph.rewritten(Rewriter(zeros)), inputs=inputs)
    logits = graph.outputs.get("logits")
    if logits is None or not logits.has_rank or logits.rank != 3:
        return graph
    nodes = topological([logits])
    if logits.shape[2] not in table_sizes(nodes).values():
        return graph  # a classifier
    for node in reversed(nodes):
        if (hidden := _before_cut(node)) is not None and _is_alone(node.outputs[0], nodes):
            whole = graph.rewritten(Rewriter({node.outputs[0]: hidden}))
            if whole.outputs["logits"].spec.shape == (*hidden.shape[:2], logits.shape[2]):
                logging.getLogger("ortgrad").info("The pruned last layer is run on every token.")
                return whole
    return graph


def _before_cut(node: Node) -> Tensor | None:
    """`x`, if `node` gives `x[:, -1:]` of [batch, tokens, features]."""
    if node.operator == "Unsqueeze" and _integers(node, 1) in ([1], [-2]):
        if not (gather := producer(node.input(), "Gather")):
            return None
        x, is_last = gather.input(), _gathers_last(gather)
    elif node.operator == "Gather":
        x, is_last = node.input(), _gathers_last(node)
    elif node.operator == "Slice":
        starts, ends, axes, steps = (_integers(node, i) for i in range(1, 5))
        to_the_end = bool(ends) and ends[0] >= 2**31 - 1 and steps in ([], [1])
        x, is_last = node.input(), starts == [-1] and axes in ([1], [-2]) and to_the_end
    else:
        return None
    ranks = [len(t.spec.shape or ()) for t in (x, node.outputs[0])]
    return x if is_last and x.is_float and ranks == [3, 3] else None


def _gathers_last(node: Node) -> bool:
    return node.attr("axis") in (1, -2) and _integers(node, 1) == [-1]


def _integers(node: Node, position: int) -> list[int]:
    x = node.optional(position)
    return [] if x is None or x.value is None else x.value.reshape(-1).tolist()


def _is_alone(last: Tensor, nodes: list[Node]) -> bool:
    """Whether what follows `last` reads only weights beside it, and so no other token."""
    following = {last}
    for node in nodes:
        if not following.isdisjoint(node.operands):
            others = (x for x in node.operands if x is not None and x not in following)
            if any(dims.static(x.spec.shape) is None for x in others):
                return False
            following.update(node.outputs)
    return True
