"""What a kernel's C source declares for Python to supply. Python gives names, and never an order.

`struct Arguments` has fields of `int64_t`, of `double` or of such structs, and arrays of these. An
array with no length must come last. `enum Helpers` names the functions that the kernel is handed.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from ortgrad.compiler.kernels.toolchain import headers

Arguments = Mapping[str, Any]
"""For each field a number, an enumerator's name, a mapping, a sequence, or None for zeros."""


def encoded(source: str, arguments: Arguments | None, struct: str = "Arguments") -> list[int]:
    """The struct as it lies in memory. Zeros fill an array that is not full."""
    fields, numbers = _fields(source, struct), []
    arguments = dict.fromkeys(fields) if arguments is None else arguments
    if arguments.keys() != fields.keys():
        raise TypeError(f"struct {struct} has the fields {[*fields]}, not {[*arguments]}")
    for name, (kind, length) in fields.items():
        items = [arguments[name]] if length is None else list(arguments[name] or ())
        if length and len(items) > length:
            raise TypeError(f"{name} of struct {struct} holds {length} items, not {len(items)}")
        for item in items:
            numbers += _words(source, item, kind)
        if length:
            numbers += _zeros(source, kind) * (length - len(items))
    return numbers


def decoded(source: str, numbers: Iterator[int], struct: str = "Arguments") -> Arguments:
    """The inverse of `encoded`. An array keeps the zeros that fill it."""

    def item(kind: str, rest: Iterator[int]) -> Any:
        if kind == "double":
            return float(np.int64(next(rest)).view(np.float64))
        return next(rest) if kind == "int64_t" else decoded(source, rest, kind)

    def field(kind: str, length: int | None) -> Any:
        if length == 0:
            return [item(kind, chain([first], numbers)) for first in numbers]
        return [item(kind, numbers) for _ in range(length)] if length else item(kind, numbers)

    return {name: field(*declared) for name, declared in _fields(source, struct).items()}


def enumerators(source: str, enum: str) -> list[str]:
    return re.findall(r"\w+", _find(source, rf"enum {enum} \{{([^}}]*)"))


def helper_names(source: str) -> list[str]:
    return enumerators(source, "Helpers")


def _words(source: str, item: Any, kind: str) -> list[int]:
    if kind == "double":
        return [int(np.float64(item or 0).view(np.int64))]
    return [_number(source, item)] if kind == "int64_t" else encoded(source, item, kind)


def _number(source: str, value: int | str | None) -> int:
    if not isinstance(value, str):
        return int(value or 0)
    return _find(source, rf"enum (?:\w+ )?\{{([^}}=]*)\b{value}\b").count(",")


@cache
def _fields(source: str, struct: str) -> dict[str, tuple[str, int | None]]:
    """Each field's type and length. The length is None for no array, and 0 for an open one."""
    body = _find(source, rf"struct {struct} \{{([^}}]*)|struct \{{([^}}]*)\}} {struct};")
    fields: dict[str, tuple[str, int | None]] = {}
    for kind, declarators in re.findall(r"(\w+) ([^;]*);", body):
        for name, is_array, length in re.findall(r"(\w+)(\[(\w*)\])?", declarators):
            digits = _find(source, rf"\b{length} = (\d+)") if length.isupper() else length
            fields[name] = kind, int(digits or 0) if is_array else None
    return fields


@cache
def _zeros(source: str, kind: str) -> list[int]:
    return _words(source, None, kind)


@cache
def _find(source: str, pattern: str) -> str:
    """What `pattern` captures in the source or its headers, outside of comments."""
    while (whole := re.sub(r'#include "(.*)"', lambda m: headers()[m[1]], source)) != source:
        source = whole
    if not (found := re.search(pattern, re.sub("//.*", "", source))):
        raise TypeError(f"a kernel's source has no declaration that matches {pattern}")
    return "".join(found.groups(""))
