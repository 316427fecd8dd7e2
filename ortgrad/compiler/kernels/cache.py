"""The folder of compiled kernels, which any number of processes may share.

Each file ends with the SHA-256 of the rest, which a loader ignores. Loading a library that is cut
short kills the process, so a file that fails the check is compiled again.
"""

import hashlib
import itertools
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import check_writable, replacing

CHECKSUM_BYTES = 32
_MOST_BYTES = 1 << 27
_TRIM_EVERY = 100  # new files, starting with a process's first
_IN_USE_SECONDS = 600  # another process may be about to load a file that it has just found
_ENTRY = re.compile(r"[0-9a-f]{40}\.(so|cubin|verdict)")

_written = itertools.count()


def cached(folder: Path, identity: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file for `identity`. Unless it is there and intact, `make` writes it to a given path."""
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    path = folder / f"{digest[:40]}{suffix}"
    with suppress(OSError):
        os.utime(path)  # the time of last use, since many file systems keep no access time
        content = path.read_bytes()
        if _checksum(content[:-CHECKSUM_BYTES]) == content[-CHECKSUM_BYTES:]:
            return path
    with replacing(path) as temporary:  # it appears whole or not at all, whoever else is making it
        make(temporary)
        with temporary.open("rb+") as file:
            file.write(_checksum(file.read()))
    if next(_written) % _TRIM_EVERY == 0:
        _trim(folder)
    return path


def cache_folder() -> Path:
    """What lies there is run, so nobody else may write to it. Failing that, nothing is kept."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("ORTGRAD_CACHE") or Path(home, "ortgrad"), "kernels").absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        check_writable(folder / "trial")
        status = folder.stat()
        if sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return folder
    except (OSError, OrtgradError):
        pass
    logging.getLogger("ortgrad").warning(
        "Kernels are compiled anew in each run, since %s is not a writable folder of yours alone. "
        "Name another in $ORTGRAD_CACHE.",
        quoted(folder),
    )
    return Path(_temporary_folder().name)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _trim(folder: Path) -> None:
    """Deletes the least recently used kernels that do not fit the bound."""
    found = {}
    for path in folder.iterdir():
        with suppress(OSError):  # another process has deleted it
            if _ENTRY.fullmatch(path.name):
                found[path] = path.stat()
    total = 0
    for path in sorted(found, key=lambda path: -found[path].st_mtime):
        total += found[path].st_size
        with suppress(OSError):
            if total > _MOST_BYTES and time.time() - path.stat().st_mtime > _IN_USE_SECONDS:
                path.unlink()


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ortgrad-", ignore_cleanup_errors=True)
