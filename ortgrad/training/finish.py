"""The last transformations of a training graph, on its way to a session or a file."""

from dataclasses import replace

import onnx_ir as ir

from gradient_builders.core import Target, emitting
from ortgrad.autodiff.schedule import schedule
from ortgrad.autodiff.simplify import simplifier
from ortgrad.graph.graph import Graph
from ortgrad.graph.write import to_ir


def finished(graph: Graph, target: Target, *, keep_inputs: bool = False) -> ir.Model:
    """The simplified model, with its nodes in the order in which they should run."""
    with emitting(target=target):
        graph = graph.rewritten(simplifier())
    order = schedule(graph.outputs.values())
    if not keep_inputs:
        read = {*graph.outputs.values(), *(x for node in order for x in node.operands)}
        graph = replace(graph, inputs={n: x for n, x in graph.inputs.items() if x in read})
    return to_ir(graph, order)
