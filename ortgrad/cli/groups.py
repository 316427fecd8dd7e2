"""Declaring options, in groups that commands share and that `--help` lists under headings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand


def option(metavar: str | None, text: str, *names: str, default: Any = None) -> Any:
    """The flag is named after the attribute or the parameter, unless `names` are given."""
    return typer.Option(default, *names, metavar=metavar, help=text, show_default=False)


def flag(name: str, text: str, default: bool | None = None) -> Any:
    return option(None, text, name, default=default)


def given(**values: Any) -> dict[str, Any]:
    """Without the options that were left out, for which the library's defaults hold."""
    return {name: value for name, value in values.items() if value not in (None, [], {})}


class OptionGroup:
    """A subclass declares options as attributes. Its docstring is their heading in `--help`."""

    def __init__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    def keywords(self) -> dict[str, Any]:
        """The options as the library takes them. By default each attribute is a keyword."""
        return given(**vars(self))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the options of each `OptionGroup` among a command's parameters, in its place."""
    flat, headings = [], {}
    groups: dict[str, tuple[type[OptionGroup], list[str]]] = {}
    for own in inspect.signature(command).parameters.values():
        if OptionGroup not in getattr(group := own.annotation, "__mro__", ()):
            flat.append(own.replace(kind=own.KEYWORD_ONLY))
            continue
        groups[own.name] = group, (members := [])
        for base in group.__mro__:
            for name, kind in inspect.get_annotations(base).items():
                info = getattr(base, name)
                flat.append(
                    inspect.Parameter(name, own.KEYWORD_ONLY, default=info, annotation=kind)
                )
                headings[name] = (base.__doc__ or "").rstrip(".")
                members.append(name)

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, (group, members) in groups.items():
            values[name] = group({member: values.pop(member) for member in members})
        command(**values)

    vars(call).update(__signature__=inspect.Signature(flat), headings=headings)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


class Command(TyperCommand):
    """Lists options under headings. Typer does so only with rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = getattr(self.callback, "headings", {})
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = headings.get(parameter.name, f"{parameter.param_type_name.title()}s")
                text = record[1] + (" Can be repeated." if parameter.multiple else "")
                sections.setdefault(heading, []).append((record[0], text))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)
