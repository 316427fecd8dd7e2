"""Writing trained adapters, for ortgrad, for PEFT or for ONNX Runtime to load."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import require_choice
from ortgrad.files import StrPath, as_path, check_destination, replacing
from ortgrad.folders import Destination, recover
from ortgrad.graph.names import listing
from ortgrad.graph.save import data_in, header, save
from ortgrad.guard import guarding, refuse_input
from ortgrad.model.edits import EditedModel, LoRA
from ortgrad.model.edits.adapter import Adapter
from ortgrad.model.edits.merging import make_switchable
from ortgrad.model.edits.peft_writer import peft_destination, write_peft
from ortgrad.model.fingerprint import fingerprint
from ortgrad.model.folder import ModelFolder, refuse_one_file, set_metadata
from ortgrad.model.tie import with_copies
from ortgrad.model.weights import stored
from ortgrad.runtime import write_adapter
from ortgrad.settings import Settings
from ortgrad.settings.stored import difference

AdapterFormat = Literal["ortgrad", "peft", "onnx"]

_SUFFIX = ".onnx_adapter"
_ADAPTER, _BASE = Path(f"adapter{_SUFFIX}"), Path("model.onnx")  # in a folder


def export_adapter(
    model: EditedModel,
    weights: Mapping[str, Array],
    path: StrPath,
    format: AdapterFormat,
    settings: Settings,
) -> None:
    require_choice("format", format, get_args(AdapterFormat))
    if format == "peft":
        write_peft(model, *_trained(model, weights), path)
    elif format == "onnx":
        _for_the_runtime(model, weights, as_path(path), settings)
    else:
        refuse_input(as_path(path), "adapter")
        lora, saved = _trained(model, weights)
        layers = (pair.layer for branch in model.branches for pair in branch.pairs)
        lora = replace(lora, targets=list(dict.fromkeys(layers)))
        base = fingerprint(model.graph, saved)
        changes = difference(settings, model.base_settings)
        Adapter(lora, model.head, saved, changes, base, model.repairs, model.setup).save(path)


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


def check_adapter_format(
    model: EditedModel, weights: Mapping[str, Array], format: AdapterFormat
) -> None:
    """Refuse, before training, a format that cannot hold what is trained, by a trial export."""
    with TemporaryDirectory() as trial:
        if format == "onnx":  # without its base, which is large
            write_adapter(_switchable(model, weights)[1], trial / _ADAPTER)
        else:
            export_adapter(model, weights, Path(trial, "adapter"), format, model.settings)


def _trained(model: EditedModel, weights: Mapping[str, Array]) -> tuple[LoRA, dict[str, Array]]:
    """LoRA's options, and each weight that the model's file lacks or that training has changed."""
    if model.lora is None:
        raise OrtgradError("There is no adapter to save. Train with lora=ortgrad.LoRA() (--lora).")
    names = (*model.added.head, *model.added.adapters, *model.added.beside, *model.added.loaded)
    added = {name: stored(model.graph, name) for name in names if name in model.graph.weights}
    return model.lora, added | with_copies(model.tied, weights)


def _switchable(
    model: EditedModel, weights: Mapping[str, Array]
) -> tuple[ir.Model, dict[str, Array]]:
    """The model from before training, with an optional input for each adapter, and their values."""
    _, saved = _trained(model, weights)
    if others := sorted(saved.keys() - model.added.adapters):
        raise OrtgradError(
            f"An .onnx_adapter holds only LoRA's matrices, and not {listing(others)}. Export the "
            "merged model, or the adapter without format."
        )
    base = model.exported(saved, merge_lora=False)
    return base, make_switchable(base, model.branches)


def _for_the_runtime(
    model: EditedModel, weights: Mapping[str, Array], path: Path, settings: Settings
) -> None:
    folder = model.folder
    with guarding():  # a guard of its own, or the path would stay reserved
        check_adapter_path(folder, path, "onnx")
    base, inputs = _switchable(model, weights)
    if folder and path.suffix != _SUFFIX:
        folder = folder.serving(base, settings)
    else:
        set_metadata(base, settings)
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
