"""Records, which are dicts of plain values whatever their source, and blocks of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Locate
from ortgrad.data.reading import find, matches

FORM = 'Put one object on each line, such as {"text": "...", "label": "..."}.'
BLOCK_BYTES = 1 << 20
MOST_LINE_BYTES = 16 << 20
BLOCK_ROWS = 512  # what is taken for as much, where the bytes are not known


class Records:
    """Some records that follow one another.

    Attributes:
        folder: What paths in them are relative to.
        classes: The labels that the source declares for a key, in their order.
        examples: Each key of any record, with its first value that is not empty.
    """

    def __init__(
        self,
        records: Sequence[Any],
        locate: Locate,
        folder: Path = Path(),
        classes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._records, self.locate = list(map(_flat, records)), locate
        self.folder, self.classes = folder, classes or {}
        self.examples: dict[str, Any] = {}
        for row, record in enumerate(self._records):
            if not isinstance(record, Mapping):
                raise OrtgradError(f"There is no JSON object in {locate(row)}. {FORM}")
            for key, value in record.items():
                if is_empty(self.examples.get(key)) and (value is not None or row == 0):
                    self.examples[key] = value

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> Any:
        return self._records[row]

    def has(self, *keys: str) -> bool:
        """Whether the first record has them all."""
        return all(matches(key, [*self[0]]) for key in keys)

    def mentions(self, *keys: str) -> bool:
        """Whether each is in some record."""
        return all(matches(key, [*self.examples]) for key in keys)

    def key(self, names: Sequence[str]) -> str | None:
        """The first of the names that some record has, as that spells it."""
        keys = [*self.examples]
        return next((keys[index] for name in names for index in matches(name, keys)), None)

    def example(self, name: str) -> Any:
        return self.examples.get(self.key([name]) or "")

    def values(self, key: str, option: str | None) -> list[Any]:
        """`option` chooses another key. Without one, a record may lack the key."""
        values = []
        for row, record in enumerate(self._records):
            spelled = key
            if key not in record and (option or matches(key, [*record])):
                spelled = [*record][find(key, [*record], "key", self.locate(row), option)]
            values.append(record.get(spelled))
        return values

    def texts(self, key: str, *, optional: bool = False) -> list[str]:
        texts = self.values(key, None if optional else "columns")
        if optional:
            texts = ["" if text is None else text for text in texts]
        for row, text in enumerate(texts):
            # Half an emoji, as cutting a text in JavaScript leaves it, is no Unicode.
            if not isinstance(text, str) or not (
                text.isascii() or text.encode(errors="replace").decode() == text
            ):
                raise OrtgradError(
                    f"{quoted(key)} in {self.locate(row)} is {quoted(text)}, which is not "
                    "valid text. Correct or remove that line."
                )
        return texts


class RecordBlock(NamedTuple):
    """What can be read without the rest: about a megabyte of lines, or a Parquet row group."""

    read: Callable[[], Iterator[Records]]
    size: int
    """In bytes, uncompressed."""


def _flat(record: Any) -> Any:
    """Hugging Face's translations hold the text of each language under one key."""
    if isinstance(record, dict) and isinstance(texts := record.get("translation"), dict):
        return {key: x for key, x in record.items() if key != "translation"} | texts
    return record


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def counted(unit: str, first: int, source: str) -> Locate:
    return lambda row: f"{unit} {first + row} of {source}"
