"""Reading users' text files."""

import logging
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import reading


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, with every kind of line end as a newline. A byte-order mark always counts."""
    with reading(path):
        return decode(path.read_bytes(), path, encoding)


def decode(content: bytes, path: Path, encoding: str | None) -> str:
    """As `read_text`, for all or part of the file at `path`."""
    from bs4 import UnicodeDammit  # a job on arrays runs without it

    encodings = [encoding] if encoding else ["utf-8", "windows-1252"]
    decoded = UnicodeDammit(content, user_encodings=encodings)
    # The library never fails: past what it is given, it guesses. That is no text to train on.
    tries = len(decoded.tried_encodings) if decoded.markup else 1
    if tries > (1 if decoded.detector.sniffed_encoding else len(encodings)):
        raise OrtgradError(
            f"Cannot decode {quoted(path)} as {decoded.detector.sniffed_encoding or encodings[0]}. "
            "Save it as UTF-8, or give its encoding."
        )
    text = decoded.unicode_markup or ""
    del decoded, content  # both hold the bytes
    if "\0" in text:
        raise OrtgradError(
            f"{quoted(path)} is not plain text. Save it as UTF-8 text, or give its encoding."
        )
    if tries > 1:
        logging.getLogger("ortgrad").warning(
            "%s is not UTF-8, so it is read as Windows-1252. Give its encoding if that is wrong.",
            quoted(path),
        )
    return text.strip("\ufeff\x1a").replace("\r\n", "\n").replace("\r", "\n")
