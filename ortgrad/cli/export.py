"""`ortgrad export`."""

from pathlib import Path
from typing import Annotated

import typer

from gradient_builders.errors import plain
from ortgrad.cli import options
from ortgrad.cli.groups import option, with_groups
from ortgrad.cli.output import print_json
from ortgrad.cli.training_options import Edits


@with_groups
def export(
    model: options.Model,
    state: Annotated[Path, option("--state", "FILE", "A converted step's state, or a checkpoint.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="The model to write.")],
    edits: Edits,
    random_seed: Annotated[
        int, option("--random-seed", "N", "The run's, if new weights were frozen as drawn.")
    ] = 0,
    as_json: options.Json = False,
) -> None:
    """Write weights that were trained elsewhere into the original model.

    Repeat any options with which the model was changed for training, such as --head and --lora.

    \b
    Example:
      ortgrad export model.onnx --state step/state.safetensors -o trained.onnx
    """
    import ortgrad

    weights = ortgrad.export_state(model, state, out, random_seed=random_seed, **edits.arguments())
    if as_json:
        print_json({"output": out, "weights": weights})
    else:
        print(f"Wrote {plain(out)}, with new values for {len(weights)} weights.")
