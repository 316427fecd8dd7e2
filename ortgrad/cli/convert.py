"""`ortgrad convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.groups import option
from ortgrad.cli.output import print_json, print_table
from ortgrad.cli.settings import CONFIG
from ortgrad.cli.training_options import EditOptions, LossOptions, OptimizerOptions, StepOptions


def convert(
    model: options.ModelOrFolder,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")],
    objective: LossOptions,
    optimizing: OptimizerOptions,
    edits: EditOptions,
    step: StepOptions,
    backward: options.BackwardOptions,
    target: str = option("NAME", "The name of the step's input for labels.", default="target"),
    format: Literal["onnx", "ort-training"] = option(
        None, "Write plain ONNX (the default), or onnxruntime-training's files.", default="onnx"
    ),
    device: str = options.DEVICE_KIND,
    config: Path | None = CONFIG,
    as_json: bool = options.JSON,
) -> None:
    """Write a training step that runs in any ONNX runtime, without ortgrad.

    Feed step.onnx a batch and the tensors of state.safetensors, then feed each NAME.next back
    as NAME. `ortgrad export` puts the result into the original model.

    \b
    Example:
      ortgrad convert model.onnx --loss cross_entropy --optimizer adamw --lr 1e-3 -o step
    """
    keywords = objective.for_convert() | edits.keywords() | step.keywords() | backward.keywords()
    keywords |= optimizing.keywords() | {"device": options.device_kind(device)}
    with ortgrad.protect_files([config]):
        written = ortgrad.convert(model, out, format=format, target=target, **keywords)
    files = {"step": written.step, "evaluation": written.evaluation, "state": written.state}
    files |= {"optimizer": written.optimizer} if written.optimizer else {}
    if as_json:
        print_json({"files": files, **written.names})
    else:
        print_table("Wrote", files.items())
