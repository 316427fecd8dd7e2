"""`ortgrad compare`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.cli import options
from ortgrad.cli.groups import option, with_groups
from ortgrad.cli.output import print_json
from ortgrad.cli.testing_options import Computing, Running


@with_groups
def compare(
    model: options.Model,
    reference: Annotated[
        Path, typer.Argument(metavar="REFERENCE", help="A baseline, or a second ONNX file.")
    ],
    computing: Computing,
    running: Running,
    tolerance: Annotated[
        list[str] | None,
        options.repeatable(
            "--tolerance",
            "[NAME=]ERROR",
            "A relative error to allow in place of the measured one: 1e-3, or gradient:fc1.*=1e-2.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, option("--plot", "FILE", "Draw the error along the graph: .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare a model with a baseline or another model, and say where they part.

    The status is 1 if they differ. A baseline remembers its inputs and what to compute. A second
    model runs on the CPU with portable kernels.

    \b
    Example:
      ortgrad compare model.onnx model.onnx --loss cross_entropy --plot errors.png
    """
    from ortgrad import testing
    from ortgrad.files import check_destination

    if plot:
        check_destination(plot)
    if running.rules and reference.suffix == ".onnx":
        logging.getLogger("ortgrad").warning(
            "The rules apply to both models. To test them, compare with a baseline made without."
        )
    report = testing.compare(
        model,
        reference,
        tolerance=_tolerances(tolerance),
        raise_on_failure=False,
        **computing.keywords(),
        **running.keywords(),
    )
    if as_json:
        print_json(report.to_dict())
    else:
        print(report)
    if plot:
        report.plot(plot)
    raise typer.Exit(0 if report else 1)


def _tolerances(given: list[str] | None) -> dict[str, float]:
    tolerances = {}
    for text in given or ():
        pattern, _, number = text.rpartition("=")
        try:
            tolerances[pattern or "*"] = float(number)
        except ValueError as error:
            raise OrtgradError(
                f"--tolerance {quoted(text)} does not end in a number. Write it as logits=1e-3."
            ) from error
    return tolerances
