"""The command line: a thin layer over the public interface, with one module for each command.

A command's module holds a function of the same name, whose docstring ends with an example. Only
that function touches ortgrad's names, which load on first use, so that help comes at once.
"""

import atexit
import gc
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from ortgrad import OrtgradError, __version__
from ortgrad.cli.groups import Command, with_groups
from ortgrad.cli.output import plain

COMMANDS = [
    "inspect",
    "grad",
    "check",
    "record",
    "compare",
    "preview",
    "train",
    "evaluate",
    "predict",
    "generate",
    "convert",
    "export",
    "ops",
    "doctor",
]

_NO_MEMORY = "Out of memory. Ask for smaller sizes, such as --batch-size, or free some."

app = typer.Typer(
    name="ortgrad",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in COMMANDS:
    _module = importlib.import_module(f"{__name__}.{_name}")
    app.command(cls=Command)(with_groups(getattr(_module, _name)))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ortgrad {__version__}")
        raise typer.Exit


@app.callback()
def _ortgrad(
    version: bool = typer.Option(
        False, "--version", help="Show the version.", callback=_show_version, is_eager=True
    ),
) -> None:
    """Differentiate and train exported ONNX models.

    Exit status: 0 done, 1 a check failed or training diverged, 2 bad input or usage.
    Add --debug to any command to see the traceback of an error.

    \b
    Example:
      ortgrad inspect model.onnx
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in given
    if arguments is None:  # collecting all that was imported would delay the exit by 0.3 s
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's code page may lack the user's text
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with _messages_on_stderr(logging.DEBUG if debug else logging.INFO):
            app([argument for argument in given if argument != "--debug"], prog_name="ortgrad")
    except SystemExit as done:
        return int(done.code or 0)
    except (OrtgradError, MemoryError) as error:
        if debug:
            sys.excepthook(type(error), error, error.__traceback__)
        message = str(error) if isinstance(error, OrtgradError) else f"{_NO_MEMORY} {error}"
        print("Error:", *map(plain, message.split("\n")), file=sys.stderr)
        return 2
    return 0


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar replaces the stream while it shows.
        print(prefix + plain(record.getMessage()), file=sys.stderr)


@contextmanager
def _messages_on_stderr(level: int) -> Iterator[None]:
    logger, handler = logging.getLogger("ortgrad"), _Messages()
    old_level, propagated = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False  # dp-accounting gives the root logger a handler, through absl
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = propagated
