"""Finding the table in a CSV or TSV file: its delimiter, its header and its rows."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4 import UnicodeDammit

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Locate
from ortgrad.data.reading import loose, tidy

_DELIMITERS = "\t;|,"  # on a tie the comma loses, as it may be a decimal mark
_ROWS_SAMPLED = 100
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


class Table(NamedTuple):
    names: list[str]
    columns: list[Any]
    rows: int
    source: str
    """What messages call it."""
    locate: Locate
    delimiter: str | None = None


class _Dialect(NamedTuple):
    header_has_known_name: bool
    regularity: float
    """The part of the rows from the header on that have the usual number of cells."""
    delimiter: str
    header_index: int
    header: list[str]
    width: int


def read_delimited(
    path: Path, known_names: Sequence[str], encoding: str | None, *, of_texts: bool = False
) -> Table:
    """Every cell as trimmed text. `known_names` help to tell the header from titles above it.

    Rows are numbered as a spreadsheet shows them, counting titles and empty rows. A table
    `of_texts` has its cells trimmed only if the header has a space after its delimiters.
    """
    content = _text(path, encoding).encode()
    content += b"\n\n"  # only an open quotation mark can swallow the empty row
    known = set(map(loose, known_names))
    dialects = [dialect for d in _DELIMITERS if (dialect := _dialect(content, d, known))]
    if not dialects:
        raise OrtgradError(f"{quoted(path)} is empty. Give a header and at least one row.")
    dialect = max(dialects, key=lambda dialect: (dialect.width > 1, *dialect[:2]))
    names = [tidy(name) for name in dialect.header]
    numbered = names == [str(index) for index in range(len(names))]  # pandas' default names
    if not (dialect.header_has_known_name or numbered) and _NUMBER.fullmatch(names[0]):
        raise OrtgradError(
            f"{quoted(path)} has no header: row {dialect.header_index + 1} starts with a number. "
            "Add a first row that names the columns."
        )
    if of_texts and dialect.width == 1 and not dialect.header_has_known_name:
        raise OrtgradError(
            f"{quoted(path)} starts with {quoted(names[0])}, which may be a text or a header. Add "
            'a first row "text", or name that column with the columns option.'
        )

    columns, numbers = _parse(content, dialect, path)
    header = next(line for line in io.BytesIO(content) if line.strip())
    keeps_spaces = of_texts and f"{dialect.delimiter} ".encode() not in header
    del content
    keep = np.zeros(len(numbers), bool)
    for index in range(dialect.width):  # in place, so that the table is never in memory twice
        keep |= _filled(trimmed := _trimmed(columns[index]))
        columns[index] = columns[index] if keeps_spaces else trimmed
    if len(names) < dialect.width and (beyond := _filled(columns[-1])).any():
        counting = [str(number) for number in range(1, keep.sum() + 1)]
        if columns[0].filter(keep).to_pylist() != counting:
            raise OrtgradError(
                f"Row {numbers[beyond.argmax()]} of {quoted(path)} has more cells than the "
                "header has names. Name every column, and put cells that hold a "
                f"{quoted(dialect.delimiter)} in quotation marks."
            )
        names.insert(0, "")  # R gives its column of row numbers no name
    names += [""] * (dialect.width - len(names))
    for index in range(dialect.width):
        columns[index] = columns[index].filter(keep)
    used = [i for i in range(dialect.width) if names[i] or _filled(columns[i]).any()]
    numbers = numbers[keep]
    return Table(
        [names[index] for index in used],
        [columns[index] for index in used],
        len(numbers),
        quoted(path),
        lambda row: f"row {numbers[row]} of {quoted(path)}",
        dialect.delimiter,
    )


def _text(path: Path, encoding: str | None) -> str:
    """With every kind of line end as a newline. A byte-order mark always counts."""
    encodings = [encoding] if encoding else ["utf-8", "windows-1252"]
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=encodings)
    # The library never fails: past what it is given, it guesses. That is no text to train on.
    tries = len(decoded.tried_encodings) if decoded.markup else 1
    if tries > (1 if decoded.detector.sniffed_encoding else len(encodings)):
        raise OrtgradError(
            f"Cannot decode {quoted(path)} as {decoded.detector.sniffed_encoding or encodings[0]}. "
            "Save it as UTF-8, or give its encoding."
        )
    text = decoded.unicode_markup or ""
    del decoded  # it holds the bytes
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


def _rows(lines: io.BytesIO, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(map(bytes.decode, lines), delimiter=delimiter, skipinitialspace=True)


def _dialect(content: bytes, delimiter: str, known: set[str]) -> _Dialect | None:
    """How the file's first rows look if this is their delimiter."""
    try:
        sample = list(islice(_rows(io.BytesIO(content), delimiter), _ROWS_SAMPLED))
    except csv.Error:  # a cell too long to be one
        return None
    filled = {index: sum(bool(cell.strip()) for cell in row) for index, row in enumerate(sample)}
    rows = {index: sample[index] for index, count in filled.items() if count}
    if not rows:
        return None
    usual = Counter(filled[index] for index in reversed(rows)).most_common(1)[0][0]
    full = [index for index in rows if filled[index] >= max(usual - 1, min(usual, 2))]
    named = [index for index in full if known.intersection(map(loose, rows[index]))]
    header = (named or full)[0]
    widths = Counter(len(rows[index]) for index in reversed(rows) if index >= header)
    width, count = widths.most_common(1)[0]
    # The header says how wide the table is, give or take an unnamed column at either end.
    names = rows[header]
    if not (width == len(names) + 1 or width == len(names) - 1 == filled[header]):
        width = len(names)
    return _Dialect(bool(named), count / widths.total(), delimiter, header, names, width)


def _parse(content: bytes, dialect: _Dialect, path: Path) -> tuple[list[Any], Array]:
    """The columns under the header, and each row's number."""
    lines = io.BytesIO(content)
    list(islice(_rows(lines, dialect.delimiter), dialect.header_index + 1))
    first = dialect.header_index + 2
    irregular: list[Any] = []

    def set_aside(row: Any) -> str:
        irregular.append(row)
        return "skip"

    names = [str(index) for index in range(dialect.width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)[lines.tell() :]),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        raise OrtgradError(
            f"Cannot read {quoted(path)} as a table: {quoted(error)}. Check its quotation marks."
        ) from error
    for row in irregular:
        if row.text.replace(dialect.delimiter, "").strip():
            raise OrtgradError(
                f"Row {first + row.number - 1} of {quoted(path)} has {row.actual_columns} cells "
                f"where {dialect.width} are expected: {quoted(row.text)}. Correct or remove it, "
                f"and put cells that hold a {quoted(dialect.delimiter)} in quotation marks."
            )
    numbers = first + np.arange(table.num_rows + len(irregular))
    if not table.num_rows or any(column[-1].as_py() for column in table.columns):
        raise OrtgradError(
            f"A quotation mark in row {numbers[-1]} of {quoted(path)} is never closed. Close it."
        )
    return table.columns, np.delete(numbers, [row.number - 1 for row in irregular])


def _filled(cells: Any) -> Array:
    return np.asarray(pc.not_equal(cells, ""))


def _trimmed(cells: Any) -> Any:
    # Arrow keeps the quotation marks of a cell that has a space before them.
    if pc.any(pc.starts_with(cells, " ")).as_py():
        cells = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
    return pc.utf8_trim_whitespace(cells)
