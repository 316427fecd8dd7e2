"""Hidden folders for files that are being written, and clearing those that a kill left behind.

A writer holds a lock in its folder, which the system releases however the process ends. It is a
folder and not a file, because libraries put temporary files of their own beside what they write.
"""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME = ".ortgrad-{}.tmp"
_LOCK = "lock"
_ATTEMPTS = 20
_ABANDONED_AFTER = 24 * 3600  # seconds, for the plain files of version 0.1, which had no lock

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
        with lock:
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    for found in parent.glob(_NAME.format("[0-9a-f]" * 12)):
        with suppress(OSError):  # it is in use, or another user's
            if found.is_dir() and not found.is_symlink():
                _clear(found)
            elif time.time() - found.lstat().st_mtime > _ABANDONED_AFTER:
                found.unlink()


def _clear(folder: Path) -> None:
    """Only a writer makes the lock, once and before all else. So one that is gone stays gone."""
    if not any(folder.iterdir()):
        return folder.rmdir()  # which fails if the lock has come since
    with suppress(FileNotFoundError), (folder / _LOCK).open("r+b") as lock:
        _lock(lock)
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
