"""`ortgrad ops`."""

import dataclasses
from itertools import groupby
from typing import Annotated

import typer

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.cli import options
from ortgrad.cli.output import print_json, print_table


def ops(
    pattern: Annotated[str, typer.Argument(help="A name or a glob, in any case.")] = "*",
    rules: options.Rules = None,
    as_json: options.Json = False,
) -> None:
    """List the operators, and how each one is differentiated.

    An operator of another domain that is not listed needs a custom rule.

    \b
    Example:
      ortgrad ops "Reduce*"
    """
    import ortgrad

    if not (entries := ortgrad.operators(pattern)):
        raise OrtgradError(
            f"No operator that ortgrad knows matches {quoted(pattern)}. Leave the name out to list "
            "them all. Any other operator needs a custom rule (--rules)."
        )
    if as_json:
        print_json([dataclasses.asdict(entry) for entry in entries])
        return
    for domain, group in groupby(entries, lambda entry: entry.domain):
        print_table(domain or "ai.onnx", ((e.operator, e.status, e.reason) for e in group))
