"""Giving a table's columns to the model's inputs and the target."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.batch import LABEL_KEYS
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.frames import ColumnOrder
from ortgrad.data.numerals import Numerals, is_text
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import find, matches
from ortgrad.data.sources.delimited import Table
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")  # row numbers as pandas and R save them


def from_table(table: Table, fields: Sequence[Field], options: DataOptions) -> Rows:
    if not table.rows:
        raise OrtgradError(f"The table in {table.source} is empty below its header. Give a row.")
    columns, order = _Columns(table, options), ColumnOrder(fields, options)

    values: dict[str, Array] = {}
    taken = {index for name in options.targets for index in matches(name, table.names)}
    targets = [field for field in fields if field.target and field.shape != ()]
    for field in targets:
        names = (options.targets if len(targets) == 1 else None) or [field.name]
        if len(targets) == 1 and not (options.targets or matches(field.name, table.names)):
            names = [*[key for key in LABEL_KEYS if matches(key, table.names)], *names][:1]
        if not field.optional or matches(names[0], table.names):
            indices = [columns.find(name, "target") for name in names]
            values[field.name] = columns.target(indices, field)
            taken.update(indices)
            if len(names) > 1:
                order.remember(names, field)

    inputs = [field for field in fields if not field.target]
    needed = [field for field in inputs if not field.optional]
    if len(needed) == 1 and (options.columns or not columns.has_whole(needed[0])):
        [field] = needed
        indices = columns.features(taken)
        if positions := order.positions([table.names[index] for index in indices], field):
            indices = [indices[position] for position in positions]
        values[field.name] = columns.matrix(indices, field)
        found = [table.names[index] for index in indices]
        logger.info("The features, in order, are %s.", listing(found, most=12))
        if order.remember(found, field):
            options = replace(options, columns=found)
    elif inputs:
        for field in inputs:
            if not field.optional or matches(field.name, table.names):
                taken.add(index := columns.find(field.name))
                values[field.name] = columns.matrix([index], field)
        if unused := [name for index, name in enumerate(table.names) if index not in taken]:
            logger.info("Leaving out %s: no input has that name.", listing(unused, most=12))
        if options.columns:
            raise OrtgradError("Each input takes the column of its own name. Leave out columns.")
    return from_arrays(values, fields, options, table.locate)


class _Columns:
    """A table's columns as arrays."""

    def __init__(self, table: Table, options: DataOptions) -> None:
        self._table = table
        self._file = table.source
        self._locate = table.locate
        self._options = options
        self._numerals = Numerals(table, options.decimal)

    def find(self, name: str, option: str | None = None) -> int:
        return find(name, self._table.names, "column", self._file, option)

    def has_whole(self, field: Field) -> bool:
        """Whether a column with the input's name holds all of it."""
        return any(
            _is_list(self._table.columns[index]) or _width(field) == 1
            for index in matches(field.name, self._table.names)
        )

    def features(self, taken: set[int]) -> list[int]:
        if self._options.columns:
            return [self.find(name, "columns") for name in self._options.columns]
        names = self._table.names
        indices = [index for index in range(len(names)) if index not in taken]
        for index in {0, len(names) - 1}.intersection(indices):
            if names[index] in _INDEX_NAMES and (names[index] or index == 0):
                logger.info("Leaving out the index of %s.", self._file)
                indices.remove(index)
        return indices

    def target(self, indices: list[int], field: Field) -> Array:
        """Numbers, or labels as text where they stand for classes."""
        column = self._table.columns[indices[0]]
        if len(indices) > 1 or _is_list(column):
            return self.matrix(indices, field)
        if not is_text(column) or self._numerals.holds_numbers(column):
            numbers = self._numbers(indices[0], field)
            classes = self._options.classes
            if classes is None:
                return numbers
            if not is_text(column) or not set(column.unique().to_pylist()) <= set(classes):
                return np.array([f"{number:.15g}" for number in numbers.tolist()], dtype=object)
        return np.array(column.to_pylist(), dtype=object)

    def matrix(self, indices: list[int], field: Field) -> Array:
        """The columns side by side, in the field's shape."""
        rows, expected = self._table.rows, _width(field)
        read = self._strings if field.is_text else self._numbers
        has_lists = any(_is_list(self._table.columns[index]) for index in indices)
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
            names = [self._table.names[index] for index in indices]
            raise OrtgradError(
                f"{quoted(field.name)} takes {expected or 'some'} values per row, but {self._file} "
                f"gives it {width}: {listing(names, most=12)}. "
                "Choose with the target and columns options."
            )

    def _strings(self, index: int, field: Field) -> Array:
        cells = self._table.columns[index].to_pylist()
        return np.array(["" if cell is None else str(cell) for cell in cells], dtype=object)

    def _numbers(self, index: int, field: Field) -> Array:
        column, name = self._table.columns[index], self._table.names[index]
        rows = len(column)
        if is_text(column):
            numbers = self._numerals.read(column, name)
        else:
            while _is_list(column):
                lengths = np.asarray(column.value_lengths().fill_null(0))
                if (uneven := lengths != lengths[:1]).any():
                    place = self._locate(int(uneven.argmax()) * rows // len(column))
                    raise OrtgradError(
                        f"The list in column {quoted(name)}, {place}, is not as long as the "
                        "first. Pad the lists to one length."
                    )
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


def _is_list(column: Any) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _width(field: Field) -> int | None:
    """How many values a row of the field has, if that is fixed."""
    if field.shape is None:
        return None
    return math.prod(field.size(axis) or 0 for axis in range(1, len(field.shape))) or None
