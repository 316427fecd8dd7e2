"""Reading the subset of Universal Binary JSON in which cuDNN's frontend serializes a plan."""

import struct
from io import BytesIO
from typing import Any

_NUMBERS = {b"i": ">b", b"U": ">B", b"I": ">h", b"l": ">i", b"L": ">q", b"d": ">f", b"D": ">d"}
_WORDS = {b"T": True, b"F": False, b"Z": None}


def loads(data: bytes) -> Any:
    file = BytesIO(data)

    def value(marker: bytes) -> Any:
        if number := _NUMBERS.get(marker):
            return struct.unpack(number, file.read(struct.calcsize(number)))[0]
        if marker == b"S":
            return text(file.read(1))
        if marker == b"[":
            return [value(first) for first in iter(lambda: file.read(1), b"]")]
        if marker == b"{":
            return {text(first): value(file.read(1)) for first in iter(lambda: file.read(1), b"}")}
        return _WORDS[marker]

    def text(marker: bytes) -> str:
        return file.read(value(marker)).decode()

    return value(file.read(1))
