"""Paths, their errors, and writing so that a failure never leaves a file half written."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise OrtgradError(f"{quoted(path)} is no path. Give a str or a pathlib.Path.")
    return Path(path)


def as_paths(paths: StrPath | Iterable[StrPath] | None) -> list[Path]:
    several = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    return [as_path(path) for path in several if path is not None]


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Put the system's failures in words for users. Of a folder, name the file at fault."""
    try:
        yield
    except OSError as error:
        raise OrtgradError(
            f"Cannot read {quoted(error.filename or path)}: {error.strerror or error}. "
            "Check the path."
        ) from error


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Put the system's failures in words for users."""
    try:
        yield
    except OSError as error:
        raise OrtgradError(
            f"Cannot write {quoted(path)}: {error.strerror or error}. "
            "Choose another path, or free some space."
        ) from error


def check_writable(path: Path) -> None:
    """Try to make a file there, since permissions do not tell for root or on every file system."""
    with writing(path):
        _refuse_special(path)
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        trial = _temporary_in(folder)
        trial.touch()
        trial.unlink()


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block succeeds."""
    final = as_path(path)
    temporary = _temporary_in(final.parent)
    try:
        with writing(final):
            _refuse_special(final)
            final.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(final)
            _sync_folder(final.parent)
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _temporary_in(folder: Path) -> Path:
    return folder / f".ortgrad-{secrets.token_hex(6)}.tmp"


def _refuse_special(path: Path) -> None:
    """A rename would put a plain file in the place of a pipe, or of /dev/null."""
    if path.exists() and not path.is_file():
        raise OSError("it is a folder" if path.is_dir() else "it is not a plain file")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
