"""`ortgrad check`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ortgrad.cli import options
from ortgrad.cli import repair_options as repairs
from ortgrad.cli.output import print_json, print_table


def check(
    model: options.Model,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Inputs by name. Any others are made up."),
    ] = None,
    of: options.Of = None,
    wrt: Annotated[
        list[str] | None,
        options.repeatable("--wrt", "NAME", "By default, the float inputs and the parameters."),
    ] = None,
    order: Annotated[int, typer.Option(metavar="K", help="The highest order to check.")] = 1,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative error allowed: 1e-5 in float64 and 5e-4 in float32."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the random inputs and directions.")] = 0,
    rules: options.Rules = None,
    custom_ops: options.CustomOps = None,
    input_shape: options.InputShape = None,
    tie: repairs.Tie = None,
    untie: repairs.Untie = None,
    batch_norm: repairs.BatchNorm = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare a model's gradients with finite differences.

    The status is 1 if the check fails, and also if it is inconclusive.

    \b
    Example:
      ortgrad check model.onnx --order 2 --rules my_rules.py
    """
    from ortgrad import check_gradients

    report = check_gradients(
        model,
        inputs,
        order,
        of=of,
        wrt=wrt,
        tolerance=tolerance,
        raise_on_failure=False,
        input_shapes=options.input_shapes(input_shape),
        custom_ops=custom_ops or (),
        tie=tie,
        untie=untie,
        batch_norm=batch_norm,  # type: ignore[arg-type]
        device=device,
        random_seed=seed,
    )
    if as_json:
        print_json({"status": report.status, **dataclasses.asdict(report)})
    else:
        for level in range(1, order + 1):
            print_table(
                f"Order {level}, with relative errors",
                (
                    (f.wrt, f.status, f"{f.error:.1e} ± {f.uncertainty:.1e}", f.precision)
                    for f in report.findings
                    if f.order == level
                ),
            )
        print(report)
    raise typer.Exit(0 if report else 1)
