"""Training without ortgrad, and bringing the result back. See docs/file-formats.md."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import safetensors

from gradient_builders.catalogue import Rules
from gradient_builders.core import DeviceKind
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.artifacts import FILES, write_artifacts
from ortgrad.artifacts.standalone import Standalone
from ortgrad.artifacts.trained_model import load_trained, state_metadata
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.compiler.precision import Precision
from ortgrad.files import StrPath, as_path
from ortgrad.folders import Destination, recover, unnamed_file
from ortgrad.graph.names import Patterns, listing
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.graph.save import data_in, header, save
from ortgrad.guard import guarding, protect
from ortgrad.losses.attach import LossLike
from ortgrad.model.edits import Edits, Head, LoRA
from ortgrad.model.folder import check_export, save_like
from ortgrad.model.padding import PaddingIdx
from ortgrad.model.repairs import BatchNormMode
from ortgrad.optim import Optimizer
from ortgrad.step.options import TaskOptions
from ortgrad.step.private import RANDOM_BITS
from ortgrad.step.recipes import OptimizerChoice, recipe_for
from ortgrad.step.step import Step
from ortgrad.step.task import Task
from ortgrad.tensor_files import write_tensors

VERSION = 1
STEP_KEY = "ortgrad.step"
_FILES = {"onnx": ("step.onnx", "eval.onnx", "state.safetensors"), "ort-training": FILES}
_PRIVACY_SETTINGS = "noise_multiplier", "max_grad_norm", "batch_size", "sample_rate"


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
    optimizer_options: Mapping[str, Any] | None = None,
    format: Literal["onnx", "ort-training"] = "onnx",
    device: DeviceKind = "cpu",
    output: str | None = None,
    target: str = "target",
    teacher: ModelLike | None = None,
    train: Patterns | None = None,
    freeze: Patterns | None = None,
    stop: Patterns = (),
    rules: Rules | None = None,
    node_rules: Rules | None = None,
    input_shapes: InputShapes | None = None,
    padding_idx: PaddingIdx | None = None,
    materialize_grads: bool = False,
    head: Head | None = None,
    lora: LoRA | StrPath | None = None,
    tie: bool | Patterns | None = None,
    untie: bool | Patterns | None = None,
    detach: bool | None = None,
    qat: bool = False,
    train_inputs: Mapping[str, Any] | None = None,
    new_tokens: Sequence[str] = (),
    batch_norm: BatchNormMode = "auto",
    dropout: bool | None = None,
    precision: Precision = "fp32",
    accumulate: int = 1,
    ema: float | None = None,
    random_seed: int = 0,
) -> Converted:
    """Write `step.onnx`, `eval.onnx` and `state.safetensors`, which train in any ONNX runtime.

    The format "ort-training" is the four files of onnxruntime-training's on-device API instead.
    `device` only chooses between equivalent forms. The other options are those of `Trainer`.
    """
    if device not in ("cpu", "cuda"):
        raise OrtgradError(f'Unknown device {quoted(device)}. Use "cpu" or "cuda".')
    if format not in _FILES:
        raise OrtgradError(f"Unknown format {quoted(format)}. Use {listing(_FILES, 'or')}.")
    recover(folder := as_path(folder))
    files = [Path(name) for name in _FILES[format]]
    destination = Destination(folder, files, data_in(folder, files))
    destination.check()
    paths = [folder / name for name in files]
    gradients = GradientOptions(
        tie, untie, detach, batch_norm, stop, rules, node_rules, input_shapes, padding_idx, device
    )
    edits = Edits(head, lora, random_seed, qat, train_inputs, new_tokens)
    wanted = TaskOptions(
        output, target, teacher, train, freeze, dropout, precision, edits, gradients
    )
    task = Task(wanted.load(model), loss, wanted)
    choice = OptimizerChoice(optimizer, optimizer_options or {})
    chosen = choice.following(recipe_for(task, choice).only_rate())  # the loop is the user's
    step = Step(task, chosen, materialize_grads, accumulate, ema=ema)
    if step.objection:
        raise OrtgradError(step.objection)
    privacy = step.optimizer.privacy
    if format == "ort-training":
        if privacy:
            raise OrtgradError('The format "ort-training" cannot train privately. Use "onnx".')
        if accumulate > 1 or ema:
            raise OrtgradError('The format "ort-training" has no accumulate or ema. Use "onnx".')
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
        "weights": list(built.for_inference.values()),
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
    renamed = {built.for_inference.get(name, name): x for name, x in evaluation.inputs.items()}
    evaluation = replace(evaluation, inputs=renamed, outputs={**evaluation.outputs, **predictions})
    inputs = {*task.batch_inputs, *built.for_inference.values()}
    graphs = [
        (built.graph, CompileOptions(task.target, half=task.half)),
        (evaluation, CompileOptions(task.target, keep_inputs=inputs)),
    ]
    models = [compile(replace(graph, metadata=metadata), how).to_ir() for graph, how in graphs]
    kept = [files[2]] if _was_trained(paths[2]) else []
    with replace(destination, set_aside=kept).replacing() as staged:
        for name, written in zip(files, models, strict=False):
            save(written, staged / name)
        write_tensors(staged / files[2], built.initial, metadata | state_metadata(task))
    return Converted(paths[0], paths[1], paths[2], names)


@guarding()
def export_state(
    model: ModelLike,
    state: StrPath,
    path: StrPath,
    *,
    head: Head | None = None,
    lora: LoRA | StrPath | None = None,
    tie: bool | Patterns | None = None,
    untie: bool | Patterns | None = None,
    qat: bool = False,
    train_inputs: Mapping[str, Any] | None = None,
    new_tokens: Sequence[str] = (),
    rules: Rules | None = None,
    input_shapes: InputShapes | None = None,
    random_seed: int = 0,
) -> list[str]:
    """Write the weights of a converted step's state, or of a checkpoint, into the original model.

    Give the `head`, `lora`, `qat`, `train_inputs`, `new_tokens`, `rules` and `input_shapes` that it
    was trained with, and its `random_seed` if new weights were frozen as they were drawn. `tie` and
    `untie` are by default those of the run.
    Moving averages take the place of their weights. Returns the names of the weights.
    """
    check_export(model, path)
    recover(as_path(state).parent)
    protect(as_path(state))
    edits = Edits(head, lora, random_seed, qat, train_inputs, new_tokens)
    gradients = GradientOptions(tie=tie, untie=untie, rules=rules, input_shapes=input_shapes)
    options = TaskOptions(edits=edits, gradients=gradients)
    edited, weights, settings = load_trained(model, options, state)
    trained = edited.exported(weights)
    save_like(edited.folder, trained, path, settings)
    return list(weights)


def _was_trained(state: Path) -> bool:
    """Whether the file may hold training, which a loop saves over the state that it loaded."""
    try:
        with safetensors.safe_open(state, "numpy") as file:
            return bool(file.get_tensor("step").any())
    except (OSError, safetensors.SafetensorError):
        return state.is_file()
