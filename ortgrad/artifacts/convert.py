"""Training without ortgrad, and bringing the result back. See docs/file-formats.md."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors

from gradient_builders.core import Array, DeviceKind
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_keywords
from ortgrad.artifacts import checkpoint_file
from ortgrad.artifacts.ort_training import checkpoint as on_device
from ortgrad.artifacts.ort_training.artifacts import FILES, write_artifacts
from ortgrad.artifacts.standalone import Standalone
from ortgrad.artifacts.trained_model import load_as_trained, repairs_metadata
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.files import StrPath, as_path
from ortgrad.folders import Destination, recover, unnamed_file
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.read import ModelLike
from ortgrad.graph.save import data_in, header, save
from ortgrad.guard import guarding, protect
from ortgrad.losses.attach import LossLike
from ortgrad.model.classes import set_classes, set_columns
from ortgrad.model.edits import exported, folder_of
from ortgrad.model.fingerprint import Fingerprint, fingerprint
from ortgrad.model.folder import check_export, save_like
from ortgrad.optim import Optimizer, as_optimizer
from ortgrad.step.layout import AVERAGE
from ortgrad.step.options import EDIT_KEYWORDS, KEYWORDS, TaskOptions
from ortgrad.step.private import RANDOM_BITS
from ortgrad.step.step import Step
from ortgrad.step.task import Task
from ortgrad.tensor_files import open_tensors, write_tensors

VERSION = 1
STEP_KEY = "ortgrad.step"
_MODEL_KEY = "ortgrad.model"
_ATTRIBUTES_KEY = "ortgrad.attributes"
_FILES = {"onnx": ("step.onnx", "eval.onnx", "state.safetensors"), "ort-training": FILES}
_PRIVACY_SETTINGS = "noise_multiplier", "max_grad_norm", "batch_size", "sample_rate"
_REMEDY = "Give the model, and the head, LoRA, tying and seed, that it was trained with."


@dataclass(frozen=True)
class Converted:
    """The files that `convert` wrote, and the names in the step's metadata."""

    step: Path
    evaluation: Path
    state: Path
    names: dict[str, Any]
    optimizer: Path | None = None  # in the format "ort-training"


@guarding()
def convert(
    model: ModelLike,
    folder: StrPath,
    loss: LossLike = "cross_entropy",
    optimizer: str | Optimizer = "adamw",
    *,
    format: Literal["onnx", "ort-training"] = "onnx",
    device: DeviceKind = "cpu",
    materialize_grads: bool = False,
    **options: Any,
) -> Converted:
    """Write `step.onnx`, `eval.onnx` and `state.safetensors`, which train in any ONNX runtime.

    The format "ort-training" is the four files of onnxruntime-training's on-device API instead.
    `device` only chooses between equivalent forms. `options` are those of `Trainer` that say what
    to train: from `output` to `precision`, and `random_seed`.
    """
    check_keywords(convert, options, KEYWORDS)
    if device not in ("cpu", "cuda"):
        raise OrtgradError(f'Unknown device {quoted(device)}. Use "cpu" or "cuda".')
    if format not in _FILES:
        raise OrtgradError(f"Unknown format {quoted(format)}. Use {listing(_FILES, 'or')}.")
    recover(folder := as_path(folder))
    files = [Path(name) for name in _FILES[format]]
    destination = Destination(folder, files, data_in(folder, files))
    destination.check()
    paths = [folder / name for name in files]
    wanted = TaskOptions.among(options, device)
    task = Task(wanted.load(model), loss, wanted)
    if task.objection:
        raise OrtgradError(task.objection)
    step = Step(task, as_optimizer(optimizer), materialize_grads)
    privacy = step.optimizer.privacy
    if format == "ort-training":
        if privacy:
            raise OrtgradError('The format "ort-training" cannot train privately. Use "onnx".')
        return Converted(paths[0], paths[1], paths[2], write_artifacts(step, folder), paths[3])
    for path in paths[:2]:
        if path.exists() and STEP_KEY not in (entry.key for entry in header(path).metadata_props):
            raise unnamed_file(path)
    built = Standalone(step)

    evaluation, metrics = task.evaluation()
    names = {
        "version": VERSION,
        "inputs": list(task.model.inputs),
        "targets": list(task.targets),
        "loss": built.loss,
        "state": built.next,
        "weights": list(task.state),
        "measures": metrics,
    }
    if privacy:
        settings = {name: getattr(privacy, name) for name in _PRIVACY_SETTINGS}
        names["privacy"] = {RANDOM_BITS: task.unique(RANDOM_BITS), **settings}
    metadata = {STEP_KEY: json.dumps(names)}
    predictions = {
        name: y
        for name, y in task.prediction().outputs.items()
        if y.spec.kind == "tensor" and name not in {*evaluation.inputs, *evaluation.outputs}
    }
    evaluation = replace(evaluation, outputs={**evaluation.outputs, **predictions})
    inputs = {*task.batch_inputs, *task.state}
    graphs = [
        (built.graph, CompileOptions(task.target, half=task.half)),
        (evaluation, CompileOptions(task.target, keep_inputs=inputs)),
    ]
    models = [compile(replace(graph, metadata=metadata), how).to_ir() for graph, how in graphs]
    own = fingerprint(task.model, task.state)
    metadata |= {_MODEL_KEY: own.model, _ATTRIBUTES_KEY: json.dumps(own.attributes)}
    kept = [files[2]] if _was_trained(paths[2]) else []
    with replace(destination, set_aside=kept).replacing() as staged:
        for name, written in zip(files, models, strict=False):
            save(written, staged / name)
        write_tensors(staged / files[2], built.initial, metadata | repairs_metadata(task))
    return Converted(paths[0], paths[1], paths[2], names)


