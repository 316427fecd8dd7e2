"""The guard that keeps a run from writing over a file that it reads.

Whatever opens a user's file calls `protect`, and `files.replacing` makes every write. Both speak
to the guards that are active, so neither needs to know the other. A command has one guard, and so
has each object that writes later than it reads, such as a `Trainer`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from gradient_builders.errors import OrtgradError, quoted

StrPath = str | os.PathLike[str]

Kind = Literal["checkpoint", "adapter", "model"] | None
"""An input that has a kind may be replaced by a newer file of the same kind."""

_Identity = tuple[int, int]  # the device and the inode, which all links to a file share


@dataclass(eq=False, repr=False)
class Guard:
    """The files of one run. An input is listed by name too, in case it is made anew."""

    inputs: dict[str | _Identity, tuple[str, Kind]] = field(default_factory=dict)
    outputs: dict[str, Kind] = field(default_factory=dict)  # by their real paths
    data: set[str] = field(default_factory=set)  # the inputs that hold examples, likewise

    def forget(self, path: StrPath) -> None:
        identity = _identity(path)
        self.inputs = {k: x for k, x in self.inputs.items() if _identity(x[0]) != identity}


PROCESS = Guard()
"""For files that every later run depends on, as on those of `load_rules`."""

_active: ContextVar[tuple[Guard, ...]] = ContextVar("guards", default=())


@contextmanager
def guarding(guard: Guard | None = None) -> Iterator[Guard]:
    """Activate a guard, by default a new one, beside those that are active already."""
    guard = guard or Guard()
    token = _active.set((*_active.get(), guard))
    try:
        yield guard
    finally:
        _active.reset(token)


def innermost() -> Guard:
    """For a result that outlives the call which read its files."""
    return next(reversed(_active.get()), Guard())


def protect(*paths: StrPath, kind: Kind = None) -> None:
    """Note files that are being read. What is missing is for the reader to report."""
    guards = _active.get()
    planned = {_identity(name): own for guard in guards for name, own in guard.outputs.items()}
    for path in paths if guards else ():
        if (identity := _identity(path)) is None:
            continue
        if identity in planned and not (kind and planned[identity] == kind):
            raise _is_input(path)
        name = os.path.abspath(path)  # noqa: PTH100 (resolving a million images' links is slow)
        for guard in guards:
            if kind is None or name not in guard.inputs:
                guard.inputs[name] = guard.inputs[identity] = name, kind


def mark_as_data(path: StrPath) -> None:
    """So that no export takes the file along, whatever it is called."""
    for guard in _active.get():
        guard.data.add(os.path.realpath(path))


def is_data(path: StrPath) -> bool:
    return any(os.path.realpath(path) in guard.data for guard in _active.get())


def is_protected(path: StrPath, kind: Kind = None) -> bool:
    """Whether a write of that kind would destroy an input, under whichever name."""
    if (identity := _identity(path)) is None:
        return False
    keys = identity, os.path.abspath(path), os.path.realpath(path)  # noqa: PTH100
    guards = PROCESS, *_active.get()
    found = (guard.inputs[key] for guard in guards for key in keys if key in guard.inputs)
    # The inode of a deleted input may have gone to another file.
    return any(_identity(name) == identity and not (kind and own == kind) for name, own in found)


def refuse_input(path: StrPath, kind: Kind = None) -> None:
    if is_protected(path, kind):
        raise _is_input(path)


def reserve(path: StrPath, kind: Kind = None) -> None:
    """Note an output ahead of time, so that a clash is refused before the work and not after it."""
    refuse_input(path, kind)
    outputs, name = innermost().outputs, os.path.realpath(path)
    for other in outputs:  # a file's path cannot be that of another's folder either
        outer, inner = sorted([name, other], key=len)
        if PurePath(inner).is_relative_to(outer):
            shown = quoted(path if outer == name else outer)
            raise OrtgradError(f"{shown} is named for two outputs. Give each its own path.")
    outputs[name] = kind


def is_reserved(path: StrPath) -> bool:
    return any(os.path.realpath(path) in guard.outputs for guard in _active.get())


def _identity(path: StrPath) -> _Identity | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_dev, status.st_ino
    return None


def _is_input(path: StrPath) -> OrtgradError:
    return OrtgradError(f"The output {quoted(path)} is also an input. Choose another path.")
