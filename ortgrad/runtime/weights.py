"""Handing a model to the runtime without putting its weights through protobuf."""

from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import dlpack
from ortgrad.runtime.buffer import as_buffer

_LARGE = 1 << 14  # bytes; shape inference reads shapes and axes from the protobuf itself


def serialize(model: ir.Model, options: Any) -> tuple[bytes, list[object]]:
    """The model's bytes without its large weights, which go into the session's `options`.

    The second result holds their memory, and must outlive the session.
    """
    model = model.clone()  # shares the tensors
    weights: dict[str, np.ndarray] = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and _is_large(tensor):
            weights[name] = np.asarray(tensor.numpy(), order="C")
            value.const_value = ir.ExternalTensor(
                _file(len(weights) - 1),
                0,
                tensor.nbytes,
                tensor.dtype,
                shape=tensor.shape,
                name=name,
            )
    _inline_files(model, but=weights)
    proto = ir.to_proto(model)
    try:
        data = proto.SerializeToString()
    except Exception as error:  # protobuf's own class differs between its implementations
        raise OrtgradError(
            "The model holds over 2 GB in Constant nodes or subgraphs. "
            "Store those tensors as initializers of the main graph."
        ) from error
    return data, _attach(weights, options) if weights else []


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.numpy() in dlpack.DTYPES and tensor.nbytes >= _LARGE


def _file(index: int) -> str:
    return f"weight{index}"


def _attach(weights: dict[str, np.ndarray], options: Any) -> list[object]:
    buffers = [as_buffer(array) for array in weights.values()]
    options.add_external_initializers(list(weights), [ort.OrtValue(b.native) for b in buffers])
    return [*buffers]


def _inline_files(model: ir.Model, but: dict[str, np.ndarray]) -> None:
    """A model given as bytes has no folder in which the runtime could find external data."""

    def loaded(tensor: ir.ExternalTensor) -> ir.Tensor:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    for graph in model.graphs():
        for name, value in graph.initializers.items():
            detached = graph is model.graph and name in but
            if isinstance(value.const_value, ir.ExternalTensor) and not detached:
                value.const_value = loaded(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, loaded(attribute.value))
