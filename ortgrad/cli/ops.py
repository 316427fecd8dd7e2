"""`ortgrad ops`."""

import dataclasses
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.output import print_json, print_table


def ops(
    pattern: Annotated[str, typer.Argument(help="An operator's name or a glob.")] = "*",
    rules: list[Path] | None = options.RULES,
    as_json: bool = options.JSON,
) -> None:
    """List the operators, and how each one is differentiated.

    An operator of another domain that is not listed needs a custom rule.

    \b
    Example:
      ortgrad ops "Reduce*"
    """
    if not (entries := ortgrad.operators(pattern)):
        raise ortgrad.OrtgradError(
            f'No operator that ortgrad knows matches "{pattern}". Leave the name out to list '
            "them all. Any other operator needs a custom rule (--rules)."
        )
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    for domain, group in groupby(entries, lambda entry: entry.domain):
        print_table(domain or "ai.onnx", ((e.operator, e.status, e.reason) for e in group))
