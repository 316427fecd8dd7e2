"""`ortgrad compare`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.groups import OptionGroup, option
from ortgrad.cli.output import print_json
from ortgrad.cli.settings import named_values
from ortgrad.cli.testing_options import RecipeOptions


class Verdict(OptionGroup):
    """The comparison."""

    tolerance: list[str] | None = option(
        "[NAME=]ERROR",
        "A relative error to allow in place of the measured one: 1e-3, or gradient:fc1.*=1e-2.",
    )
    plot: Path | None = option("FILE", "Plot the error along the graph: .png, .svg or .pdf.")


def compare(
    model: options.ModelOrFolder,
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE", help="A baseline, or a second ONNX file.")
    ],
    verdict: Verdict,
    recipe: RecipeOptions,
    backward: options.BackwardOptions,
    runtime: options.Runtime,
    as_json: bool = options.JSON,
) -> None:
    """Compare a model with a baseline or another model, and find the first mismatch.

    The status is 1 if they differ. A baseline remembers its inputs and what to compute. A second
    model runs on the CPU with portable kernels.

    \b
    Example:
      ortgrad compare model.onnx model.onnx --loss cross_entropy --plot errors.png
    """
    if backward.rules and reference.suffix == ".onnx":
        logging.getLogger("ortgrad").warning(
            "The rules apply to both models. To test them, compare with a baseline made without."
        )
    keywords = recipe.keywords() | backward.keywords() | runtime.keywords()
    keywords["tolerance"] = named_values(
        verdict.tolerance, "--tolerance", float, example="logits=1e-3", unnamed="*"
    )
    with ortgrad.protect_files(outputs=[verdict.plot]):
        report = ortgrad.testing.compare(model, reference, raise_on_failure=False, **keywords)
        if as_json:
            print_json(report.to_dict())
        else:
            print(report)
        if verdict.plot:
            report.plot(verdict.plot)
    raise typer.Exit(0 if report else 1)
