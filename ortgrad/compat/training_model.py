"""A forward model with its gradients, under the names that onnxruntime-training gives them."""

from collections.abc import Collection

import onnx_ir as ir

import ortgrad
from gradient_builders.core import DataType, DeviceKind
from ortgrad.artifacts.ort_training.models import BUFFER, DONE, RESET
from ortgrad.graph.traversal import is_standard
from ortgrad.model.surgery import Surgeon, remove_if_unused

NEXT = ".next_statistic"
"""Ends the name of the output that holds a running statistic's next value."""


def differentiated(model: ir.Model, wrt: Collection[str], target: DeviceKind = "cpu") -> ir.Model:
    """With hidden outputs for the gradients of its first output, and for the next statistics."""
    model = model.clone()
    graph = model.graph
    updates = {
        now.name: following
        for node in graph
        if is_standard(node, "BatchNormalization")
        for now, following in zip(node.inputs[3:], node.outputs[1:], strict=False)
        if now and now.is_graph_input() and following.name
    }
    for name, following in updates.items():
        graph.outputs.append(_copy(graph, following, f"{name}{NEXT}"))
    if not wrt:
        return model
    built = ortgrad.gradient_graph(
        model, graph.outputs[0].name, wrt, seed_with_ones=True, target=target
    )
    model, owners = built.to_ir(), {output: name for name, output in built.grads.items()}
    for position, y in enumerate(list(model.graph.outputs)):
        if y.name in owners:
            model.graph.outputs[position] = _copy(model.graph, y, owners[y.name] + DONE)
    return model


def add_accumulators(model: ir.Model) -> None:
    """Each gradient is added to a new input, unless another, `lazy_reset_grad`, is true.

    onnxruntime-training adds in place. No standard operator can, so the output is the sum.
    """
    graph, surgeon, reset = model.graph, Surgeon(model), ir.val(RESET, DataType.BOOL, [1])
    for y, name in _accumulators(graph).items():
        buffer = ir.Value(name=name + BUFFER, type=y.type, shape=y.shape)
        graph.inputs.append(buffer)
        copy = y.producer()
        assert copy is not None
        total = surgeon.node(graph, f"{name}_total", "Add", buffer, copy.inputs[0])
        keep = surgeon.node(graph, f"{name}_reset", "Squeeze", reset)
        copy.replace_input_with(0, surgeon.node(graph, name, "Where", keep, copy.inputs[0], total))
    graph.inputs.append(reset)
    graph.sort()


def remove_accumulators(model: ir.Model) -> bool:
    """Undo `add_accumulators`. Returns whether there were any."""
    graph = model.graph
    if all(x.name != RESET for x in graph.inputs):
        return False
    for y in _accumulators(graph):
        copy = y.producer()
        if copy and (chosen := copy.inputs[0]) and (where := chosen.producer()):
            copy.replace_input_with(0, where.inputs[1])
            remove_if_unused([chosen])
    for x in [x for x in graph.inputs if (x.name or "").endswith((RESET, BUFFER))]:
        graph.inputs.remove(x)
    return True


def _accumulators(graph: ir.Graph) -> dict[ir.Value, str]:
    names = {y: y.name or "" for y in graph.outputs}
    return {y: name.removesuffix(DONE) for y, name in names.items() if name.endswith(DONE)}


def _copy(graph: ir.Graph, x: ir.Value, name: str) -> ir.Value:
    y = ir.Value(name=name, type=x.type, shape=x.shape)
    graph.append(ir.Node("", "Identity", [x], outputs=[y], name=name))
    return y
