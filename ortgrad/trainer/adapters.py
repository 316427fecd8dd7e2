"""Writing trained adapters, for ortgrad, for PEFT or for ONNX Runtime to load."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import require
from ortgrad.files import StrPath, as_path, check_destination, replacing
from ortgrad.folders import Destination, recover
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.save import data_in, header, save
from ortgrad.guard import guarding, refuse_input
from ortgrad.model.edits import folder_of, save_adapter, save_peft, switchable
from ortgrad.model.edits.peft import peft_destination
from ortgrad.model.folder import ModelFolder, refuse_one_file
from ortgrad.runtime import write_adapter

AdapterFormat = Literal["ortgrad", "peft", "onnx"]

_SUFFIX = ".onnx_adapter"
_ADAPTER, _BASE = Path(f"adapter{_SUFFIX}"), Path("model.onnx")  # in a folder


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
        _for_the_runtime(model, weights, as_path(path))
    else:
        refuse_input(as_path(path), "adapter")
        save_adapter(model, weights, path, classes, columns)


def check_adapter_path(folder: ModelFolder | None, path: Path, format: AdapterFormat) -> None:
    """Refuse, before any work is done, a place that `export_adapter` could not write to."""
    if format == "peft":
        peft_destination(path).check()
    elif format == "ortgrad":
        check_destination(path, "adapter")
    elif path.suffix == _SUFFIX:
        check_destination(path)
        check_destination(_base_beside(folder, path))
    else:
        _destination(folder, path).check()


def check_adapter_format(model: Graph, weights: Mapping[str, Array], format: AdapterFormat) -> None:
    """Refuse, before training, a format that cannot hold what is trained. It tries the format."""
    with TemporaryDirectory() as trial:
        if format == "onnx":  # without its base, which is large
            write_adapter(switchable(model, weights)[1], trial / _ADAPTER)
        else:
            export_adapter(model, weights, Path(trial, "adapter"), format, None, {})


def _for_the_runtime(model: Graph, weights: Mapping[str, Array], path: Path) -> None:
    folder = folder_of(model)
    with guarding():  # its own, or the path would stay reserved
        check_adapter_path(folder, path, "onnx")
    base, inputs = switchable(model, weights)
    if path.suffix == _SUFFIX:
        with replacing(path) as temporary:
            write_adapter(inputs, temporary)
            save(base, path.with_suffix(".onnx"))
        return
    with _destination(folder, path).replacing() as staged:
        write_adapter(inputs, staged / _ADAPTER)
        if folder:
            folder.write(base, staged, path)
        else:
            save(base, staged / _BASE)
    if folder:
        folder.tell_what_stays()


def _base_beside(folder: ModelFolder | None, adapter: Path) -> Path:
    refuse_one_file(folder, base := adapter.with_suffix(".onnx"))
    _refuse_other_model([base], adapter)
    return base


def _destination(folder: ModelFolder | None, path: Path) -> Destination:
    if folder:
        destination = folder.destination(path, [_ADAPTER])
    else:
        recover(path)
        destination = Destination(path, [_BASE, _ADAPTER], data_in(path, [_BASE]))
    models = [path / name for name in destination.written if name.suffix == ".onnx"]
    _refuse_other_model(models, path / _ADAPTER)
    return destination


def _refuse_other_model(files: Sequence[Path], adapter: Path) -> None:
    """A base is untrained, so it may replace only that of an earlier adapter."""
    there = sorted(file for file in files if file.exists())
    inputs = (x.name for file in there for x in header(file).graph.input)
    if there and not (adapter.exists() and any(".lora_A" in name for name in inputs)):
        raise OrtgradError(
            f"The untrained base of {quoted(adapter)} would replace {quoted(there[0])}. "
            "Give the adapter another name, or move that file away."
        )
