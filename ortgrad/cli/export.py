"""`ortgrad export`."""

from pathlib import Path
from typing import Annotated

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.groups import option
from ortgrad.cli.output import plain, print_json
from ortgrad.cli.training_options import EditOptions


def export(
    model: options.ModelOrFolder,
    state: Annotated[
        Path, typer.Option(metavar="FILE", help="A converted step's state, or a checkpoint.")
    ],
    out: options.Out,
    edits: EditOptions,
    loading: options.Loading,
    random_seed: int = option("N", "The seed of training, if it froze new weights.", default=0),
    as_json: bool = options.JSON,
) -> None:
    """Write weights that were trained elsewhere into the original model.

    Repeat any options with which the model was changed for training, such as --head and --lora.

    \b
    Example:
      ortgrad export model.onnx --state step/state.safetensors -o trained.onnx
    """
    keywords = edits.keywords() | loading.keywords()
    weights = ortgrad.export_state(model, state, out, random_seed=random_seed, **keywords)
    if as_json:
        print_json({"output": out, "weights": weights})
    else:
        print(f"Wrote {plain(out)}, with new values for {len(weights)} weights.")
