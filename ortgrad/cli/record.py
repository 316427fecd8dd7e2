"""`ortgrad record`."""

from pathlib import Path
from typing import Annotated

import typer

from gradient_builders.errors import plain
from ortgrad.cli import options
from ortgrad.cli.groups import with_groups
from ortgrad.cli.output import bytes_text, print_json
from ortgrad.cli.testing_options import Computing, Running


@with_groups
def record(
    model: options.Model,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="BASELINE", help="The safetensors file to write.")
    ],
    computing: Computing,
    running: Running,
    as_json: options.Json = False,
) -> None:
    """Write a baseline of a model's outputs, gradients and training.

    It is small enough to commit. `ortgrad compare` holds later models against it.

    \b
    Example:
      ortgrad record model.onnx -o baseline.safetensors --loss cross_entropy
    """
    from ortgrad import testing

    testing.record(model, out, **computing.keywords(), **running.keywords())
    size = out.stat().st_size
    if as_json:
        print_json({"output": out, "bytes": size})
    else:
        print(f"Wrote {plain(out)}, of {bytes_text(size)}.")
