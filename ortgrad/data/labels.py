"""Turning labels into class numbers, or into the numbers to regress on."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate, as_array, check_finite, converted, shaped
from ortgrad.data.part import Part, Request
from ortgrad.data.reading import tidy
from ortgrad.data.sources.records import Records
from ortgrad.graph.names import listing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.IGNORECASE | re.ASCII)
_WITH_COMMA = re.compile(r"-?\d+,\d+", re.ASCII)
_MISSING = ("", "nan", "NaN", "N/A", "n/a", "#N/A", "NULL", "null")


def encode_labels(
    labels: Sequence[str], field: Field, classes: Sequence[str] | None, locate: Locate
) -> tuple[Array, Sequence[str] | None]:
    """Each label's number, and the classes. Numbers stand for themselves, unless they are names."""
    labels = [tidy(label) for label in labels]
    distinct = dict.fromkeys(labels)

    def place(label: str) -> str:
        return locate(labels.index(label))

    if missing := [x for x in distinct if x in _MISSING and x not in (classes or ())]:
        raise OrtgradError(
            f"The label is missing in {place(missing[0])}. Fill it in or remove that row."
        )
    words = [label for label in distinct if not _NUMBER.fullmatch(label)]
    if not (words or _has_numerals(classes)):
        return np.array(labels, dtype=np.float64), classes
    if classes is None:
        classes = _sorted_classes(words, len(distinct), field, place)
    # A target of floats can say yes or no, but would put more classes on a false scale.
    capacity = len(field.valid or classes) if field.is_integer else 2
    if len(classes) > capacity:
        remedy = "Give the model a new head" if field.is_integer else "Use cross_entropy"
        raise OrtgradError(
            f"The data has {len(classes)} classes ({listing(classes)}), but the model and its loss "
            f"have room for {capacity}. {remedy}, or correct the labels."
        )
    spellings: list[dict[str, list[int]]] = [{}, {}]  # as written, and in any letter case
    for number, name in enumerate(map(tidy, classes)):
        spellings[0].setdefault(name, []).append(number)
        spellings[1].setdefault(name.casefold(), []).append(number)
    numbers = {}
    for label in distinct:
        found = spellings[0].get(label) or spellings[1].get(label.casefold(), [])
        if len(found) != 1:
            raise OrtgradError(
                f"The label {quoted(label)} in {place(label)} is {'more than' if found else 'not'} "
                f"one of the classes {listing(classes)}. Correct it, give the labels in the "
                "model's order as classes (--class), or give the model a new head."
            )
        [numbers[label]] = found
    return np.array([numbers[label] for label in labels], dtype=np.int64), classes


def _has_numerals(classes: Sequence[str] | None) -> bool:
    return any(map(_NUMBER.fullmatch, classes or ()))


def _sorted_classes(
    words: Sequence[str], count: int, field: Field, place: Callable[[str], str]
) -> Sequence[str]:
    if len(words) < count:
        raise OrtgradError(
            f"The label {quoted(words[0])} in {place(words[0])} is text, but others are numbers. "
            "Correct that row, or name every class with the classes option."
        )
    _refuse_look_alikes(words, place)
    classes = tuple(sorted(words))
    if field.has_order and [word.lower() for word in classes] != ["false", "true"]:
        raise OrtgradError(
            f"The model does not say which of its outputs are {listing(classes)}. Give every "
            "class, in the model's order, as classes (--class)."
        )
    return classes


def _refuse_look_alikes(words: Sequence[str], locate: Callable[[str], str]) -> None:
    """A slip such as "Cat" or "cat." must not become a class. Single letters keep their case."""
    seen: dict[str, str] = {}
    for word in words:
        plain = unicodedata.normalize("NFKC", word).rstrip(".")
        other = seen.setdefault(plain.casefold() if len(plain) > 1 else plain, word)
        if other != word:
            raise OrtgradError(
                f"The labels {quoted(other)} in {locate(other)} and {quoted(word)} in "
                f"{locate(word)} look like one class. Spell them alike, or name every class with "
                "the classes option."
            )


class LabelSet:
    """The distinct labels of a data set, which get their numbers once all have been seen."""

    def __init__(self, target: Field, classes: Sequence[str] | None) -> None:
        self._target, self._classes = target, classes
        self._places: dict[str, str] = {}
        self.numbers: dict[str, Any] = {}

    def add(self, labels: Iterable[Iterable[str]], locate: Locate) -> None:
        """`labels` has those of each record."""
        for row, own in enumerate(labels):
            for label in own:
                if label not in self._places:
                    self._places[label] = locate(row)

    def settle(self) -> dict[str, Any]:
        locate = list(self._places.values()).__getitem__
        numbers, classes = encode_labels([*self._places], self._target, self._classes, locate)
        check_finite(numbers := converted(numbers, self._target, locate), self._target, locate)
        self.numbers = dict(zip(self._places, numbers, strict=True))
        return {"classes": classes}


