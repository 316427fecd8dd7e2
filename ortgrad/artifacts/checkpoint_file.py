"""Recognising and verifying a trainer's checkpoint. docs/file-formats.md describes the file."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.migrations import Record, upgraded_checkpoint, upgraded_data
from ortgrad.model.fingerprint import Fingerprint

FORMAT, VERSION = "ortgrad.checkpoint", 2
HELD = "ortgrad.held/"  # starts the names of the batches that wait for their window


def stored_fingerprint(record: Record) -> Fingerprint:
    return Fingerprint(record["model"], record["attributes"])


def stored_data_options(record: Record, model: Graph) -> Record:
    inputs = (x for name, x in model.inputs.items() if "past" not in name)  # no KV cache
    return upgraded_data(record, (x.spec.shape or () for x in inputs))


def is_checkpoint(file: Any) -> bool:
    return bool((file.metadata() or {}).get("format") == FORMAT)


def holds_checkpoint(path: StrPath) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return is_checkpoint(file)
    except (OSError, safetensors.SafetensorError):
        return False


def verified_records(file: Any, path: StrPath) -> list[Record]:
    """Only one, unless the file leaves its repairs open. Then the likeliest comes first."""
    metadata = file.metadata()
    if not is_checkpoint(file):
        raise OrtgradError(
            f"{quoted(path)} holds tensors, but is no checkpoint of ortgrad's. Give a file that "
            "save_checkpoint or --checkpoint wrote."
        )
    if (version := metadata.get("version")) not in ("1", str(VERSION)):
        raise OrtgradError(
            f"The checkpoint {quoted(path)} has format version {quoted(version)}, and this ortgrad "
            f"reads up to {VERSION}. It is from a newer release: upgrade ortgrad."
        )
    text = metadata.get("trainer", "")
    tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
    if checksum(text, tensors) != metadata.get("checksum"):
        raise OrtgradError(
            f"The checkpoint {quoted(path)} is damaged: its checksum is wrong. Use another copy."
        )
    record = json.loads(text)
    return upgraded_checkpoint(record) if version == "1" else [record]


def checksum(text: str, tensors: Iterable[tuple[str, Array]]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in tensors:
        crc = zlib.crc32(f"{name}{array.dtype}{list(array.shape)}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"
