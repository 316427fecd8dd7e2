"""Giving a table's columns to the model's inputs and the target."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import dataset
from ortgrad.data.arrays import from_arrays
from ortgrad.data.batch import LABEL_KEYS
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, converted
from ortgrad.data.frames import ColumnOrder
from ortgrad.data.numerals import Numerals, is_text
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import find, matches
from ortgrad.data.sources.columnar import record_tables
from ortgrad.data.sources.delimited import Table
from ortgrad.data.sources.records import is_empty
from ortgrad.data.sources.source import Source
from ortgrad.data.spool import Spool
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")  # row numbers as pandas and R save them


def from_tables(source: Source, fields: Sequence[Field], options: DataOptions) -> Rows:
    """The columns are chosen by the first rows, and converted a table at a time."""
    pieces = [read(dataset.WINDOW_BYTES) for read in source.tables]
    tables = (t for t in chain(*pieces or [record_tables(source.records())]) if t.rows)
    table = next(tables)
    names, first, given, marks = table.names, table.source, options.copy(), dict[str, str]()
    chosen, options = _choose(table, fields, options)
    starts, places = [0], []
    with ExitStack() as stack:
        values = {field: _Values(field, stack) for field in chosen}
        later = stack.enter_context(closing(dataset.prefetch(tables, Lock())))
        for piece in chain(iter([table]), later):
            table = _aligned(piece, names, first)
            if len(table.names) > len(names) and _choose(table, fields, given.copy())[0] != chosen:
                raise _new_column(table, len(names))
            for field, indices in chosen.items():
                values[field].add(_Columns(table, options, marks), indices)
            starts.append(starts[-1] + table.rows)
            places.append(table.locate)
        arrays = {field.name: own.array() for field, own in values.items()}

    def locate(row: int) -> str:
        piece = bisect_right(starts, row) - 1
        return places[piece](row - starts[piece])

    return from_arrays(arrays, fields, options, locate)


def _aligned(table: Table, names: list[str], first: str) -> Table:
    """With the columns `names` first. One that it lacks is empty."""
    if table.names == names:
        return table
    columns = dict(zip(table.names, table.columns, strict=True))
    if len(columns) < len(table.names) or len(set(names)) < len(names):
        raise OrtgradError(
            f"The columns from {table.locate(0)} on are not those that {first} starts with. "
            "Give each column one name of its own."
        )
    columns = dict.fromkeys(names, pa.nulls(table.rows, pa.float64())) | columns
    return table._replace(names=[*columns], columns=[*columns.values()])


def _new_column(table: Table, index: int) -> OrtgradError:
    cells = table.columns[index].to_pylist()
    row = next((row for row, cell in enumerate(cells) if not is_empty(cell)), 0)
    return OrtgradError(
        f"Column {quoted(table.names[index])} first appears in {table.locate(row)}. "
        "Give every row the same columns, or choose with the columns option."
    )


def _choose(
    table: Table, fields: Sequence[Field], options: DataOptions
) -> tuple[dict[Field, list[int]], DataOptions]:
    """Each field's columns, and the options that name them."""
    columns, order = _Columns(table, options, {}), ColumnOrder(fields, options)
    chosen: dict[Field, list[int]] = {}
    taken = {index for name in options.targets for index in matches(name, table.names)}
    targets = [field for field in fields if field.target and field.shape != ()]
    for field in targets:
        names = (options.targets if len(targets) == 1 else None) or [field.name]
        if len(targets) == 1 and not (options.targets or matches(field.name, table.names)):
            names = [*[key for key in LABEL_KEYS if matches(key, table.names)], *names][:1]
        if not field.optional or matches(names[0], table.names):
            chosen[field] = [columns.find(name, "target") for name in names]
            taken.update(chosen[field])
            if len(names) > 1:
                order.remember(names, field)

    inputs = [field for field in fields if not field.target]
    needed = [field for field in inputs if not field.optional]
    if len(needed) == 1 and (options.columns or not columns.has_whole(needed[0])):
        [field] = needed
        indices = columns.features(taken)
        if positions := order.positions([table.names[index] for index in indices], field):
            indices = [indices[position] for position in positions]
        chosen[field] = indices
        found = [table.names[index] for index in indices]
        logger.info("The features, in order, are %s.", listing(found, most=12))
        if order.remember(found, field):
            options = replace(options, columns=found)
    elif inputs:
        for field in inputs:
            if not field.optional or matches(field.name, table.names):
                chosen[field] = [columns.find(field.name)]
                taken.update(chosen[field])
        if unused := [name for index, name in enumerate(table.names) if index not in taken]:
            logger.info("Leaving out %s: no input has that name.", listing(unused, most=12))
        if options.columns:
            raise OrtgradError("Each input takes the column of its own name. Leave out columns.")
    return chosen, options


class _Values:
    """One field's values from table after table. Labels and texts stay in memory."""

    def __init__(self, field: Field, spools: ExitStack) -> None:
        self._field, self._spools = field, spools
        self._spool: Spool | None = None
        self._kept: list[tuple[Array, Any]] = []

    def add(self, columns: "_Columns", indices: list[int]) -> None:
        field, table = self._field, columns.table
        if field.target and len(indices) == 1 and not _is_list(cells := table.columns[indices[0]]):
            self._kept.append((columns.labels(indices[0], field), cells))
        elif field.is_text:
            self._kept.append((columns.matrix(indices, field), None))
        else:
            rows = converted(columns.matrix(indices, field), field, table.locate)
            self._spool = self._spool or self._spools.enter_context(closing(Spool(rows)))
            if rows.shape[1:] != self._spool.row_shape:
                raise _uneven(table.names[indices[0]], table.locate(0))
            self._spool.append(rows)
        if self._spool and self._kept:
            raise _uneven(table.names[indices[0]], table.locate(0))

    def array(self) -> Array:
        if self._spool:
            return self._spool.array()
        if not any(values.dtype.hasobject for values, _ in self._kept):
            return np.concatenate([values for values, _ in self._kept])
        # One label that is no number makes names of all of them.
        names = [x if x.dtype.hasobject else cells.to_pylist() for x, cells in self._kept]
        return np.concatenate(names, dtype=object)


