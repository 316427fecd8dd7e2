"""Networks over protobuf's 2 GB. Their graph is traced without weights, which lie in a second file.

The graph alone, a *skeleton*, takes next to no room on disk.
"""

import io
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from models.architecture import Architecture
from ortgrad.files import replacing

_PAGE = 4096
_BOUND = 0.02 * math.sqrt(3)  # of uniform weights whose standard deviation is 0.02


class _Uninitialized(TorchDispatchMode):
    """Skips random initialization, so the weights' pages are never written and take no memory."""

    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        if function.overloadpacket in (torch.ops.aten.normal_, torch.ops.aten.uniform_):
            return arguments[0]
        return function(*arguments, **keywords or {})


def without_weights(factory: Callable[[], nn.Module]) -> nn.Module:
    with _Uninitialized():
        return factory()


def with_fresh_weights(factory: Callable[[], nn.Module]) -> nn.Module:
    """Each number is drawn once, where the usual initialization draws it three times."""
    module, random = without_weights(factory), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            centre = float(weight.ndim == 1 and name.endswith("weight"))  # a norm's scale
            weight.uniform_(centre - _BOUND, centre + _BOUND, generator=random)
    return module


def export(architecture: Architecture, path: Path, opset: int | None, *, filled: bool) -> None:
    """Unless it is `filled`, the weights' file is one hole, which reads as zeros."""
    module = without_weights(architecture.build).train(architecture.training)
    model = _traced(architecture, module, opset)
    weights = (architecture.module() if filled else module).state_dict()
    data = path.with_name(f"{path.name}.data")
    with replacing(data) as temporary, temporary.open("wb") as file:
        for value in [x for x in model.graph.input if x.name in weights]:
            array, start = weights[value.name].numpy(), file.tell()
            tensor = model.graph.initializer.add(
                name=value.name,
                dims=array.shape,
                data_type=value.type.tensor_type.elem_type,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": data.name, "offset": start, "length": array.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
            model.graph.input.remove(value)
            if filled:
                file.write(array.data)
            file.seek(start + -(-array.nbytes // _PAGE) * _PAGE)
        file.truncate()
    with replacing(path) as temporary:
        temporary.write_bytes(model.SerializeToString())


def _traced(architecture: Architecture, module: nn.Module, opset: int | None) -> onnx.ModelProto:
    """The weights are inputs of this model."""
    example = tuple(map(torch.from_numpy, architecture.inputs(batch=3, length=5).values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example,
            file := io.BytesIO(),
            dynamo=False,
            export_params=False,
            keep_initializers_as_inputs=True,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
            input_names=[i.name for i in architecture.signature],
            output_names=["logits"],
            dynamic_axes={
                i.name: {axis: size for axis, size in enumerate(i.shape) if isinstance(size, str)}
                for i in architecture.signature
            },
            opset_version=opset,
        )
    return onnx.load_from_string(file.getvalue())
