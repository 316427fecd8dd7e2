"""Groups of options that several commands share, and options from a TOML file."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.guard import protect


def option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses, whose fields are its options."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(own[name].annotation).parameters
        for name, parameter in own.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in own
        for parameter in groups.get(name, {name: own[name]}).values()
    ]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, members in groups.items():
            given[name] = own[name].annotation(**{member: given.pop(member) for member in members})
        command(**given)

    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Its values become the defaults, so the command line wins, and both are checked alike."""
    if path is None:
        return None
    import tomllib

    from ortgrad.graph.names import select

    protect(path)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OrtgradError(f"Cannot read {quoted(path)} as TOML: {reason}.") from error
    known = {p.opts[0].lstrip("-"): p for p in context.command.params if p.name != "config"}
    context.default_map = {}
    for key, value in table.items():
        [flag] = select(key.replace("_", "-"), known, f"option (in {quoted(path)})", globs_over=())
        parameter, values = known[flag], value if isinstance(value, list) else [value]
        if any(isinstance(v, list | dict) for v in values) or (
            isinstance(value, list) and not parameter.multiple
        ):
            kind = "a list of plain values" if parameter.multiple else "one plain value"
            raise OrtgradError(f"{quoted(key)} in {quoted(path)} must be {kind}.")
        texts = [v if isinstance(v, bool) and parameter.is_flag else str(v) for v in values]  # type: ignore[attr-defined]
        context.default_map[parameter.name or ""] = texts if parameter.multiple else texts[0]
    return path


Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE.toml",
        help="Options, by their long names. The command line wins.",
        callback=_read_config,
        is_eager=True,
    ),
]


def settings(given: list[str] | None, flag: str) -> dict[str, Any]:
    """KEY=VALUE pairs, whose values are numbers, true, false or lists as TOML writes them."""
    import tomllib

    found: dict[str, Any] = {}
    for text in given or ():
        try:
            found |= tomllib.loads(text)
        except ValueError as error:
            raise OrtgradError(
                f"{flag} {quoted(text)} is not a name and a value. Write it as eps=1e-6."
            ) from error
    return {key.replace("-", "_"): value for key, value in found.items()}
