"""Arguments and options that several commands share. Repeatable ones default to None."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gradient_builders.errors import OrtgradError, quoted


def repeatable(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} Can be repeated.", show_default=False)


def _load_rules(files: list[Path] | None) -> list[Path]:
    for file in files or ():
        from ortgrad.rule_files import load_rules

        load_rules(file)
    return files or []  # an older typer fails on None


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
ModelOrFolder = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a model's folder.")
]
Of = Annotated[
    list[str] | None,
    repeatable("--of", "NAME", "A tensor to differentiate. By default, every float output."),
]
Wrt = Annotated[
    list[str] | None,
    repeatable("--wrt", "NAME", "An input, weight or inner tensor. By default, the parameters."),
]
Stop = Annotated[
    list[str] | None, repeatable("--stop", "NAME", "A tensor that no gradient passes.")
]
# The files have been run by the time that the command is called.
Rules = Annotated[
    list[Path] | None,
    typer.Option(
        "--rules",
        metavar="FILE.py",
        help="Python code to run, which registers gradient rules. Can be repeated.",
        callback=_load_rules,
    ),
]
Kernels = Annotated[
    Literal["auto", "native", "portable"],
    typer.Option("--kernels", help="Fused kernels in compiled C, or standard operators alone."),
]
CustomOps = Annotated[
    list[Path] | None, repeatable("--custom-ops", "LIB", "A compiled library of operators.")
]
InputShape = Annotated[
    list[str] | None,
    repeatable("--input-shape", "NAME=SIZES", "The shape of an input, such as x=batch,3,224,224."),
]
PaddingIdx = Annotated[
    list[str] | None,
    repeatable("--padding-idx", "TABLE=ROW", "An embedding's row that gets no gradient, or none."),
]
Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.")
]
DeviceKind = Annotated[
    str,
    typer.Option("--device", metavar="cpu|cuda", help="Where the graph will run. Needs no GPU."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def input_shapes(given: Iterable[str] | None) -> dict[str, list[int | str]]:
    """The values of `InputShape`, as the library takes them."""
    shapes: dict[str, list[int | str]] = {}
    for text in given or ():
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
            raise OrtgradError(
                f"--input-shape {quoted(text)} is not a name and sizes. Write it as x=batch,3,32."
            )
        shapes[name] = [int(size) if size.isdecimal() else size for size in sizes]
    return shapes


def padding_idx(given: Iterable[str] | None) -> dict[str, int | None]:
    """The values of `PaddingIdx`, as the library takes them."""
    rows: dict[str, int | None] = {}
    for text in given or ():
        table, _, row = text.rpartition("=")
        if not table or not (row == "none" or row.removeprefix("-").isdecimal()):
            raise OrtgradError(
                f"--padding-idx {quoted(text)} is not a table and a row. Write it as emb.weight=0."
            )
        rows[table] = None if row == "none" else int(row)
    return rows


def target(device: str) -> Literal["cpu", "cuda"]:
    """The value of `DeviceKind`, as the library takes it."""
    kind, colon, index = device.partition(":")
    if kind == "cuda" and (not colon or index.isdecimal()):
        return "cuda"
    if device == "cpu":
        return "cpu"
    raise OrtgradError(f'Unknown device {quoted(device)}. Use "cpu" or "cuda".')