@guarding()
def export_state(model: ModelLike, state: StrPath, path: StrPath, **edits: Any) -> list[str]:
    """Write the weights of a converted step's state, or of a checkpoint, into the original model.

    `edits` are the `head`, `lora`, `qat`, `train_inputs` and `input_shapes` that it was trained
    with, and its `random_seed` if new weights were frozen as they were drawn. `tie` and `untie`
    are by default those of the run.
    Moving averages take the place of their weights. Returns the names of the weights.
    """
    check_keywords(export_state, edits, EDIT_KEYWORDS)
    check_export(model, path)
    recover(as_path(state).parent)
    protect(as_path(state))
    graph, data = load_as_trained(model, TaskOptions.among(edits), state), {}
    if on_device.is_checkpoint(state):
        trained_on, arrays = None, on_device.Checkpoint.load(state).weights
        shapes = {name: array.shape for name, array in arrays.items()}
        weights = _weights_in(shapes, arrays.__getitem__, graph, quoted(state))
    else:
        with open_tensors(state) as file:
            trained_on = _trained_on(file.metadata() or {})
            if checkpoint_file.is_checkpoint(file):
                record = checkpoint_file.verified_record(file, state)
                trained_on, data = checkpoint_file.stored_fingerprint(record), record["data"]
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            weights = _weights_in(shapes, file.get_tensor, graph, quoted(state))
    if trained_on and (difference := fingerprint(graph, weights).difference(trained_on)):
        raise OrtgradError(f"{quoted(state)} is from another model: {difference}. {_REMEDY}")
    trained = exported(graph, weights)
    if classes := data.get("classes"):
        set_classes(trained, classes)
    set_columns(trained, data.get("feature_names"))
    save_like(folder_of(graph), trained, path)
    return list(weights)


def _was_trained(state: Path) -> bool:
    """Whether the file may hold training, which a loop saves over the state that it loaded."""
    try:
        with safetensors.safe_open(state, "numpy") as file:
            return bool(file.get_tensor("step").any())
    except (OSError, safetensors.SafetensorError):
        return state.is_file()


def _trained_on(metadata: Mapping[str, str]) -> Fingerprint | None:
    if _MODEL_KEY not in metadata:
        return None
    attributes = metadata.get(_ATTRIBUTES_KEY)
    return Fingerprint(metadata[_MODEL_KEY], dict(json.loads(attributes)) if attributes else None)


def _weights_in(
    stored: Mapping[str, Sequence[int]], get: Callable[[str], Array], graph: Graph, label: str
) -> dict[str, Array]:
    """Other tools may drop the metadata, so the names must be enough to tell."""
    known = graph.weights
    averages = {
        name: key for name in known if (key := f"{name}.{AVERAGE}") in stored and key not in known
    }
    weights = {name: get(averages.get(name, name)) for name in stored if name in known}
    strange = [
        name
        for name, shape in stored.items()
        if shape and not (name in known or name.rpartition(".")[0] in known)
    ]
    if strange or not weights:
        raise OrtgradError(
            f"{label} is from another model: this one has no {listing(strange or stored, 'or')}. "
            + _REMEDY
        )
    for name, array in weights.items():
        if array.shape != known[name].shape or array.dtype.kind != "f":
            raise OrtgradError(
                f"{label} holds {quoted(name)} as {array.dtype}{list(array.shape)}, but in the "
                f"model it is {known[name].spec}. {_REMEDY}"
            )
        if np.isnan(array).any():
            raise OrtgradError(f"{label} holds NaN in {quoted(name)}. Use an earlier state.")
    return weights
