"""The arguments and options that most commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli.groups import OptionGroup, flag, given, option
from ortgrad.cli.settings import named_values


def _load_rules(files: list[Path] | None) -> None:
    for file in files or ():
        ortgrad.load_rules(file)


# A string, since a Path would drop the "./" or the last "/" that tell a path from a hub's name.
ModelOrFolder = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An ONNX file, a model's folder, or its name on the hub."),
]
Out = Annotated[Path, typer.Option("--out", "-o", metavar="PATH", help="The model to write.")]

JSON = flag("--json", "Print the result as JSON.", default=False)
OF = option("NAME", "A tensor to differentiate. By default every float output.")
WRT = option("NAME", "A tensor to differentiate by. By default the float inputs and parameters.")
OUTPUT = option("NAME", "The output that the loss reads, if there are several.", "--output-name")
BATCH_SIZE = option("N", "The batch size. By default the model's own, or 32.")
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
    expose_value=False,  # no command needs it, since the callback has registered the rules
)


class Loading(OptionGroup):
    """Loading the model."""

    input_shapes: list[str] | None = INPUT_SHAPES
    tie: bool | None = flag(
        "--tie/--no-tie", "Tie weights that are stored twice. By default as in the source model."
    )
    untie: bool | None = flag(
        "--untie/--no-untie", "Untie weights that the export merged. By default as in the source."
    )

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | given(input_shapes=input_shapes(self.input_shapes))


class BackwardOptions(Loading):
    """The backward pass."""

    rules: list[Path] | None = RULES
    stop: list[str] | None = option("NAME", "A tensor that no gradient passes.")
    detach: bool | None = flag(
        "--detach/--no-detach", "Stop gradients at each recorded detach. On by default."
    )
    padding_idx: list[str] | None = option(
        "TABLE=ROW", "An embedding's row that gets no gradient, or TABLE=none."
    )
    batch_norm: str | None = BATCH_NORM

    def keywords(self) -> dict[str, Any]:
        rows = named_values(self.padding_idx, "--padding-idx", _row, example="emb.weight=0")
        return super().keywords() | given(padding_idx=rows)


class Runtime(OptionGroup):
    """The runtime."""

    device: str | None = DEVICE
    threads: int | None = option("N", "CPU threads. By default one for each core.")
    kernels: Literal["auto", "native", "portable"] | None = option(
        None, "Run fused native kernels, or portable standard operators. By default auto."
    )
    custom_ops: list[Path] | None = CUSTOM_OPS


class Running(Runtime):
    """Running the model."""

    batch_size: int | None = BATCH_SIZE
    lora: Path | None = option("PATH", "Apply saved LoRA adapters, or PEFT's folder.", "--adapter")
    input_shapes: list[str] | None = INPUT_SHAPES

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | given(input_shapes=input_shapes(self.input_shapes))


def input_shapes(texts: list[str] | None) -> dict[str, list[int | str]]:
    return named_values(texts, "--input-shape", _sizes, example="x=batch,3,32")


def _sizes(text: str) -> list[int | str]:
    sizes = [size.strip() for size in text.split(",")] if text else []
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise ValueError(text)
    return [int(size) if size.isdecimal() else size for size in sizes]


def _row(text: str) -> int | None:
    return None if text == "none" else int(text)


def device_kind(device: str) -> Literal["cpu", "cuda"]:
    kind, colon, index = device.partition(":")
    if kind == "cuda" and (not colon or index.isdecimal()):
        return "cuda"
    if device == "cpu":
        return "cpu"
    raise OrtgradError(f'Unknown device "{device}". Use "cpu" or "cuda".')
