"""`ortgrad record`."""

from pathlib import Path
from typing import Annotated

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.output import bytes_text, plain, print_json
from ortgrad.cli.testing_options import RecipeOptions


def record(
    model: options.ModelOrFolder,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="BASELINE", help="The safetensors file to write.")
    ],
    recipe: RecipeOptions,
    backward: options.BackwardOptions,
    runtime: options.Runtime,
    as_json: bool = options.JSON,
) -> None:
    """Write a baseline of a model's outputs, gradients and training.

    It is small enough to commit. `ortgrad compare` holds later models against it.

    \b
    Example:
      ortgrad record model.onnx -o baseline.safetensors --loss cross_entropy
    """
    keywords = recipe.keywords() | backward.keywords() | runtime.keywords()
    ortgrad.testing.record(model, out, **keywords)
    size = out.stat().st_size
    if as_json:
        print_json({"output": out, "bytes": size})
    else:
        print(f"Wrote {plain(out)}, of {bytes_text(size)}.")
