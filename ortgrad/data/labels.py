"""Turning labels into class numbers."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate
from ortgrad.data.reading import tidy
from ortgrad.graph.names import listing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.IGNORECASE | re.ASCII)
_MISSING = ("", "nan", "NaN", "N/A", "n/a", "#N/A", "NULL", "null")


def encode_labels(
    labels: Sequence[str], field: Field, classes: Sequence[str] | None, locate: Locate
) -> tuple[Array, Sequence[str] | None]:
    """Each label's number, and the classes. Without `classes`, numbers stand for themselves."""
    labels = [tidy(label) for label in labels]
    distinct = dict.fromkeys(labels)
    if classes is None:
        if missing := [label for label in distinct if label in _MISSING]:
            raise OrtgradError(
                f"The label is missing in {locate(labels.index(missing[0]))}. Fill it in or "
                "remove that row."
            )
        words = [label for label in distinct if not _NUMBER.fullmatch(label)]
        if not words:
            return np.array(labels, dtype=np.float64), None
        if len(words) < len(distinct):
            raise OrtgradError(
                f"The label {quoted(words[0])} in {locate(labels.index(words[0]))} is text, but "
                "others are numbers. Correct that row, or name every class with the classes option."
            )
        classes = tuple(sorted(words))
        _refuse_look_alikes(words, lambda word: locate(labels.index(word)))

    numbers = {tidy(name): number for number, name in enumerate(classes)}
    for label in distinct:
        if label not in numbers:
            raise OrtgradError(
                f"The label {quoted(label)} in {locate(labels.index(label))} is not one of the "
                f"classes {listing(classes)}. Correct it, or give other classes."
            )
    # A target of floats can say yes or no, but would put more classes on a false scale.
    capacity = len(field.valid or classes) if field.is_integer else 2
    if len(classes) > capacity:
        remedy = "Give the model a new head" if field.is_integer else "Use cross_entropy"
        raise OrtgradError(
            f"The data has {len(classes)} classes ({listing(classes)}), but the model and its loss "
            f"have room for {capacity}. {remedy}, or correct the labels."
        )
    return np.array([numbers[label] for label in labels], dtype=np.int64), classes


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


def single_target(fields: Sequence[Field], source: str) -> Field | None:
    targets = [field for field in fields if field.target]
    if len(targets) > 1:
        raise OrtgradError(
            f"{source} has one label per row, but the loss needs "
            f"{listing([field.name for field in targets])}. Give the data as arrays."
        )
    return targets[0] if targets else None
