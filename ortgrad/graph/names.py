"""Choosing things by name, and making up names."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from gradient_builders.errors import OrtgradError, quoted

Patterns = str | Iterable[str]


def select(
    patterns: Patterns,
    names: Collection[str],
    what: str,
    *,
    globs_over: Collection[str] | None = None,
) -> list[str]:
    """The names that `patterns` pick, in their order. An exact name wins over a glob.

    `what` says what the names are, for the error. Globs look only at `globs_over`, if it is given.
    """
    chosen: dict[str, None] = {}
    for pattern in as_patterns(patterns, what):
        if pattern in names:
            chosen[pattern] = None
            continue
        candidates = names if globs_over is None else globs_over
        if not (matches := [name for name in candidates if fnmatchcase(name, pattern)]):
            near = difflib.get_close_matches(pattern, names, n=3, cutoff=0.5)
            hint = (
                f"Did you mean {listing(near, 'or')}?" if near else f"There are: {listing(names)}."
            )
            raise OrtgradError(f"{quoted(pattern)} matches no {what}. {hint}")
        chosen.update(dict.fromkeys(matches))
    return list(chosen)


def as_patterns(patterns: Patterns | None, what: str) -> list[str]:
    if patterns is None:
        return []
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    given: list[Any] = [patterns] if is_one else list(patterns)
    for pattern in given:
        if not isinstance(pattern, str):
            raise OrtgradError(
                f"A value of type {type(pattern).__name__} names no {what}. Give names as strings."
            )
    return given


def listing(names: Collection[str], conjunction: str = "and", most: int = 6) -> str:
    """Some names, for a message."""
    shown = [quoted(name) for name, _ in zip(names, range(most), strict=False)]
    if len(names) > most:
        shown.append(f"{len(names) - most} more")
    if len(shown) < 2:
        return shown[0] if shown else "none"
    return f"{', '.join(shown[:-1])} {conjunction} {shown[-1]}"


def attention_masks(inputs: Iterable[str]) -> list[str]:
    """Those that mark a row's real tokens or samples, by Transformers' name or by BERT's."""
    return [name for name in inputs if name.endswith(("attention_mask", "input_mask"))]


class Namer:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._next_suffix = dict.fromkeys(taken, 1)

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._next_suffix:
            name = f"{wanted}_{self._next_suffix[wanted]}"
            self._next_suffix[wanted] += 1
        self._next_suffix[name] = 1
        return name


def owner(node_name: str, names: Collection[str]) -> str | None:
    """Which of the model's nodes a node was made for: it has that name, and perhaps more."""
    prefixes = [*accumulate(node_name.split("/"), "{}/{}".format)][::-1]
    return next((n for p in prefixes for n in (p, p.removesuffix("_grad")) if n in names), None)
