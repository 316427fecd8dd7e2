"""Writing trained adapters, for ortgrad, for PEFT or for ONNX Runtime to load."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from gradient_builders.core import Array
from ortgrad.arguments import require
from ortgrad.files import StrPath, as_path, check_destination
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.guard import refuse_input
from ortgrad.model.edits import folder_of, save_adapter, save_peft, switchable
from ortgrad.model.folder import save_like
from ortgrad.runtime import write_adapter

AdapterFormat = Literal["ortgrad", "peft", "onnx"]

_SUFFIX = ".onnx_adapter"


def export_adapter(
    model: Graph,
    weights: Mapping[str, Array],
    path: StrPath,
    format: AdapterFormat,
    classes: Sequence[str] | None,
    columns: Mapping[str, Sequence[str]],
) -> None:
    formats = get_args(AdapterFormat)
    require(format in formats, "format", format, listing(formats, "or"))
    if format == "peft":
        save_peft(model, weights, path)
    elif format == "onnx":
        _for_the_runtime(model, weights, path)
    else:
        refuse_input(as_path(path), "adapter")
        save_adapter(model, weights, path, classes, columns)


def _for_the_runtime(model: Graph, weights: Mapping[str, Array], path: StrPath) -> None:
    folder, path = folder_of(model), as_path(path)
    if path.suffix == _SUFFIX:
        adapter, base = path, path.with_suffix(".onnx")
    else:
        adapter, base = path / f"adapter{_SUFFIX}", path if folder else path / "model.onnx"
    check_destination(adapter)
    switched, inputs = switchable(model, weights)
    save_like(folder, switched, base)
    write_adapter(inputs, adapter)
