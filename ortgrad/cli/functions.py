"""The user's own functions, named on the command line as FILE.py:FUNCTION."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli.groups import option

TEXT_METRICS = option(
    "FILE.py:FUNCTION",
    "Python code to run: a metric of the generated texts and the data's answers.",
    "--text-metric",
)


def text_metrics(names: list[str] | None) -> list[Any]:
    return [ortgrad.metrics.CustomText(function_in(x, "--text-metric")) for x in names or ()]


def function_in(name: str, flag: str) -> Callable[..., Any]:
    """Runs the file."""
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise OrtgradError(f'{flag} is "{name}". Give a file and a function: my.py:score.')
    try:
        found = runpy.run_path(file, run_name="ortgrad_functions").get(function)
    except Exception as error:
        raise OrtgradError(f'"{file}" failed to load. {type(error).__name__}: {error}') from error
    if not callable(found):
        raise OrtgradError(f'"{file}" has no function "{function}". Check the name in {flag}.')
    return found  # type: ignore[no-any-return]