def as_label(value: Any, names: Sequence[str] = ()) -> str:
    """`names` are those that the source declares for its class numbers."""
    if type(value) is int and 0 <= value < len(names):
        return names[value]
    return "" if value is None else str(value)


def label_keys(records: Records, request: Request) -> list[str]:
    own = [field.name for field in request.fields if field.target and field.shape != ()]
    usual = ("label", "labels", *own, "target", "score")
    return request.options.targets or [records.key(usual) or "label"]


class Label(Part):
    """A class, a number, a list of numbers, or the list of classes that apply."""

    options = ("target", "classes", "decimal", "allow_nan")

    def __init__(self, records: Records, target: Field, request: Request, rows: int = 1) -> None:
        self.keys, self.rows = label_keys(records, request), rows
        if target.is_integer and len(target.shape or ()) > 1 and target.size(-1) != len(self.keys):
            raise OrtgradError(
                "The loss needs a label for each token, which one text with one label does not "
                'give. Use the causal_lm loss, or give each line "tokens" and "tags".'
            )
        self._target, self._options = target, request.options
        self._declared = records.classes.get(self.keys[0], ())
        classes = request.options.classes or self._declared or None
        first = records.example(self.keys[0])
        self._is_vector = len(self.keys) > 1 or isinstance(first, list)
        self._is_set = isinstance(first, list) and bool(self._declared or _has_words(first))
        self._are_names = target.is_integer or _has_numerals(classes)
        self._width: int | None = None
        if self._is_set:
            valid = range(target.size(1) or 0) or None
            target = Field(target.name, np.dtype(np.int64), valid=valid, has_order=target.has_order)
        self._labels = LabelSet(target, classes)

    def parse(self, records: Records) -> list[Any]:
        columns = [records.values(key, "target") for key in self.keys]
        values = columns[0] if len(columns) == 1 else [*map(list, zip(*columns, strict=True))]
        for row, value in enumerate(values):
            if isinstance(value, list) and not self._is_set:
                self._width = self._width or len(value)
            fits = isinstance(value, list) == self._is_vector and not isinstance(value, dict)
            if not fits or (self._width and len(value) != self._width):
                raise OrtgradError(
                    f"The label in {records.locate(row)} is {quoted(value)}. Give every line a "
                    "class, a number, or a list of as many numbers."
                )
        if self._is_set:
            return [[as_label(x, self._declared) for x in value] for value in values]
        if self._is_vector:
            return [[self._number(x, records.locate, n) for x in v] for n, v in enumerate(values)]
        if self._are_names:
            return [as_label(value, self._declared) for value in values]
        return [self._number(value, records.locate, row) for row, value in enumerate(values)]

    def _number(self, value: Any, locate: Locate, row: int) -> float | str:
        """Or else a label. A table's cells are text."""
        if isinstance(value, int | float) and abs(value) < 1e300:
            return float(value)
        label = tidy(as_label(value))
        if _WITH_COMMA.fullmatch(label) and self._options.decimal != ".":
            if label[-4:-3] == "," and not self._options.decimal:
                raise OrtgradError(
                    f"The comma of {quoted(label)} in {locate(row)} could be a decimal mark or a "
                    'mark between thousands. Give the decimal option as "." or ",".'
                )
            label = label.replace(",", ".")
        elif self._options.decimal == ".":
            label = label.replace(",", "")
        if label.lower() in ("true", "false"):
            return float(label.lower() == "true")
        if _NUMBER.fullmatch(label) or (self._options.allow_nan and label in _MISSING):
            return float(label if label not in _MISSING else "nan")
        if self._is_vector:
            raise OrtgradError(
                f"The label {quoted(label)} in {locate(row)} is no number. Correct it."
            )
        return label

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        if self._is_set:
            return self._labels.add(values, locate)
        rows = [n for n, value in enumerate(values) if not isinstance(value, str)]
        self._labels.add(([x] if isinstance(x, str) else [] for x in values), locate)
        if rows:
            numbers = shaped(as_array([values[n] for n in rows], self._target), self._target)
            numbers = converted(numbers, self._target, lambda n: locate(rows[n]))
            if not self._options.allow_nan:
                check_finite(numbers, self._target, lambda n: locate(rows[n]))
            # So that a word among numbers does not become a class.
            self._labels.add([[] if self._is_vector else ["0"]], lambda _: locate(rows[0]))
        return None

    def settle(self) -> dict[str, Any]:
        found = self._labels.settle()
        if self._is_set:
            self._width = self._target.size(1) or len(found["classes"])
        return found

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        numbers, target = self._labels.numbers, self._target
        array = np.zeros((len(values), *filter(None, [self._width])), target.dtype)
        for row, value in enumerate(values):
            if self._is_set:
                array[row, [numbers[label] for label in value]] = 1
            else:
                array[row] = numbers[value] if isinstance(value, str) else value
        return {target.name: np.ascontiguousarray(shaped(array, target).repeat(self.rows, 0))}


def _has_words(values: Sequence[Any]) -> bool:
    return any(isinstance(x, str) and not _NUMBER.fullmatch(x) for x in values)
