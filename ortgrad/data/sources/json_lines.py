"""The objects of a JSON or JSON Lines file, one after another or in an array."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.sources import records
from ortgrad.data.sources.records import FORM, MOST_LINE_BYTES, RecordBlock, Records
from ortgrad.files import reading

_NEXT_VALUE = re.compile(r"[^\s\ufeff\x1a]")  # files that were joined keep their marks
_BLANK = b" \t\r\n\xef\xbb\xbf"


def json_blocks(path: Path, encoding: str | None) -> Iterator[RecordBlock]:
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))
        read = partial(_read, path, encoding)
        if not _has_an_object_per_line(file):
            yield RecordBlock(partial(read, 0, -1, 1), path.stat().st_size)
            return
        offset, line = file.seek(0), 1
        while content := file.read(records.BLOCK_BYTES) + file.readline(MOST_LINE_BYTES + 1):
            last = content.rfind(b"\n", 0, -1) + 1
            if len(content) - last > MOST_LINE_BYTES:
                number = line + content.count(b"\n", 0, last)
                raise OrtgradError(
                    f"Line {number} of {quoted(path)} is over {MOST_LINE_BYTES >> 20} MB long. "
                    "Split its text into several examples."
                )
            yield RecordBlock(partial(read, offset, len(content), line), len(content))
            offset, line = offset + len(content), line + content.count(b"\n")


def _has_an_object_per_line(file: BinaryIO) -> bool:
    """An array, indented objects or UTF-16 cannot be cut at a newline's byte."""
    file.seek(0)
    lines = iter(partial(file.readline, MOST_LINE_BYTES), b"")
    line = next((line for line in lines if line.strip(_BLANK)), b"")
    if len(line) == MOST_LINE_BYTES:
        return line.lstrip(_BLANK).startswith(b"{")
    try:
        return isinstance(json.loads(line.decode("utf-8-sig", "replace")), dict)
    except (ValueError, RecursionError):
        return False


def _read(path: Path, encoding: str, offset: int, size: int, line: int) -> Iterator[Records]:
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        try:
            text = file.read(size).decode(encoding)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise OrtgradError(
                f"Line {line} of {quoted(path)} is not {error.encoding.upper()}: {error.reason}. "
                "Correct that line, or give the file's encoding."
            ) from error
        except (LookupError, UnicodeError) as error:
            raise OrtgradError(f"Cannot decode {quoted(path)}: {quoted(error)}.") from error
    if placed := list(_parse(text, path, line)):
        units, numbers, values = zip(*placed, strict=True)
        name = quoted(path)
        yield Records(values, lambda row: f"{units[row]} {numbers[row]} of {name}", path.parent)


def _parse(text: str, path: Path, line: int) -> Iterator[tuple[str, int, Any]]:
    """Each value with the line that it starts on, counted from `line`, and each item of a list."""
    decoder = json.JSONDecoder(strict=False)
    start = end = count = 0
    lines_before = line - 1
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = "too deep or long"
            if isinstance(error, json.JSONDecodeError):
                problem = f"{error.msg}: line {lines_before + error.lineno} column {error.colno}"
            raise OrtgradError(
                f"Cannot read what starts on line {line} of {quoted(path)} as JSON: "
                f"{problem}. {FORM}"
            ) from error
        for record in value if isinstance(value, list) else [value]:
            count += 1
            yield ("line", line, record) if record is value else ("item", count, record)
