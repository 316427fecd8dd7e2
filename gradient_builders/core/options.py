"""The options of the runtime's own operators, which gain some with every release.

A rewrite's signature says which it knows: a parameter for each input and attribute, and a
`Literal` where only some values will do. For any other condition it raises `UnknownOption`.
The node then stays as it is, for the runtime to run, and a gradient through it is an error that
names the option.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from gradient_builders.core.node import Node
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.errors import plain, quoted


class UnknownOption(Exception):
    """The text names the option, as a phrase that can follow "ortgrad does not know"."""


def unknown_options(function: Callable[..., Any], node: Node) -> list[str]:
    """The inputs, attributes and values of `node` that the rewrite `function` does not declare."""
    if node.domain != MICROSOFT:
        return []  # ONNX's schemas are checked when a model is read
    parameters = _parameters(function)
    return [*_unknown_inputs(parameters, node), *_unknown_attributes(parameters, node)]


def setting(name: str, value: object) -> str:
    return f"{plain(name)}={quoted(value) if isinstance(value, str) else plain(value)[:80]}"


def _unknown_inputs(parameters: list[inspect.Parameter], node: Node) -> Iterator[str]:
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    for i, x in enumerate(node.inputs):
        if x is not None and (i >= len(positional) or positional[i].annotation is None):
            name = f", {positional[i].name}" if i < len(positional) else ""
            yield f"input {i}{name} ({quoted(x.name)})"


def _unknown_attributes(parameters: list[inspect.Parameter], node: Node) -> Iterator[str]:
    keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    for name, value in node.attrs.items():
        if name not in keywords or not _allows(keywords[name], value):
            yield setting(name, value)


def _allows(annotation: Any, value: object) -> bool:
    literals = [x for x in (annotation, *get_args(annotation)) if get_origin(x) is Literal]
    return not literals or any(value in get_args(literal) for literal in literals)


@cache
def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after the context."""
    return list(inspect.signature(function, eval_str=True).parameters.values())[1:]
