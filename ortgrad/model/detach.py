"""PyTorch's `detach`, where its dynamo exporter has recorded one. ONNX has no such operator."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from gradient_builders.core import Node, Rewriter, Tensor, op
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.dialect import Outputs
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, owner
from ortgrad.graph.traversal import reachable
from ortgrad.model.provenance import Use, adapter_sum, arguments, aten_call, is_merged, sources
from ortgrad.model.surgery import stored

_DETACH = re.compile(r"detach(_\d+)?")


def with_detaches(graph: Graph) -> tuple[Graph, list[str]]:
    """The graph with a tensor for each `detach`, and their names, for `stop`."""
    calls = {node: aten_call(node) for node in graph.source_model.graph}
    kept = [node.outputs[0] for node, call in calls.items() if call.name == "detach"]
    names = [y.name or "" for y in kept if _is_float(graph, y)]
    if not any(_DETACH.fullmatch(name) for call in calls.values() for name in call.tensors):
        return graph, names
    # The exporter's optimizer removes the node, but its readers' calls still name it.
    given = arguments(graph.source_model)
    removed = [
        (node, position)
        for (node, position), name in given.items()
        if _DETACH.fullmatch(name or "") and (x := node.inputs[position]) not in kept
        if x is not None and _is_float(graph, x) and (stored(x) is None or sources(x))
    ]
    for node, _ in removed:
        _refuse_if_merged(node, given)
    removed += [use for layer, position in removed if not position for use in _of_adapter(layer)]
    graph, restored = _restored(graph, removed) if removed else (graph, [])
    return graph, names + restored


def _is_float(graph: Graph, value: ir.Value) -> bool:
    x = graph.tensors.get(value.name or "")
    return x is not None and x.is_float and x.spec.kind == "tensor"


def _of_adapter(layer: ir.Node) -> list[Use]:
    """Where a LoRA branch beside the layer reads the layer's input."""
    x, total = layer.inputs[0], adapter_sum(layer.outputs[0])

    def within_branch(node: ir.Node) -> list[ir.Node]:
        makers = (read.producer() for read in node.inputs if read is not None and read is not x)
        return [maker for maker in makers if maker and "/lora" in (maker.name or "")]

    branch = reachable([total] if total else [], within_branch)
    return [(node, i) for node in branch for i, read in enumerate(node.inputs) if read is x]


def _restored(graph: Graph, uses: list[Use]) -> tuple[Graph, list[str]]:
    node_names = {source: name for name, source in graph.node_origins.items()}
    by_node: defaultdict[str | None, list[Use]] = defaultdict(list)
    for use in uses:
        by_node[node_names[use[0]]].append(use)
    new_name, made = Namer(graph.tensors), dict[str, Tensor]()

    def visit(node: Node, original: Node) -> Outputs | None:
        inputs = list(node.inputs)
        for source, position in by_node.get(owner(node.name, graph.node_origins), ()):
            value = source.inputs[position]
            assert value is not None
            x = graph.tensors[value.name or ""]
            places = [i for i, read in enumerate(original.inputs) if read is x]
            # In x - x.detach() only the position tells the two apart.
            for i in {position}.intersection(places) if source.inputs.count(value) > 1 else places:
                inputs[i] = made[new_name("detach")] = op.Identity(inputs[i])
        return None if inputs == list(node.inputs) else with_inputs(node, inputs)

    graph = graph.rewritten(Rewriter(visit=visit, exact=True))
    return replace(graph, tensors={**graph.tensors, **made}), list(made)


def _refuse_if_merged(reader: ir.Node, given: Mapping[Use, str | None]) -> None:
    """Without their detaches, f(a.detach(), b) and f(a, b.detach()) are equal, and become one."""
    pending = [reader]
    while pending:
        y = pending.pop().outputs[0]
        if is_merged(y, given):
            raise OrtgradError(
                f"PyTorch detached an input of {quoted(reader.name)}, and the exporter merged "
                "that node with another, so the gradient cannot be stopped there alone. Export "
                "with optimize=False, or pass detach=False (--no-detach) to let it flow."
            )
        for node in y.consumers():
            if all(x is y or x is None or stored(x) is not None for x in node.inputs):
                pending.append(node)
