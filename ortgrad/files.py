"""Writing files so that a failure never leaves one half written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block succeeds."""
    final = Path(path)
    temporary = final.parent / f".ortgrad-{secrets.token_hex(6)}.tmp"
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(final)
        _sync_folder(final.parent)
    except OSError as error:
        raise OrtgradError(
            f"Cannot write {quoted(final)}: {error.strerror or error}. "
            "Choose another path, or free some space."
        ) from error
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
