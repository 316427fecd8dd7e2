"""Finding the blocks of whatever was given as a language model's data."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortgrad.data.frames import is_frame
from ortgrad.data.language.shards import ShardBlock, blocks_of, blocks_of_records
from ortgrad.data.sources.folders import files_in, refuse_mixed_rows, report_unread, without_markers
from ortgrad.files import reading

_SHARDS = (".jsonl", ".ndjson", ".parquet")
_TEXT_KEYS = {"messages", "conversations", "prompt", "text"}


def find_blocks(source: Any, encoding: str | None) -> list[ShardBlock] | None:
    """Of a file, a folder or pattern of shards, or a list of records. None for other data."""
    if isinstance(source, str | os.PathLike):
        with reading(source):
            files = _files(Path(source))
        return [block for path in files for block in blocks_of(path, encoding)] if files else None
    # Hugging Face's data sets are no Sequence, and are known by their `features`.
    is_indexed = isinstance(source, list) or (hasattr(source, "features") and not is_frame(source))
    if is_indexed and hasattr(source, "__len__") and len(source) and _is_record(source[0]):
        return blocks_of_records(source)
    return None


def _is_record(item: Any) -> bool:
    """As opposed to a batch."""
    if not isinstance(item, Mapping):
        return False
    ids = item.get("input_ids")
    is_one_row = isinstance(ids, list) and all(isinstance(token, int) for token in ids)
    return is_one_row or bool(item.keys() & _TEXT_KEYS)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in (*_SHARDS, ".json") else []
    if not path.is_dir():
        matched = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        return [file for match in matched if match.is_file() for file in _files(match)]
    shown = without_markers(path, files_in(path))
    shards = [file for file in shown if file.suffix.lower() in _SHARDS]
    if not shards or any(file.suffix == ".npy" for file in shown):
        return []
    refuse_mixed_rows(path, shards)
    report_unread(path, shown, shards, "JSON Lines or Parquet")
    return shards
