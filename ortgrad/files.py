"""Paths, their errors, and writing so that a failure never leaves a file half written."""

import itertools
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.guard import Kind, guarding, protect, refuse_input, reserve
from ortgrad.guard import StrPath as StrPath
from ortgrad.scratch import NEW, clear_abandoned, final_place, scratch_in


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise OrtgradError(f"{quoted(path)} is no path. Give a str or a pathlib.Path.")
    return Path(path)


def as_paths(paths: StrPath | Iterable[StrPath | None] | None) -> list[Path]:
    several = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    return [as_path(path) for path in several if path is not None]


@contextmanager
def reading(path: StrPath, kind: Kind = None) -> Iterator[None]:
    """Protect an input, and put the system's failures in words for users.

    Of a folder, the message names the file at fault, and the reader protects the files itself.
    """
    protect(as_path(path), kind=kind)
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
            f"Cannot write {quoted(final_place(Path(path)))}: {error.strerror or error}. "
            "Choose another path, or free some space."
        ) from error


def check_writable(path: StrPath) -> None:
    """Try to make a file there, since permissions do not tell for root or on every file system."""
    final = real_path(path)
    with writing(path):
        refuse_special(final)
        with scratch_in(next(parent for parent in final.parents if parent.exists())) as folder:
            (folder / "trial").touch()


def check_destination(path: StrPath, kind: Kind = None) -> None:
    """Refuse, before any work is done, an output that cannot be written or that is taken."""
    check_writable(path)
    reserve(path, kind)


@contextmanager
def protect_files(
    inputs: Iterable[StrPath | None] = (), outputs: Iterable[StrPath | None] = ()
) -> Iterator[None]:
    """Make one run of all calls in a `with` block: none may write over a file that another read.

    Args:
        inputs: Further files to protect, such as those that your own code opens.
        outputs: Files that the block will write. A bad path is refused before the work is done.
    """
    with guarding():
        protect(*as_paths(inputs))
        for path in as_paths(outputs):
            check_destination(path)
        yield


@contextmanager
def replacing(path: StrPath, kind: Kind = None) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block succeeds.

    A link is followed, and a file that is there already hands on its mode and its owner.
    """
    final = real_path(path)
    refuse_input(path, kind)
    with writing(path):
        refuse_special(final)
        final.parent.mkdir(parents=True, exist_ok=True)
        clear_abandoned(final.parent)
        with scratch_in(final.parent) as folder:
            temporary = folder / NEW
            temporary.touch()
            like = (final if final.exists() else temporary).stat()
            yield temporary
            sync_file(temporary)
            set_permissions(temporary, like)
            temporary.replace(final)
        sync_folder(final.parent)


def keep_beside(path: StrPath, label: str) -> Path:
    """Give a file that is about to be replaced a second name, which no other file has."""
    labels = (f"{label}-{n}" if n > 1 else label for n in itertools.count(1))
    names = (as_path(path).with_stem(f"{Path(path).stem}.{label}") for label in labels)
    kept = next(name for name in names if not os.path.lexists(name))
    link_or_copy(real_path(path), kept)
    return kept


def link_or_copy(source: Path, path: Path) -> None:
    try:
        path.hardlink_to(source)
    except OSError:  # not every file system has hard links
        with scratch_in(path.parent) as folder:
            shutil.copyfile(source, copy := folder / NEW)
            sync_file(copy)
            set_permissions(copy, source.stat())
            copy.rename(path)


def real_path(path: StrPath) -> Path:
    return Path(os.path.realpath(as_path(path)))


def set_permissions(path: Path, like: os.stat_result) -> None:
    """As far as the user's rights and the file system allow."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, like.st_gid), (like.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(like.st_mode))


def refuse_special(path: Path) -> None:
    """A rename would put a plain file in the place of a pipe, or of /dev/null."""
    if path.exists() and not path.is_file():
        raise OSError("it is a folder" if path.is_dir() else "it is not a plain file")


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Windows and some file systems cannot. The file is in its place all the same."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
