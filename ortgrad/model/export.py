"""Writing new weights into the user's own model."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.graph import Graph, Origin
from ortgrad.graph.names import select
from ortgrad.graph.traversal import all_graphs, all_nodes, is_standard
from ortgrad.model.provenance import forget_training_mode
from ortgrad.model.surgery import remove_if_unused


def with_weights(graph: Graph, weights: Mapping[str, Array]) -> ir.Model:
    """A copy of the model that `graph` was read from, with these weights, in inference mode."""
    return to_inference_mode(written_back(graph, weights))


def to_inference_mode(model: ir.Model) -> ir.Model:
    """Changes the model itself."""
    for node in all_nodes(model):
        forget_training_mode(node)
        if is_standard(node, "BatchNormalization"):
            _use_running_statistics(node)
        elif is_standard(node, "Dropout") and len(node.inputs) > 2:
            training_mode = node.inputs[2]
            node.resize_inputs(2 if node.inputs[1] is not None else 1)
            remove_if_unused([training_mode])
    return model


def written_back(graph: Graph, weights: Mapping[str, Array]) -> ir.Model:
    model = graph.source_model.clone()
    nodes = dict(zip(all_nodes(graph.source_model), all_nodes(model), strict=True))
    graphs = dict(zip(all_graphs(graph.source_model), all_graphs(model), strict=True))
    for name in select(weights, graph.origins, "weight of the model", globs_over=()):
        origin, array = graph.origins[name], np.asarray(weights[name])
        if isinstance(origin, ir.Value):
            assert isinstance(origin.graph, ir.Graph)
            overwrite(graphs[origin.graph].initializers[origin.name or ""], array, name)
        else:
            overwrite((nodes[origin[0]], origin[1]), array, name)
    return model


def overwrite(origin: Origin, array: Array, name: str) -> None:
    if isinstance(origin, ir.Value):
        origin.const_value = _like(origin.const_value, array, name)
    else:
        node, key = origin
        node.attributes[key] = _attribute_like(node.attributes[key], array, name)


def _like(old: ir.TensorProtocol | None, array: Array, name: str) -> ir.TensorProtocol:
    assert old is not None
    _check_size(array, old.size, name)
    array = array.astype(old.dtype.numpy(), copy=False).reshape(old.shape.numpy())
    return ir.Tensor(array, name=old.name, doc_string=old.doc_string)


def _attribute_like(old: ir.Attr, array: Array, name: str) -> ir.Attr:
    if old.is_ref():
        raise OrtgradError(
            f"{quoted(name)} is an attribute that a function gets from its caller, and cannot be "
            "written back. Freeze it."
        )
    if old.type == ir.AttributeType.TENSOR:
        return ir.AttrTensor(old.name, _like(old.as_tensor(), array, name))
    _check_size(array, np.size(old.value), name)
    if old.type == ir.AttributeType.FLOAT:
        return ir.AttrFloat32(old.name, array.item())
    return ir.AttrFloat32s(old.name, array.ravel().tolist())


def _check_size(array: Array, size: int, name: str) -> None:
    if array.size != size:
        raise OrtgradError(
            f"{quoted(name)} has {size} elements in the model, but {array.size} were given. "
            "Give the weights of this model."
        )


def _use_running_statistics(node: ir.Node) -> None:
    """Before opset 14 it is the further outputs alone that put the node in training mode."""
    assert node.graph is not None
    if "training_mode" in node.attributes:
        node.attributes["training_mode"] = ir.AttrInt64("training_mode", 0)
    for position, y in enumerate(node.outputs[1:]):
        if y.uses() or y.is_graph_output():
            copy = ir.Node("", "Identity", [node.inputs[3 + position % 2]])
            node.graph.insert_after(node, copy)
            statistic = copy.outputs[0]
            statistic.name, statistic.type, statistic.shape = y.name, y.type, y.shape
            y.replace_all_uses_with(statistic, replace_graph_outputs=True)
    node.resize_outputs(1)
