"""Refusing an unknown or a bad option by its name."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real

from gradient_builders.errors import OrtgradError
from ortgrad.graph.names import listing, select


def check_keywords(
    function: Callable[..., object], given: Iterable[str], known: Iterable[str]
) -> None:
    """For a function that hands `**given` on, where Python would blame a private one."""
    own = inspect.signature(function).parameters.values()
    names = dict.fromkeys([*(p.name for p in own if p.kind != p.VAR_KEYWORD), *known])
    select(given, names, f"option of {function.__name__}()", globs_over=())


def check_number(name: str, value: object, least: float = 0, below: float = math.inf) -> None:
    if not (isinstance(value, Real) and least <= float(value) < below):
        limit = f" and below {below}" if below < math.inf else ""
        raise OrtgradError(f"{name} is {value!r}. Give a number of at least {least}{limit}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if getattr(value, "shape", ()):  # as in fit(x, y)
        raise OrtgradError(
            f"{name} is an array. Give inputs and labels together, in one dict, and a whole "
            f"number as {name}."
        )
    if not (isinstance(value, Integral) and least <= int(value) < 2**63):
        raise OrtgradError(f"{name} is {value!r}. Give a whole number from {least} to 2**63 - 1.")


def require_positive(option: str, value: object) -> None:
    holds = isinstance(value, Real) and 0 < float(value) < math.inf
    require(holds, option, value, "a positive number")


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, option, value, listing(choices, "or"))


def require(holds: bool, option: str, value: object, expected: str) -> None:
    if not holds:
        raise OrtgradError(f"{option} is {value!r}, but must be {expected}.")
