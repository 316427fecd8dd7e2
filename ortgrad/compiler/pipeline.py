"""The last transformations of a training graph, on its way to a session or a file."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate

import onnx_ir as ir

from gradient_builders.core import DataType, Node, Rewriter, Target, emitting, topological
from gradient_builders.core.rewrite import Visit
from ortgrad.compiler.precision import mixed_precision
from ortgrad.compiler.recompute import recomputing
from ortgrad.compiler.schedule import schedule
from ortgrad.compiler.simplify import simplifier
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir


@dataclass(frozen=True)
class Recomputation:
    forward: Collection[str]  # the outputs that the forward pass makes
    nodes: Collection[str] | None  # names in the model; None leaves the choice to ortgrad


def finished(
    graph: Graph,
    target: Target,
    recomputation: Recomputation | None = None,
    *,
    half: DataType | None = None,
    keep_inputs: Collection[str] = (),
    tune: Visit | None = None,
) -> ir.Model:
    """The simplified model, with its nodes in the order in which they should run.

    Inputs that nothing reads are dropped, but for `keep_inputs`. `half` mixes precisions.
    `tune` sees each node last, so that no simplification undoes what it does for speed.
    """
    with emitting(target=target):
        graph = graph.rewritten(simplifier())
        if half:
            graph = graph.rewritten(mixed_precision(half)).rewritten(simplifier())
        if recomputation:
            graph = _recomputing(graph, recomputation)
        if tune:
            graph = graph.rewritten(Rewriter(visit=tune, exact=True))
    order = schedule(graph.outputs.values())
    read = {*graph.outputs.values(), *(x for node in order for x in node.operands)}
    inputs = {name: x for name, x in graph.inputs.items() if x in read or name in keep_inputs}
    return to_ir(replace(graph, inputs=inputs), order)


def owner(node_name: str, names: Collection[str]) -> str | None:
    """Which of the model's nodes a node was made for: it has that name, and perhaps more."""
    prefixes = [*accumulate(node_name.split("/"), "{}/{}".format)][::-1]
    return next((n for p in prefixes for n in (p, p.removesuffix("_grad")) if n in names), None)


def _recomputing(graph: Graph, wanted: Recomputation) -> Graph:
    forward = [graph.outputs[name] for name in wanted.forward]
    gradients = {name: y for name, y in graph.outputs.items() if name not in wanted.forward}
    only: set[Node] | None = None
    if wanted.nodes is not None:
        only = {node for node in topological(forward) if owner(node.name, wanted.nodes) is not None}
    remade = recomputing(forward, list(gradients.values()), only)
    return replace(graph, outputs={**graph.outputs, **dict(zip(gradients, remade, strict=True))})
