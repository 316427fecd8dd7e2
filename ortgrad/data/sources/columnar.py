"""What Arrow holds: Parquet files, data frames and Hugging Face data sets."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Locate, at_index
from ortgrad.data.sources.delimited import Table
from ortgrad.data.sources.records import BLOCK_BYTES, BLOCK_ROWS, RecordBlock, Records, counted

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CELLS_AT_ONCE = 1 << 14  # a first look at a wide table of numbers must cost little


def read_parquet(source: Path, files: Sequence[Path]) -> Table:
    """A file, or a folder's files one under another, with their columns matched by name."""
    # Arrow's own data sets drop the columns that the first file lacks, and force its types.
    parts = []
    for path in files:
        with _errors(path), pyarrow.parquet.ParquetFile(path) as file:
            parts.append(_with_partitions(file.read(use_threads=False), source, path))
    starts = np.cumsum([0, *map(len, parts)])

    def locate(row: int) -> str:
        part = int(np.searchsorted(starts, row, "right")) - 1
        return f"row {row - starts[part] + 1} of {quoted(files[part])}"

    with _errors(source):
        whole = pa.concat_tables(parts, promote_options="permissive") if parts[1:] else parts[0]
        return as_table(whole, quoted(source), locate)


def parquet_blocks(source: Path, path: Path) -> Iterator[RecordBlock]:
    def read(index: int, row: int) -> Iterator[Records]:
        with _errors(path), pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_step(file.schema_arrow), [index], use_threads=False):
                table = pa.Table.from_batches([batch], file.schema_arrow)
                locate = counted("row", row, quoted(path))
                yield _records(_with_partitions(table, source, path), locate, path.parent)
                row += len(batch)

    with _errors(path):
        metadata, row = pyarrow.parquet.read_metadata(path), 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        # A column of few distinct values is stored far smaller than it is read.
        values = sum(group.column(n).num_values for n in range(group.num_columns))
        size = max(group.total_byte_size, 4 * values, 256 * group.num_rows)
        yield RecordBlock(partial(read, index, row), size)
        row += group.num_rows


def arrow_blocks(rows: Any, locate: Locate, folder: Path = Path()) -> list[RecordBlock]:
    """Of anything whose slices are Arrow tables."""
    sample = rows[:BLOCK_ROWS]
    row_size = max(sample.nbytes // max(len(sample), 1), 256)
    step = min(max(BLOCK_BYTES // row_size, 1), _step(sample.schema))

    def read(first: int) -> Iterator[Records]:
        yield _records(rows[first : first + step], lambda row: locate(first + row), folder)

    return [RecordBlock(partial(read, n), step * row_size) for n in range(0, len(rows), step)]


def delimited_blocks(table: Table, folder: Path) -> list[RecordBlock]:
    """A column of lists in JSON, such as words or messages, gives those lists."""
    cells = pa.Table.from_arrays(table.columns, table.names)

    def decoded(read: Callable[[], Iterator[Records]]) -> Iterator[Records]:
        for records in read():
            rows = [
                {key: _list(cell) if key in lists else cell for key, cell in records[row].items()}
                for row in range(len(records))
            ]
            yield Records(rows, records.locate, folder)

    sample = cells[:BLOCK_ROWS].to_pydict() if len(table.names) < BLOCK_ROWS else {}
    lists = {key for key, own in sample.items() if all(isinstance(_list(x), list) for x in own)}
    blocks = arrow_blocks(cells, table.locate, folder)
    return [b._replace(read=partial(decoded, b.read)) for b in blocks] if lists else blocks


def _list(cell: str) -> Any:
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def from_frame(frame: Any) -> Any:
    """An Arrow table of a data frame or of a list of records."""
    try:
        if isinstance(frame, list):
            keys = dict.fromkeys(key for record in frame for key in record)
            return pa.table({key: [record.get(key) for record in frame] for key in keys})
        is_pandas = hasattr(type(frame), "iloc")
        return pa.Table.from_pandas(frame, preserve_index=False) if is_pandas else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise OrtgradError(
            f"Cannot read the data as a table: {quoted(error.args[-1])}. Give each column one "
            "name of its own and one type."
        ) from error


def in_frame(row: int) -> str:
    return f"{at_index(row)} of the data frame"


def as_table(table: Any, source: str = "the data frame", locate: Locate = in_frame) -> Table:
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


def _step(schema: Any) -> int:
    return min(_CELLS_AT_ONCE // max(len(schema), 1) + 1, BLOCK_ROWS)


def _records(table: Any, locate: Locate, folder: Path) -> Records:
    rows = table.to_pylist()
    for name in (field.name for field in table.schema if "struct" in str(field.type)):
        for row in rows:
            row[name] = _without_nulls(row[name])
    return Records(rows, locate, folder, _declared_classes(table.schema))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _declared_classes(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores class numbers, and their names in the schema."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {key: x.get("feature", x) for key, x in features.items() if isinstance(x, dict)}
        return {key: list(map(str, x["names"])) for key, x in inner.items() if "names" in x}
    return {}


def _with_partitions(table: Any, source: Path, path: Path) -> Any:
    """With a column for each folder above the file that is named `key=value`."""
    folders = path.relative_to(source).parent.parts if path.is_relative_to(source) else ()
    for key, is_named, value in (name.partition("=") for name in folders):
        if is_named and unquote(key) not in table.column_names:
            cell = "" if value == _NULL_PARTITION else unquote(value)
            table = table.append_column(unquote(key), pa.repeat(cell, len(table)))
    return table


@contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OrtgradError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise OrtgradError(
            f"{quoted(path)} is damaged or is not one Parquet table: {quoted(error)}. "
            "Save it again."
        ) from error
