"""Finding the table in a CSV or TSV file: its delimiter, its header and its rows."""

import codecs
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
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
from ortgrad.data.sources.records import BLOCK_BYTES, MOST_LINE_BYTES
from ortgrad.files import reading

_DELIMITERS = "\t;|,"  # on a tie the comma loses, as it may be a decimal mark
_ROWS_SAMPLED = 100
_TRIMMED = b' \t\v\f\x1c\x1d\x1e\x1f"'  # white space, and the quotes that may hold a newline
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


class Table(NamedTuple):
    """Some rows that follow one another, as Arrow columns."""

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


class Span(NamedTuple):
    """The bytes of some whole rows."""

    offset: int
    size: int
    lines: int
    row: int
    """The first one's number as a spreadsheet shows it, counting titles and empty rows."""


class Delimited:
    """A file that is read a span at a time, with every cell as trimmed text.

    `known_names` help to tell the header from titles above it. A table `of_texts` has its cells
    trimmed only if the header has a space after its delimiters.
    """

    def __init__(
        self, path: Path, known_names: Sequence[str], encoding: str | None, *, of_texts: bool
    ) -> None:
        self.path, self._held = path, b""
        self._encodings = [encoding] if encoding else ["utf-8", "windows-1252"]
        with self._open() as file:
            head = file.read(BLOCK_BYTES)
            if b"\0" in head:  # UTF-16 cannot be cut at a newline's byte
                head = self._held = self._decoded(head + file.read())
                self._encodings = ["utf-8"]
            head += b"" if self._held else file.readline()
        self._start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        head = self._decoded(head)
        self._dialect = dialect = _best_dialect(head, known_names, path)
        self._names = _names(dialect, path, of_texts=of_texts)
        header = next(line for line in io.BytesIO(head) if line.strip())
        self._keeps_spaces = of_texts and f"{dialect.delimiter} ".encode() not in header
        self.spans = self._find_spans()
        if len(self._names) < dialect.width:
            (first, *_, last), _ = self._cells(self.spans[0])
            counting = [str(number) for number in range(1, len(first) + 1)]
            if _filled(last).any() and first.to_pylist() == counting:
                self._names.insert(0, "")  # R gives its column of row numbers no name

    def _find_spans(self) -> list[Span]:
        """Of about a block each. The first has the header, and no quoted cell is cut."""
        # A quotation mark opens a cell only at its start. The content may end within the cell.
        before = re.escape(self._dialect.delimiter.encode()) + rb"\r\n"
        quotation = re.compile(rb'"(?<![^%s]")(?:[^"]++|"")*+"?' % before)
        spans, offset, row = [], self._start, 1
        with self._open() as file:
            file.seek(offset)
            content = file.read(BLOCK_BYTES)
            while file.peek(1):
                bare = quotation.sub(lambda cell: bytes(len(cell[0])), content)
                bare = _with_newlines(bare.removesuffix(b"\r"), b" \n")
                end, rows = bare.rfind(b"\n") + 1, bare.count(b"\n")
                if rows and row + rows > self._dialect.header_index + 2:
                    spans.append(Span(offset, end, rows, row))
                    offset, row, content = offset + end, row + rows, content[end:]
                elif len(content) > MOST_LINE_BYTES:
                    raise OrtgradError(
                        f"Row {row + rows} of {quoted(self.path)} is over "
                        f"{MOST_LINE_BYTES >> 20} MB long. Check its quotation marks."
                    )
                content += file.read(max(BLOCK_BYTES, len(content)))
        return [*spans, Span(offset, len(content), content.count(b"\n"), row)]

    def tables(self, size: int) -> Iterator[Table]:
        """Of about `size` bytes each."""
        for _, group in groupby(self.spans, lambda span: span.offset // max(size, 1)):
            first, *others = group
            yield self.read(first._replace(size=first.size + sum(x.size for x in others)))

    def read(self, span: Span) -> Table:
        (columns, numbers), name = self._cells(span), quoted(self.path)
        delimiter, names = self._dialect.delimiter, [*self._names, ""][: len(columns)]
        if len(self._names) < len(columns) and (beyond := _filled(columns[-1])).any():
            raise OrtgradError(
                f"Row {numbers[beyond.argmax()]} of {name} has more cells than the header has "
                f"names. Name every column, and put cells that hold a {quoted(delimiter)} in "
                "quotation marks."
            )
        used = [n for n, column in enumerate(columns) if names[n] or _filled(column).any()]
        count, first = len(numbers), numbers[0] if len(numbers) else 0
        # What locates a row outlives the table, so it holds no array where a range will do.
        rows = range(first, first + count) if count and numbers[-1] < first + count else numbers
        return Table(
            [names[index] for index in used],
            [columns[index] for index in used],
            count,
            name,
            lambda row: f"row {rows[row]} of {name}",
            delimiter,
        )

    def _cells(self, span: Span) -> tuple[list[Any], Array]:
        """The columns without the empty rows, and each row's number."""
        with self._open() as file:
            file.seek(span.offset)
            content = self._decoded(file.read(span.size))
        content += b"\n\n"  # only an open quotation mark can swallow the empty row
        columns, numbers = _parse(content, self._dialect, span.row, self.path)
        is_bare = content.isascii() and not any(byte in content for byte in _TRIMMED)
        del content
        keep = np.zeros(len(numbers), bool)
        for index, column in enumerate(columns):  # in place, so that it is never in memory twice
            keep |= _filled(trimmed := column if is_bare else _trimmed(column))
            columns[index] = column if self._keeps_spaces else trimmed
        count = int(keep.sum())
        has_gaps = not keep[:count].all()
        for index, column in enumerate(columns):
            columns[index] = column.filter(keep) if has_gaps else column[:count]
        return columns, numbers[keep]

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        with reading(self.path):
            raw: Any = io.BytesIO(self._held) if self._held else io.FileIO(self.path)
            with io.BufferedReader(raw) as file:
                yield file

    def _decoded(self, content: bytes) -> bytes:
        """As UTF-8, with every kind of line end as a newline. A byte-order mark always counts."""
        encodings, name = self._encodings, quoted(self.path)
        decoded = UnicodeDammit(content, user_encodings=encodings)
        # The library never fails: past what it is given, it guesses. That is no text to train on.
        tries = len(decoded.tried_encodings) if decoded.markup else 1
        if tries > (1 if decoded.detector.sniffed_encoding else len(encodings)):
            raise OrtgradError(
                f"Cannot decode {name} as {decoded.detector.sniffed_encoding or encodings[0]}. "
                "Save it as UTF-8, or give its encoding."
            )
        if "\0" in (text := decoded.unicode_markup or ""):
            raise OrtgradError(
                f"{name} is not plain text. Save it as UTF-8 text, or give its encoding."
            )
        if tries > 1:
            logging.getLogger("ortgrad").warning(
                "%s is not UTF-8, so it is read as Windows-1252. Give its encoding if that is "
                "wrong.",
                name,
            )
        if not content.isascii():  # the file's other spans are read the same way
            self._encodings = [decoded.original_encoding or encodings[0]]
        del decoded, content
        return _with_newlines(text.strip("\ufeff\x1a").encode(), b"\n")


def _with_newlines(content: bytes, for_pair: bytes) -> bytes:
    if b"\r" not in content:  # many times as fast as finding no pair
        return content
    return content.replace(b"\r\n", for_pair).replace(b"\r", b"\n")


def _best_dialect(head: bytes, known_names: Sequence[str], path: Path) -> _Dialect:
    known = set(map(loose, known_names))
    dialects = [dialect for d in _DELIMITERS if (dialect := _dialect(head, d, known))]
    if not dialects:
        raise OrtgradError(f"{quoted(path)} is empty. Give a header and at least one row.")
    return max(dialects, key=lambda dialect: (dialect.width > 1, *dialect[:2]))


def _names(dialect: _Dialect, path: Path, *, of_texts: bool) -> list[str]:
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
    return names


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


def _parse(content: bytes, dialect: _Dialect, first: int, path: Path) -> tuple[list[Any], Array]:
    """The columns under the header, and each row's number, counted from `first`."""
    lines = io.BytesIO(content)
    if first == 1:
        first += len([*islice(_rows(lines, dialect.delimiter), dialect.header_index + 1)])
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
