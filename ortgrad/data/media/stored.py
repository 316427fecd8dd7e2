"""An image or a recording as a record holds it: a path, a file's bytes, or already decoded."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.sources.records import Records
from ortgrad.guard import protect


class Stored(NamedTuple):
    content: Any
    name: str | None
    """Its path, as the user gave it."""
    place: str
    """What an error calls it."""

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if not isinstance(self.content, Path):
            raise ValueError(f"{self.content!r:.60} is neither a path nor a file's bytes")
        if not self.content.is_file():  # a pipe would never answer
            raise ValueError("there is no such file")
        return self.content.open("rb")


def stored_in(records: Records, key: str, option: str) -> list[Stored]:
    found = []
    for row, value in enumerate(records.values(key, option)):
        name = value.get("path") if isinstance(value, Mapping) else value
        name = os.fspath(name) if isinstance(name, str | os.PathLike) else None
        content = value
        if isinstance(value, Mapping) and value.get("array") is None:
            content = value.get("bytes") or name
        if name and isinstance(content, str | os.PathLike):
            found.append(Stored(path := records.folder / name, name, quoted(path)))
        elif content is None or isinstance(content, str):
            raise OrtgradError(f"{quoted(key)} is empty in {records.locate(row)}. Remove that row.")
        else:
            found.append(Stored(content, name, f"{quoted(key)} in {records.locate(row)}"))
    protect(*(x.content for x in found if isinstance(x.content, Path)))
    return found
