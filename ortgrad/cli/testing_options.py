"""The options that `record` and `compare` share."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from ortgrad.cli import options
from ortgrad.cli.groups import option
from ortgrad.cli.repair_options import RepairOptions


@dataclass
class Computing:
    """What a baseline remembers. What is not given is None, and is left to it."""

    inputs: Annotated[
        Path | None, option("--inputs", "FILE.npz", "One batch. What it lacks is made up.")
    ] = None
    wrt: Annotated[
        list[str] | None,
        options.repeatable("--wrt", "NAME", "By default, the float inputs and the parameters."),
    ] = None
    no_gradients: Annotated[
        bool, typer.Option("--no-gradients", help="For a model that cannot be differentiated.")
    ] = False
    loss: Annotated[str | None, option("--loss", "NAME", "Also train, as `train` would.")] = None
    optimizer: Annotated[str | None, option("--optimizer", "NAME", "By default, sgd.")] = None
    steps: Annotated[int | None, option("--steps", "N", "Of training. By default, 3.")] = None
    output_name: Annotated[str | None, option("--output-name", "NAME", "The loss's input.")] = None
    target: Annotated[str | None, option("--target", "NAME", "The label's key.")] = None
    seed: Annotated[int | None, option("--seed", "N", "For all that is made up.")] = None

    def keywords(self) -> dict[str, Any]:
        given = {
            "inputs": self.inputs,
            "wrt": self.wrt or None,
            "gradients": False if self.no_gradients else None,
            "loss": self.loss,
            "optimizer": self.optimizer,
            "steps": self.steps,
            "output": self.output_name,
            "target": self.target,
            "random_seed": self.seed,
        }
        return {name: value for name, value in given.items() if value is not None}


@dataclass
class Running(RepairOptions):
    stop: options.Stop = None
    padding_idx: options.PaddingIdx = None
    rules: options.Rules = None
    custom_ops: options.CustomOps = None
    input_shape: options.InputShape = None
    device: options.Device = "auto"
    threads: Annotated[int | None, option("--threads", "N", "By default, one per core.")] = None
    kernels: options.Kernels = "auto"

    def keywords(self) -> dict[str, Any]:
        return {
            **{f.name: getattr(self, f.name) for f in fields(RepairOptions)},
            "stop": self.stop or (),
            "padding_idx": options.padding_idx(self.padding_idx) or False,
            "custom_ops": self.custom_ops or (),
            "input_shapes": options.input_shapes(self.input_shape),
            "device": self.device,
            "threads": self.threads,
            "kernels": self.kernels,
        }
