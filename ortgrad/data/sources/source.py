"""A source of records for each way of holding them: files, frames and lists."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import check_content, require
from ortgrad.data.sources import records
from ortgrad.data.sources.folders import refuse_mixed_rows, report_unread, without_markers
from ortgrad.data.sources.json_lines import json_blocks
from ortgrad.data.sources.records import RecordBlock, Records, counted
from ortgrad.guard import protect

if TYPE_CHECKING:
    from ortgrad.data.sources.delimited import Delimited, Table

DELIMITED = (".csv", ".tsv", ".txt")
_SHARDS = (".jsonl", ".ndjson", ".parquet")
SUFFIXES = (*_SHARDS, ".json", *DELIMITED)


class Source(NamedTuple):
    """Records in blocks or, for a model of numbers, in tables of about a given size in bytes."""

    blocks: Sequence[RecordBlock]
    tables: "Sequence[Callable[[int], Iterator[Table]]]" = ()
    """Empty for JSON and lists, which have no columns."""

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def records(self) -> Iterator[Records]:
        return chain.from_iterable(block.read() for block in self.blocks)

    def first(self) -> Records:
        if (first := next(self.records(), None)) is None:
            where = " below its header" if self.tables else ""
            raise OrtgradError(f"The data is empty{where}. Give at least one example.")
        return first


def shards_in(folder: Path, files: Sequence[Path], media: tuple[str, ...]) -> list[Path]:
    """None where they are only notes among files with the suffixes of `media`."""
    shown = without_markers(folder, files)
    shards = [file for file in shown if file.suffix.lower() in _SHARDS]
    if not shards or len(shards) < sum(file.suffix.lower() in media for file in shown):
        return []
    refuse_mixed_rows(folder, shards)
    report_unread(folder, shown, shards, "JSON Lines or Parquet")
    return shards


def matching(pattern: Path) -> list[Path]:
    found = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    return [path for path in found if path.is_file() and path.suffix.lower() in SUFFIXES]


def of_files(
    source: Path,
    files: Sequence[Path],
    delimited: "Callable[[Path], Delimited]",
    encoding: str | None,
) -> Source:
    """`source` is the one file, the files' folder or their pattern."""
    protect(*files)
    blocks: list[RecordBlock] = []
    tables: list[Callable[[int], Iterator[Table]]] = []
    for path in files:
        check_content(path)
        if path.suffix.lower() not in (".parquet", *DELIMITED):
            blocks += json_blocks(path, encoding)
            continue
        require("pyarrow", "tables")
        from ortgrad.data.sources import columnar

        if path.suffix.lower() == ".parquet":
            blocks += columnar.parquet_blocks(source, path)
            tables.append(partial(columnar.parquet_tables, source, path))
        else:
            blocks += columnar.delimited_blocks(file := delimited(path))
            tables.append(file.tables)
    return Source(blocks, tables if len(tables) == len(files) else ())


def of_frame(frame: Any) -> Source:
    """Or of a Hugging Face data set, whose images and audio stay encoded that way."""
    require("pyarrow", "tables")
    from ortgrad.data.sources import columnar

    rows = frame.with_format("arrow") if is_hugging_face(frame) else columnar.from_frame(frame)
    blocks = columnar.arrow_blocks(rows, columnar.in_frame)
    return Source(blocks, [partial(columnar.arrow_tables, rows)])


def is_hugging_face(source: Any) -> bool:
    """One with a transform is a map-style dataset like any other."""
    form = getattr(source, "format", None) if hasattr(type(source), "with_format") else None
    return isinstance(form, Mapping) and form.get("type") != "custom"


def of_list(items: Any) -> Source:
    """Of anything with a length whose items are records."""

    def read(first: int) -> Iterator[Records]:
        indices = range(first, min(first + records.BLOCK_ROWS, len(items)))
        yield Records([items[index] for index in indices], counted("item", first + 1, "the data"))

    starts = range(0, len(items), records.BLOCK_ROWS)
    return Source([RecordBlock(partial(read, first), records.BLOCK_BYTES) for first in starts])


def of_media_files(
    rows: Sequence[Mapping[str, Any]], key: str, classes: Sequence[str] | None = None
) -> Source:
    """Records that name a file each, and are shuffled as a whole however many they are."""
    declared = {"label": classes} if classes else None
    whole = Records(rows, lambda row: quoted(rows[row][key]), classes=declared)
    return Source([RecordBlock(lambda: iter([whole]), 0)])
