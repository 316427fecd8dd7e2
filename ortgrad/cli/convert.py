"""`ortgrad convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgrad.cli import options
from ortgrad.cli.groups import Config, option, with_groups
from ortgrad.cli.output import print_json, print_table
from ortgrad.cli.training_options import Edits, Goal, Optimizing


@with_groups
def convert(
    model: options.Model,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")],
    goal: Goal,
    optimizing: Optimizing,
    edits: Edits,
    target: Annotated[str, option("--target", "NAME", "The label's input.")] = "target",
    file_format: Annotated[
        str,
        option("--format", "KIND", "onnx (the default), or ort-training for its on-device API."),
    ] = "onnx",
    device: options.DeviceKind = "cpu",
    config: Config = None,
    as_json: options.Json = False,
) -> None:
    """Write a training step that runs in any ONNX runtime, without ortgrad.

    Feed step.onnx a batch and the tensors of state.safetensors, then feed each NAME.next back
    as NAME. `ortgrad export` puts the result into the original model.

    \b
    Example:
      ortgrad convert model.onnx --loss cross_entropy --optimizer adamw --lr 1e-3 -o step
    """
    import ortgrad

    written = ortgrad.convert(
        model,
        out,
        optimizer=optimizing.made(),
        format=file_format,  # type: ignore[arg-type]
        device=options.target(device),
        target=target,
        **goal.arguments(),
        **edits.arguments(),
    )
    files = {"step": written.step, "evaluation": written.evaluation, "state": written.state}
    files |= {"optimizer": written.optimizer} if written.optimizer else {}
    if as_json:
        print_json({"files": files, **written.names})
    else:
        print_table("Wrote", files.items())
