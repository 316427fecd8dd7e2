"""Settings that are given by name: KEY=VALUE pairs, and the file of `--config`."""

import difflib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import typer

from ortgrad import OrtgradError


def named_values(
    pairs: list[str] | None, flag: str, parse: Callable[[str], Any], example: str, unnamed: str = ""
) -> dict[str, Any]:
    """NAME=VALUE pairs, parsed. A value alone is refused, unless `unnamed` gives it a name."""
    found = {}
    for text in pairs or ():
        name, _, value = text.rpartition("=")
        try:
            if not (name := name or unnamed):
                raise ValueError("no name")
            found[name] = parse(value)
        except ValueError as error:
            raise _not_a_pair(flag, text, example) from error
    return found


def settings(pairs: Iterable[str] | None, flag: str) -> dict[str, Any]:
    """KEY=VALUE pairs, whose values are numbers, true, false or lists as TOML writes them."""
    import tomllib

    found: dict[str, Any] = {}
    for text in pairs or ():
        try:
            found |= tomllib.loads(text)
        except ValueError as error:
            raise _not_a_pair(flag, text, "eps=1e-6") from error
    return {key.replace("-", "_"): value for key, value in found.items()}


def _not_a_pair(flag: str, text: str, example: str) -> OrtgradError:
    return OrtgradError(f'{flag} "{text}" is not a name and a value. Write it as {example}.')


def check_keys(keys: Iterable[str], known: Collection[str], what: str) -> None:
    for key in keys:
        if key not in known:
            [nearest] = difflib.get_close_matches(key, known, n=1, cutoff=0)
            raise OrtgradError(f'"{key}" is no {what}. Did you mean "{nearest}"?')


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """The file's values become the defaults: the command line wins, and both are checked alike."""
    if path is None:
        return None
    import tomllib

    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OrtgradError(f'Cannot read "{path}" as TOML: {reason}.') from error
    table = {key.replace("_", "-"): value for key, value in table.items()}
    known = {p.opts[0].lstrip("-"): p for p in context.command.params if p.name != "config"}
    check_keys(table, known, f'option (in "{path}")')
    context.default_map = {}
    for key, value in table.items():
        parameter, values = known[key], value if isinstance(value, list) else [value]
        if any(isinstance(v, list | dict) for v in values) or (
            isinstance(value, list) and not parameter.multiple
        ):
            kind = "a list of plain values" if parameter.multiple else "one plain value"
            raise OrtgradError(f'"{key}" in "{path}" must be {kind}.')
        texts = [v if isinstance(v, bool) and parameter.is_flag else str(v) for v in values]  # type: ignore[attr-defined]
        context.default_map[parameter.name or ""] = texts if parameter.multiple else texts[0]
    return path


CONFIG = typer.Option(
    None,
    metavar="FILE.toml",
    help="A file of options, by their long names. The command line wins.",
    callback=_read_config,
    is_eager=True,
)
