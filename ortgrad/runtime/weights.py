"""Handing a model to the runtime without putting its weights through protobuf."""

from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from gradient_builders.errors import OrtgradError
from ortgrad.graph.external import map_tensors
from ortgrad.graph.read import root_cause
from ortgrad.runtime import dlpack
from ortgrad.runtime.buffer import Buffer, as_buffer

_LARGE = 1 << 14  # bytes; shape inference reads shapes and axes from the protobuf itself


def serialize(model: ir.Model, options: Any) -> tuple[bytes, list[Buffer]]:
    """The model's bytes without its large weights, which go into the session's `options`.

    The session reads them where they lie, so the second result must outlive it. `model` loses them.
    """
    try:
        weights = _detach_weights(model)
    except (OSError, ValueError, RuntimeError) as error:
        raise OrtgradError(f"Cannot read the model: {error}") from error
    try:
        data = ir.to_proto(model).SerializeToString()
    except Exception as error:  # the class depends on protobuf's implementation
        cause = root_cause(error)  # onnx-ir wraps a failure to read a small weight
        raise OrtgradError(
            f"Cannot serialize the model ({cause}). If it holds over 2 GB in Constant nodes or "
            "subgraphs, store those tensors as initializers of the main graph."
        ) from error
    if weights:
        _attach(weights, options)
    return data, list(weights.values())


def can_be_shared(weight: ir.Value) -> bool:
    """Whether it is large, fits a buffer, and is only ever read."""
    tensor = weight.const_value
    if tensor is None or tensor.dtype.numpy() not in dlpack.DTYPES or tensor.nbytes < _LARGE:
        return False
    # In training mode, the CPU kernel writes its new statistics into its inputs.
    return all(node.op_type != "BatchNormalization" for node in weight.consumers())


def _detach_weights(model: ir.Model) -> dict[str, Buffer]:
    """Leave references to made-up files in place of large weights, and none to real files."""
    map_tensors(model, _loaded)
    weights: dict[str, Buffer] = {}
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if (tensor := value.const_value) is None:
                continue
            if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                del graph.initializers[name]  # 1.19 drops it, then fails to attach its data
                continue
            if graph is model.graph and can_be_shared(value):
                shape, file = ir.Shape(tensor.shape.numpy()), _file(len(weights))
                value.const_value = ir.ExternalTensor(
                    file, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
                )
                weights[name] = as_buffer(tensor.numpy())
    return weights


def _attach(weights: dict[str, Buffer], options: Any) -> None:
    if hasattr(options, "add_external_initializers_from_files_in_memory"):
        files = [w.numpy(copy=False).reshape(-1).view(np.uint8) for w in weights.values()]
        options.add_external_initializers_from_files_in_memory(
            [_file(index) for index in range(len(files))], files, [len(file) for file in files]
        )
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        return
    # Older releases copy these for their optimizers, then drop the copies for the shared ones.
    values = {name: ort.OrtValue(weight.native) for name, weight in weights.items()}
    options.add_external_initializers(list(values), list(values.values()))
    for name, value in values.items():
        options.add_initializer(name, value)


def _file(index: int) -> str:
    return f"weight{index}"


def _loaded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
