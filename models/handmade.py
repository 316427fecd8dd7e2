"""Helpers for classifiers that are written as ONNX directly, with no framework."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def layer_weights(rng: np.random.Generator, layer: str, *shape: int) -> list[TensorProto]:
    """A layer's weight, outputs first, and its bias, drawn as PyTorch draws them."""
    bound = math.prod(shape[1:]) ** -0.5
    return [
        numpy_helper.from_array(rng.uniform(-bound, bound, size).astype(np.float32), name)
        for name, size in ((f"{layer}.weight", shape), (f"{layer}.bias", shape[:1]))
    ]


def layer_node(op_type: str, layer: str, source: str, **attributes: object) -> onnx.NodeProto:
    """A Conv or Gemm whose weights come from `layer_weights`; its output is named `layer`."""
    inputs = [source, f"{layer}.weight", f"{layer}.bias"]
    return helper.make_node(op_type, inputs, [layer], layer, **attributes)


def classifier(
    name: str, nodes: list[onnx.NodeProto], weights: list[TensorProto], row_shape: list[int]
) -> onnx.ModelProto:
    """A model from `x`, a batch of any size, to ten `logits`, which the last node gives."""
    nodes[-1].output[0] = "logits"
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *row_shape])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
