"""Weights that lie in files beside the model."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.surgery import all_graphs
from ortgrad.guard import protect


def map_tensors(
    model: ir.Model, function: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Replace each initializer and each tensor attribute by what `function` makes of it."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = function(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, function(attribute.as_tensor()))


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    map_tensors(model, note)
    return found


def located(tensor: ir.TensorProtocol, path: Path | None) -> ir.TensorProtocol:
    """`tensor`, with its file found and checked if it has one. `path` is the model's."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    what = f"{quoted(tensor.name)} is kept in {quoted(tensor.location)}"
    if path is None and not tensor.base_dir:
        raise OrtgradError(
            f"{what}, but the model was given without its folder. Give the model's path."
        )
    folder = Path(tensor.base_dir) if path is None else path.parent
    # A download cache links both files into another folder, which is then the model's too.
    homes = [folder.resolve(), *([path.resolve().parent] if path else [])]
    try:
        location = Path(tensor.location)
        file = (folder / location).resolve()
        if location.is_absolute() or not any(map(file.is_relative_to, homes)):
            raise OrtgradError(
                f"{what}, which is outside the model's folder. ortgrad reads nothing from there: "
                "save the model again with its data beside it."
            )
        size = file.stat().st_size if file.is_file() else None
    except (OSError, ValueError, TypeError, RuntimeError):
        size = None
    if size is None:
        raise OrtgradError(f"{what}, which is missing. Put that file beside the model.")
    protect(file)
    start = tensor.offset or 0
    if start < 0 or tensor.length not in (None, tensor.nbytes) or start + tensor.nbytes > size:
        raise OrtgradError(
            f"{what}, which is cut short or belongs to another model: it has {size:,} bytes, and "
            f"{tensor.nbytes:,} are needed from byte {start:,}. Get both files again."
        )
    return ir.ExternalTensor(
        file.name,
        start,
        tensor.nbytes,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        base_dir=file.parent,
    )
