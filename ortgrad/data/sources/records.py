"""The objects in a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import find, matches

_FORM = 'Put one object on each line, such as {"text": "...", "label": "..."}.'
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks

Placed = tuple[str, int, Any]
"""A value, after where it is: "line" and 7, say."""


class Records:
    """The objects, one after another or in an array, and the place of each.

    Attributes:
        first: The first object.
        examples: Each key of any object, with its first value other than null or an empty list.
    """

    def __init__(self, path: Path | str, placed: Iterable[Placed]) -> None:
        self._path = path
        self._placed = list(placed)
        self._records = [record for _, _, record in self._placed]
        if not self._records:
            raise OrtgradError(f"{quoted(path)} is empty. {_FORM}")
        self.examples: dict[str, Any] = {}
        for row, record in enumerate(self._records):
            if not isinstance(record, dict):
                raise OrtgradError(f"There is no JSON object in {self.locate(row)}. {_FORM}")
            for key, value in record.items():
                if self.examples.get(key) in (None, []):
                    self.examples[key] = value
        self.first: dict[str, Any] = self._records[0]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> Any:
        return self._records[row]

    def has(self, *keys: str) -> bool:
        """Whether the first object has them all."""
        return all(matches(key, [*self.first]) for key in keys)

    def mentions(self, *keys: str) -> bool:
        """Whether each is in some object."""
        return all(matches(key, [*self.examples]) for key in keys)

    def key(self, names: Sequence[str]) -> str | None:
        """The first of the names that some object has, as that spells it."""
        keys = [*self.examples]
        return next((keys[index] for name in names for index in matches(name, keys)), None)

    def locate(self, row: int) -> str:
        unit, number, _ = self._placed[row]
        return f"{unit} {number} of {quoted(self._path)}"

    def values(self, key: str, option: str) -> list[Any]:
        values = []
        for row, record in enumerate(self._records):
            spelled = key
            if key not in record:
                spelled = [*record][find(key, [*record], "key", self.locate(row), option)]
            values.append(record[spelled])
        return values

    def texts(self, key: str) -> list[str]:
        texts = self.values(key, "columns")
        for row, text in enumerate(texts):
            # Half an emoji, as cutting a text in JavaScript leaves it, is no Unicode.
            if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                raise OrtgradError(
                    f"{quoted(key)} in {self.locate(row)} is {quoted(text)}, which is not "
                    "valid text. Correct or remove that line."
                )
        return texts


def parse(text: str, path: Path | str, line: int = 1) -> Iterator[Placed]:
    """Each value with the line that it starts on, counted from `line`, and each item of a list."""
    decoder = json.JSONDecoder(strict=False)
    start = end = count = 0
    lines_before = line - 1
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = "too deep or long"
            if isinstance(error, json.JSONDecodeError):
                problem = f"{error.msg}: line {lines_before + error.lineno} column {error.colno}"
            raise OrtgradError(
                f"Cannot read what starts on line {line} of {quoted(path)} as JSON: "
                f"{problem}. {_FORM}"
            ) from error
        for record in value if isinstance(value, list) else [value]:
            count += 1
            yield ("line", line, record) if record is value else ("item", count, record)
