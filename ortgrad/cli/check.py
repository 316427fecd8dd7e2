"""`ortgrad check`."""

import dataclasses
from pathlib import Path

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.groups import OptionGroup, given, option
from ortgrad.cli.output import print_json, print_table


class Check(OptionGroup):
    """What to check."""

    inputs: Path | None = option("FILE.npz", "Inputs by name. Any others are random.")
    of: list[str] | None = options.OF
    wrt: list[str] | None = options.WRT
    order: int = option("K", "The highest order of derivative to check. By default 1.", default=1)
    tolerance: float | None = option(
        "X", "The relative error to allow. By default 1e-5 in float64 and 5e-4 in float32."
    )
    random_seed: int | None = option("N", "The seed of the random inputs and directions.", "--seed")
    batch_norm: str | None = options.BATCH_NORM


def check(
    model: options.ModelOrFolder,
    checked: Check,
    loading: options.Loading,
    rules: list[Path] | None = options.RULES,
    custom_ops: list[Path] | None = options.CUSTOM_OPS,
    device: str | None = options.DEVICE,
    as_json: bool = options.JSON,
) -> None:
    """Compare a model's gradients with finite differences.

    The status is 1 if the check fails, and also if it is inconclusive.

    \b
    Example:
      ortgrad check model.onnx --order 2 --rules my_rules.py
    """
    keywords = checked.keywords() | loading.keywords() | given(device=device, custom_ops=custom_ops)
    report = ortgrad.check_gradients(model, raise_on_failure=False, **keywords)
    if as_json:
        print_json({"status": report.status, **dataclasses.asdict(report)})
    else:
        for level in range(1, checked.order + 1):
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
