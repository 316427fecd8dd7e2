"""Reading a table's numbers with either decimal mark, and never guessing which it is."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array
from ortgrad.data.sources.delimited import Table

_OTHER = {".": ",", ",": "."}
_SPACES = " '’\u00a0\u202f"  # what else may stand between thousands
_MISSING = r"^(|nan|na|n/a|#n/a|null|none|\?|-)$"


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER[mark]}{_SPACES}]\d{{3}})+)"
    return rf"^[+\-−]?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"


def _matching(cells: Any, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True))


def is_text(column: Any) -> bool:
    return bool(column.type == pa.string())


class Numerals:
    """The numbers in one table's columns of text.

    `marks` has the decimal mark of each column that earlier rows were read with, and gains more.
    """

    def __init__(self, table: Table, decimal: str | None, marks: dict[str, str]) -> None:
        self._table, self._decimal, self._marks = table, decimal, marks
        self._marks_shown: set[str] | None = None

    def holds_numbers(self, cells: Any) -> bool:
        return bool(np.logical_or(*self._readable(cells).values()).all())

    def read(self, cells: Any, name: str) -> Array:
        """The column as numbers, with NaN where one is missing."""
        plain, known = [pa.int64()], self._decimal or self._marks.get(name)
        if known == "." or (known is None and self._table.delimiter == ","):
            plain.append(pa.float64())
        for kind in plain:
            try:
                cells[:100].cast(kind)  # Arrow is slow to fail on a whole column
                numbers = np.asarray(cells.cast(kind))
            except pa.ArrowInvalid:
                continue
            if kind == pa.float64():
                self._marks[name] = "."
            return numbers
        lower = pc.utf8_lower(cells)
        if pc.all(pc.is_in(lower, pa.array(["true", "false"]))).as_py():
            return np.asarray(pc.equal(lower, "true"))

        readable = self._readable(cells)
        mark = known or self._mark(cells, name, readable)
        if not known and _matching(cells, "[.,]").any():
            self._marks[name] = mark
        missing = _matching(cells, _MISSING)
        if (bad := ~(readable[mark] | missing)).any():
            raise OrtgradError(
                f"{self._cell(cells, name, bad)} is not a number with {quoted(mark)} as its "
                "decimal mark. Correct it, or choose the features with the columns option."
            )
        cells = pc.replace_substring_regex(lower, f"[{_OTHER[mark]}{_SPACES}+]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, mark, "."), "−", "-")
        return np.asarray(pc.if_else(missing, "nan", cells).cast(pa.float64()))

    def _readable(self, cells: Any) -> dict[str, Array]:
        return {mark: _matching(cells, _number_pattern(mark)) for mark in _OTHER}

    def _mark(self, cells: Any, name: str, readable: dict[str, Array]) -> str:
        """The decimal mark that the column shows, or else the one that the table shows."""
        votes = {mark: (readable[mark] & ~readable[other]).sum() for mark, other in _OTHER.items()}
        if any(votes.values()):
            return max(votes, key=lambda mark: votes[mark])
        either = readable["."] & _matching(cells, "[.,]")  # such as 1,234
        if not either.any():
            return "."
        if self._marks_shown is None:
            self._marks_shown = {
                mark
                for other_column in map(self._readable, filter(is_text, self._table.columns))
                for mark, other in _OTHER.items()
                if (other_column[mark] & ~other_column[other]).any()
            }
        if len(self._marks_shown) == 1:
            return next(iter(self._marks_shown))
        if not (self._marks_shown or self._table.delimiter == ";" or _matching(cells, ",").any()):
            return "."
        raise OrtgradError(
            f"{self._cell(cells, name, either)} could have a decimal mark or a mark between "
            'thousands. Give the decimal option as "." or ",".'
        )

    def _cell(self, cells: Any, name: str, among: Array) -> str:
        row = int(among.argmax())
        return f"{quoted(cells[row].as_py())} in column {quoted(name)}, {self._table.locate(row)},"
