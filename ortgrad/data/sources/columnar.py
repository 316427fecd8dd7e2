"""What Arrow holds: Parquet files, data frames and Hugging Face data sets."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Locate, at_index
from ortgrad.data.sources.delimited import Delimited, Span, Table
from ortgrad.data.sources.records import BLOCK_BYTES, BLOCK_ROWS, RecordBlock, Records, counted

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LEAST_ROW_BYTES = 256  # what a record takes in Python, however short it is
_CELLS_AT_ONCE = 1 << 14  # a first look at a wide table of numbers must cost little


def parquet_tables(source: Path, path: Path, size: int) -> Iterator[Table]:
    """The file in pieces of about `size` bytes."""
    whole, row = sum(block.size for block in parquet_blocks(source, path)), 1
    with _errors(path), _parquet_file(path) as file:
        step = max(file.metadata.num_rows * size // max(whole, 1), 1)
        for batch in file.iter_batches(step, use_threads=False):
            table = _with_partitions(pa.Table.from_batches([batch]), source, path)
            yield as_table(table, quoted(path), counted("row", row, quoted(path)))
            row += len(batch)


def _parquet_file(path: Path) -> Any:
    # By default, Arrow reads all the row groups that are asked for before it gives a batch.
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)


def arrow_tables(rows: Any, size: int) -> Iterator[Table]:
    step = max(size // _row_size(rows[:BLOCK_ROWS]), 1)
    for first in range(0, len(rows), step):
        yield as_table(rows[first : first + step], "the data frame", partial(in_frame, first=first))


def record_tables(pieces: Iterable[Records]) -> Iterator[Table]:
    for records in pieces:
        rows = from_frame([records[row] for row in range(len(records))])
        yield as_table(rows, "the data", records.locate)


def parquet_blocks(source: Path, path: Path) -> Iterator[RecordBlock]:
    def read(index: int, row: int) -> Iterator[Records]:
        with _errors(path), _parquet_file(path) as file:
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
        size = max(group.total_byte_size, 4 * values, _LEAST_ROW_BYTES * group.num_rows)
        yield RecordBlock(partial(read, index, row), size)
        row += group.num_rows


def arrow_blocks(rows: Any, locate: Locate, folder: Path = Path()) -> list[RecordBlock]:
    """Of anything whose slices are Arrow tables."""
    sample = rows[:BLOCK_ROWS]
    row_size = _row_size(sample)
    step = min(max(BLOCK_BYTES // row_size, 1), _step(sample.schema))

    def read(first: int) -> Iterator[Records]:
        yield _records(rows[first : first + step], lambda row: locate(first + row), folder)

    return [RecordBlock(partial(read, n), step * row_size) for n in range(0, len(rows), step)]


def _row_size(sample: Any) -> int:
    return int(max(sample.nbytes // max(len(sample), 1), _LEAST_ROW_BYTES))


def delimited_blocks(file: Delimited) -> list[RecordBlock]:
    """A column that starts with lists in JSON, such as words or messages, gives those lists."""
    spans, folder = file.spans, file.path.parent
    top = file.read(spans[0])
    lists = {
        name
        for name, cells in zip(top.names, top.columns, strict=True)
        if all(isinstance(_list(cell.as_py()), list) for cell in islice(cells, BLOCK_ROWS))
    }

    def read(span: Span) -> Iterator[Records]:
        table = top if span is spans[0] else file.read(span)
        cells = pa.Table.from_arrays(table.columns, table.names)
        for block in arrow_blocks(cells, table.locate, folder):
            yield from (_with_lists(records, lists) for records in block.read())

    return [RecordBlock(partial(read, x), max(x.size, _LEAST_ROW_BYTES * x.lines)) for x in spans]


def _with_lists(records: Records, keys: set[str]) -> Records:
    if not keys:
        return records
    rows = (records[row] for row in range(len(records)))
    decoded = [{key: _list(x) if key in keys else x for key, x in row.items()} for row in rows]
    return Records(decoded, records.locate, records.folder)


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


def in_frame(row: int, first: int = 0) -> str:
    return f"{at_index(first + row)} of the data frame"


def as_table(table: Any, source: str, locate: Locate) -> Table:
    table.validate(full=True)
    columns = [_plain(column.combine_chunks()) for column in table.columns]
    return Table(table.column_names, columns, table.num_rows, source, locate)


def _plain(column: Any) -> Any:
    """Categories and every kind of string as plain strings, and decimals and nulls as floats."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return column.cast(pa.string()).fill_null("")
    is_float = pa.types.is_decimal(column.type) or pa.types.is_null(column.type)
    return column.cast(pa.float64()) if is_float else column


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
