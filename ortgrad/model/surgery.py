"""Small tools for changing the user's own model, in whichever opset it has."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.names import Namer
from ortgrad.graph.traversal import all_nodes, all_values, is_standard


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these standard operators."""
    node = value.producer() if value else None
    return node if is_standard(node, *op_types) else None


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of an initializer or of a Constant node."""
    if value and value.is_initializer():
        return value.const_value
    node = producer(value, "Constant")
    attribute = node and node.attributes.get("value")
    return attribute.as_tensor() if attribute and not attribute.is_ref() else None


def array_of(value: ir.Value) -> Array:
    """The numbers of a value that is known to be `stored`."""
    data = stored(value)
    assert data is not None
    return data.numpy()


def behind_identity(x: ir.Value) -> ir.Value:
    """The TorchScript exporter leaves an Identity in the place of a weight that equals another."""
    node = producer(x, "Identity")
    return (node and node.inputs[0]) or x


def remove_if_unused(values: Iterable[ir.Value | None]) -> None:
    """Remove the weights and nodes that nothing needs now that `values` have lost a reader."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or _is_needed(value):
            continue
        node, graph = value.producer(), value.graph
        if node is not None and node.graph is not None and not any(map(_is_needed, node.outputs)):
            pending += node.inputs
            node.graph.remove(node, safe=True)
        elif node is None and isinstance(graph, ir.Graph) and value.is_initializer():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[value.name or ""]


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


class Surgeon:
    """Adds nodes and weights under names that the model does not use yet."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))
        self.name = Namer(value.name for value in all_values(model) if value.name)
        self._node_name = Namer(node.name for node in all_nodes(model) if node.name)

    def weight(self, name: str, data: Array | ir.TensorProtocol) -> ir.Value:
        """A new initializer of the main graph, which subgraphs can read too."""
        tensor = ir.Tensor(data) if not isinstance(data, ir.TensorProtocol) else data
        value = ir.val(self.name(name), const_value=tensor)
        self.model.graph.register_initializer(value)
        if self.model.ir_version < 4:  # then every initializer had to be an input
            self.model.graph.inputs.append(value)
        return value

    def node(
        self, graph: ir.Graph, name: str, op_type: str, *inputs: ir.Value | None, **attrs: Any
    ) -> ir.Value:
        """Append a node and return its output. Sort the graph when all are in place."""
        output = ir.Value(name=self.name(name))
        graph.append(ir.node(op_type, inputs, attrs, outputs=[output], name=self._node_name(name)))
        return output
