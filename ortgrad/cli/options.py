"""The arguments and options that most commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli.groups import Group, flag, given, option


def _load_rules(files: list[Path] | None) -> list[Path]:
    for file in files or ():
        ortgrad.load_rules(file)
    return files or []  # an older typer fails on None


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
ModelOrFolder = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a model's folder.")
]
Out = Annotated[Path, typer.Option("--out", "-o", metavar="PATH", help="The model to write.")]

JSON = flag("--json", "Print the result as JSON.", default=False)
OF = option("NAME", "A tensor to differentiate. By default every float output.")
WRT = option("NAME", "A tensor to differentiate by. By default the float inputs and parameters.")
OUTPUT = option("NAME", "The output that the loss reads, if there are several.", "--output-name")
INPUT_SHAPES = option("NAME=SIZES", "An input's shape, as in x=batch,3,224,224.", "--input-shape")
BATCH_NORM = option("MODE", "BatchNorm's statistics: update or frozen. By default as exported.")
CUSTOM_OPS = option("LIB", "A compiled library of custom operators that the model needs.")
DEVICE = option("DEVICE", "Where to run: auto (the default), cpu, cuda or cuda:N.", "--device")
DEVICE_KIND = option("cpu|cuda", "Where the written graph will run. Needs no GPU.", default="cpu")
RULES = typer.Option(
    None,
    metavar="FILE.py",
    help="Python code to run, which registers gradient rules.",
    callback=_load_rules,
)


class Loading(Group):
    """Loading the model."""

    input_shapes: list[str] | None = INPUT_SHAPES
    tie: bool | None = flag(
        "--tie/--no-tie", "Tie weights that are stored twice. By default as in the source model."
    )
    untie: bool | None = flag(
        "--untie/--no-untie", "Untie weights that the export merged. By default as in the source."
    )

    def keywords(self) -> dict[str, Any]:
        return given(tie=self.tie, untie=self.untie, input_shapes=input_shapes(self.input_shapes))


class Backward(Loading):
    """The backward pass."""

    rules: list[Path] | None = RULES  # its callback has registered them
    stop: list[str] | None = option("NAME", "A tensor that no gradient passes.")
    detach: bool | None = flag(
        "--detach/--no-detach", "Stop gradients at each recorded detach. On by default."
    )
    padding_idx: list[str] | None = option(
        "TABLE=ROW", "An embedding's row that gets no gradient, or TABLE=none."
    )
    batch_norm: str | None = BATCH_NORM

    def keywords(self) -> dict[str, Any]:
        rows = _padding_idx(self.padding_idx)
        own = given(
            stop=self.stop, detach=self.detach, padding_idx=rows, batch_norm=self.batch_norm
        )
        return super().keywords() | own


class Runtime(Group):
    """The runtime."""

    device: str | None = DEVICE
    threads: int | None = option("N", "CPU threads. By default one for each core.")
    kernels: Literal["auto", "native", "portable"] | None = option(
        None, "Run fused native kernels, or portable standard operators. By default auto."
    )
    custom_ops: list[Path] | None = CUSTOM_OPS


def input_shapes(texts: Iterable[str] | None) -> dict[str, list[int | str]]:
    shapes: dict[str, list[int | str]] = {}
    for text in texts or ():
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
            raise OrtgradError(
                f'--input-shape "{text}" is not a name and sizes. Write it as x=batch,3,32.'
            )
        shapes[name] = [int(size) if size.isdecimal() else size for size in sizes]
    return shapes


def _padding_idx(texts: Iterable[str] | None) -> dict[str, int | None]:
    rows: dict[str, int | None] = {}
    for text in texts or ():
        table, _, row = text.rpartition("=")
        if not table or not (row == "none" or row.removeprefix("-").isdecimal()):
            raise OrtgradError(
                f'--padding-idx "{text}" is not a table and a row. Write it as emb.weight=0.'
            )
        rows[table] = None if row == "none" else int(row)
    return rows


def device_kind(device: str) -> Literal["cpu", "cuda"]:
    kind, colon, index = device.partition(":")
    if kind == "cuda" and (not colon or index.isdecimal()):
        return "cuda"
    if device == "cpu":
        return "cpu"
    raise OrtgradError(f'Unknown device "{device}". Use "cpu" or "cuda".')
