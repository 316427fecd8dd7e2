"""Tables whose columns have types: Parquet files, folders of them, and data frames."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Locate, at_index
from ortgrad.data.sources.delimited import Table
from ortgrad.data.sources.folders import refuse_mixed_rows

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(source: Path, files: Sequence[Path]) -> Table:
    """A file, or a folder's files one under another, with their columns matched by name."""
    # Arrow's own data sets drop the columns that the first file lacks, and force its types.
    refuse_mixed_rows(source, files)
    parts = [_partition(path, path.relative_to(source).parent.parts) for path in files]
    starts = np.cumsum([0, *map(len, parts)])

    def locate(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return f"row {row - starts[part] + 1} of {quoted(files[part])}"

    with parquet_errors(source):
        table = parts[0]
        if len(files) > 1:
            logging.getLogger("ortgrad").info("Read %d files in %s.", len(files), quoted(source))
            table = pa.concat_tables(parts, promote_options="permissive")
        return _table(table, quoted(source), locate)


def read_frame(frame: Any) -> Table:
    try:
        is_pandas = hasattr(type(frame), "iloc")
        table = pa.Table.from_pandas(frame, preserve_index=False) if is_pandas else pa.table(frame)
        return _table(table, "the data frame", lambda row: f"{at_index(row)} of the data frame")
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise OrtgradError(
            f"Cannot read the data frame: {quoted(error.args[-1])}. Give each column one name of "
            "its own and one type."
        ) from error


def _partition(path: Path, folders: Sequence[str]) -> Any:
    """A file's rows, with a column for each folder above it that is named `key=value`."""
    with parquet_errors(path), pyarrow.parquet.ParquetFile(path) as file:
        table = file.read(use_threads=False)
    for key, is_named, value in (name.partition("=") for name in folders):
        if is_named and unquote(key) not in table.column_names:
            cell = "" if value == _NULL_PARTITION else unquote(value)
            table = table.append_column(unquote(key), pa.repeat(cell, len(table)))
    return table


@contextmanager
def parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise OrtgradError(
            f"{quoted(path)} is damaged or is not one Parquet table: {quoted(error)}. "
            "Save it again."
        ) from error


def _table(table: Any, source: str, locate: Locate) -> Table:
    table.validate(full=True)
    columns = [_plain(column.combine_chunks()) for column in table.columns]
    return Table(table.column_names, columns, table.num_rows, source, locate)


def _plain(column: Any) -> Any:
    """Categories and every kind of string as plain strings, and decimals as floats."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return column.cast(pa.string()).fill_null("")
    return column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column
