"""Hidden folders for files that are being written, and clearing those that a kill left behind.

A writer holds a lock in its folder, which the system releases however the process ends. It is a
folder and not a file, because libraries put temporary files of their own beside what they write.

Its contents tell how far `swap_in` has come. Whoever clears the folder first settles that: the old
files go back, unless all of them were out, in which case the new ones go in.
"""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

NEW = "new"
"""The file, or the folder of files, that is being written."""

_NAME = ".ortgrad-{}.tmp"
_ANY_NAME = _NAME.format("[0-9a-f]" * 12)
_LOCK, _OLD, _READY, _DONE = "lock", "old", "ready", "done"
_ATTEMPTS = 20

if sys.platform == "win32":
    import msvcrt

    _MODE = 0o777  # with 0o700, a file would take an access list of its own along when renamed

    def _lock(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    _MODE = 0o700

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A new folder, which is removed afterwards with all that is in it."""
    folder, lock = _claim(parent)
    try:
        yield folder
    finally:
        with suppress(OSError):  # what cannot be settled now is left for the next writer
            with lock:
                _settle(folder)
            shutil.rmtree(folder, ignore_errors=True)


def is_scratch(name: str) -> bool:
    return fnmatchcase(name, _ANY_NAME)


def final_place(path: Path) -> Path:
    """Where a file in a scratch folder's `NEW` is bound for. Any other path is its own."""
    for staged in path.parents:
        if staged.name == NEW and is_scratch(staged.parent.name):
            return staged.parent.parent / path.relative_to(staged)
    return path


def files_in(folder: Path) -> Iterator[Path]:
    """All below `folder` but folders, relative to it. No link is followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from (entry.name / name for name in files_in(folder / entry.name))
            else:
                yield Path(entry.name)


def swap_in(scratch: Path, leaving: Iterable[Path]) -> None:
    """Take `leaving` out of the folder that `scratch` is in, and put the files of `NEW` there.

    Old and new files are never in it together, and a model is there only with all that it needs.
    """
    folder, new, ready = scratch.parent, scratch / NEW, scratch / _READY
    coming, leaving = _models_last(files_in(new)), _models_last(leaving)[::-1]
    _move(leaving, folder, scratch / _OLD)
    new.rename(ready)
    try:
        _move(coming, ready, folder)
    except OSError:
        _move(coming[::-1], folder, ready)
        ready.rename(new)
        raise
    for emptied in sorted({parent for name in leaving for parent in name.parents[:-1]})[::-1]:
        with suppress(OSError):
            (folder / emptied).rmdir()


def _settle(scratch: Path) -> None:
    old, ready = scratch / _OLD, scratch / _READY
    source = ready if ready.exists() else old
    if source.is_dir() and not source.is_symlink():
        _move(_models_last(files_in(source)), source, scratch.parent)
    if old.exists():
        old.rename(scratch / _DONE)  # or they would come back, if `ready` were cleared first


def _move(names: Iterable[Path], source: Path, target: Path) -> None:
    """It replaces nothing, and follows no link: a downloaded folder may hold a forged scratch."""
    for name in names:
        if any((target / parent).is_symlink() for parent in name.parents[:-1]):
            raise OSError(f"{name} lies behind a link")
        if not os.path.lexists(target / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(target / name)


def _models_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.suffix == ".onnx", name))


def clear_abandoned(parent: Path) -> None:
    for found in parent.glob(_ANY_NAME):
        with suppress(OSError):  # it is in use, or another user's
            if found.is_dir() and not found.is_symlink():
                _clear(found)


def _clear(folder: Path) -> None:
    """Only a writer makes the lock, once and before all else. So one that is gone stays gone."""
    if not any(folder.iterdir()):
        return folder.rmdir()  # which fails if the lock has come since
    with suppress(FileNotFoundError), (folder / _LOCK).open("r+b") as lock:
        _lock(lock)
        _settle(folder)
        shutil.rmtree(folder, ignore_errors=True)
    return shutil.rmtree(folder)  # Windows and NFS keep a file for as long as it is open


def _claim(parent: Path) -> tuple[Path, BinaryIO]:
    """Until it is locked, another process may take the folder for abandoned. Then try again."""
    for _ in range(_ATTEMPTS):
        folder = parent / _NAME.format(secrets.token_hex(6))
        folder.mkdir(_MODE)
        with suppress(FileNotFoundError):
            lock = (folder / _LOCK).open("ab")
            if not _is_held(lock) and os.path.lexists(lock.name):
                return folder, lock
            lock.close()
        shutil.rmtree(folder, ignore_errors=True)
    raise OSError("no temporary folder can be locked there")


def _is_held(lock: BinaryIO) -> bool:
    """Take the lock if nobody has it. Where there are no locks, nobody clears folders either."""
    try:
        _lock(lock)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
