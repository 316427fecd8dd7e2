"""Files of records, as blocks that can each be read without the others."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ortgrad.data.reading import check_content, require
from ortgrad.data.sources.decoding import decode
from ortgrad.data.sources.records import Records, parse
from ortgrad.files import reading

_BLOCK_BYTES = 1 << 20
_BLOCK_ROWS = 512  # what is taken for as much, where the bytes are not known


class ShardBlock(NamedTuple):
    """About a megabyte of lines, or a Parquet row group."""

    read: Callable[[], Iterator[Records]]
    size: int
    """In bytes, uncompressed."""


def blocks_of(path: Path, encoding: str | None) -> list[ShardBlock]:
    with reading(path):
        check_content(path)
        is_parquet = path.suffix.lower() == ".parquet"
        return list(_row_groups(path) if is_parquet else _line_blocks(path, encoding))


def blocks_of_records(records: Any) -> list[ShardBlock]:
    """Of a list, or anything else with a length whose items are records."""

    def read(first: int) -> Iterator[Records]:
        indices = range(first, min(first + _BLOCK_ROWS, len(records)))
        yield Records("the data", [("item", i + 1, records[i]) for i in indices])

    return [ShardBlock(partial(read, i), _BLOCK_BYTES) for i in range(0, len(records), _BLOCK_ROWS)]


def _line_blocks(path: Path, encoding: str | None) -> Iterator[ShardBlock]:
    with path.open("rb") as file:
        # An array, indented objects or UTF-16 cannot be cut at a newline's byte.
        step = _BLOCK_BYTES if _is_object(file.readline()) else -1
        file.seek(0)
        offset, line = 0, 1
        while content := file.read(step) + file.readline():
            yield ShardBlock(
                partial(_read_lines, path, encoding, offset, len(content), line), len(content)
            )
            offset, line = offset + len(content), line + content.count(b"\n")


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode("utf-8-sig", "replace")), dict)
    except (ValueError, RecursionError):
        return False


def _read_lines(
    path: Path, encoding: str | None, offset: int, size: int, line: int
) -> Iterator[Records]:
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        text = decode(file.read(size), path, encoding)
    if placed := list(parse(text, path, line)):
        yield Records(path, placed)


def _row_groups(path: Path) -> Iterator[ShardBlock]:
    require("pyarrow", "tables")
    from pyarrow.parquet import read_metadata

    from ortgrad.data.sources.columnar import parquet_errors

    with parquet_errors(path):
        metadata, row = read_metadata(path), 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        # A column of few distinct values is stored far smaller than it is read.
        values = sum(group.column(n).num_values for n in range(group.num_columns))
        size = max(group.total_byte_size, 4 * values, 256 * group.num_rows)
        yield ShardBlock(partial(_read_row_group, path, index, row), size)
        row += group.num_rows


def _read_row_group(path: Path, index: int, row: int) -> Iterator[Records]:
    from pyarrow.parquet import ParquetFile

    from ortgrad.data.sources.columnar import parquet_errors

    with parquet_errors(path), ParquetFile(path) as file:
        for batch in file.iter_batches(_BLOCK_ROWS, [index], use_threads=False):
            yield Records(path, [("row", n, x) for n, x in enumerate(batch.to_pylist(), row)])
            row += len(batch)