class _Columns:
    """A table's columns as arrays."""

    def __init__(self, table: Table, options: DataOptions, marks: dict[str, str]) -> None:
        self.table, self._options = table, options
        self._file, self._locate = table.source, table.locate
        self._numerals = Numerals(table, options.decimal, marks)

    def find(self, name: str, option: str | None = None) -> int:
        return find(name, self.table.names, "column", self._file, option)

    def has_whole(self, field: Field) -> bool:
        """Whether a column with the input's name holds all of it."""
        return any(
            _is_list(self.table.columns[index]) or _width(field) == 1
            for index in matches(field.name, self.table.names)
        )

    def features(self, taken: set[int]) -> list[int]:
        if self._options.columns:
            return [self.find(name, "columns") for name in self._options.columns]
        names = self.table.names
        indices = [index for index in range(len(names)) if index not in taken]
        for index in {0, len(names) - 1}.intersection(indices):
            if names[index] in _INDEX_NAMES and (names[index] or index == 0):
                logger.info("Leaving out the index of %s.", self._file)
                indices.remove(index)
        return indices

    def labels(self, index: int, field: Field) -> Array:
        """Numbers, or text where they stand for classes."""
        column = self.table.columns[index]
        if not is_text(column) or self._numerals.holds_numbers(column):
            numbers = self._numbers(index, field)
            classes = self._options.classes
            if classes is None:
                return numbers
            if not is_text(column) or not set(column.unique().to_pylist()) <= set(classes):
                return np.array([f"{number:.15g}" for number in numbers.tolist()], dtype=object)
        return np.array(column.to_pylist(), dtype=object)

    def matrix(self, indices: list[int], field: Field) -> Array:
        """The columns side by side, in the field's shape."""
        rows, expected = self.table.rows, _width(field)
        read = self._strings if field.is_text else self._numbers
        has_lists = any(_is_list(self.table.columns[index]) for index in indices)
        if not has_lists:
            self._check_width(indices, len(indices), field)
        if has_lists or field.target or field.is_integer or field.is_text:
            matrix = np.column_stack([read(index, field) for index in indices])
            self._check_width(indices, matrix.shape[1], field)
        else:  # a column at a time, so that the table is never in memory as float64
            matrix = np.empty((rows, len(indices)), field.dtype)
            with np.errstate(over="ignore"):  # infinity is refused later, with its row
                for position, index in enumerate(indices):
                    matrix[:, position] = read(index, field)
        if expected and field.shape:
            return matrix.reshape(rows, *(field.size(a) or 1 for a in range(1, len(field.shape))))
        return matrix

    def _check_width(self, indices: list[int], width: int, field: Field) -> None:
        expected = _width(field)
        if not width or expected not in (None, width):
            names = [self.table.names[index] for index in indices]
            raise OrtgradError(
                f"{quoted(field.name)} takes {expected or 'some'} values per row, but {self._file} "
                f"gives it {width}: {listing(names, most=12)}. "
                "Choose with the target and columns options."
            )

    def _strings(self, index: int, field: Field) -> Array:
        cells = self.table.columns[index].to_pylist()
        return np.array(["" if cell is None else str(cell) for cell in cells], dtype=object)

    def _numbers(self, index: int, field: Field) -> Array:
        column, name = self.table.columns[index], self.table.names[index]
        rows = len(column)
        if is_text(column):
            numbers = self._numerals.read(column, name)
        else:
            while _is_list(column):
                lengths = np.asarray(column.value_lengths().fill_null(0))
                if (uneven := lengths != lengths[:1]).any():
                    place = self._locate(int(uneven.argmax()) * rows // len(column))
                    raise _uneven(name, place)
                column = column.flatten()
            if pa.types.is_boolean(column.type):
                column = column.cast(pa.int8())
            if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
                raise OrtgradError(
                    f"Column {quoted(name)} of {self._file} holds {quoted(column.type)}, not "
                    "numbers. Convert it, or choose the features with the columns option."
                )
            numbers = column.to_numpy(zero_copy_only=False)
            numbers = numbers if len(numbers) == rows else numbers.reshape(rows, -1)
        missing = np.isnan(numbers).reshape(rows, -1).any(axis=1)
        if missing.any() and (field.is_integer or not self._options.allow_nan):
            raise OrtgradError(
                f"The value in column {quoted(name)}, {self._locate(int(missing.argmax()))}, is "
                "missing or NaN. Fill it in or remove that row."
            )
        return numbers


def _uneven(name: str, place: str) -> OrtgradError:
    return OrtgradError(
        f"The list in column {quoted(name)}, {place}, is not as long as the first. "
        "Pad the lists to one length."
    )


def _is_list(column: Any) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _width(field: Field) -> int | None:
    """How many values a row of the field has, if that is fixed."""
    if field.shape is None:
        return None
    return math.prod(field.size(axis) or 0 for axis in range(1, len(field.shape))) or None
