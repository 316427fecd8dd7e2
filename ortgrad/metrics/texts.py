"""Metrics of the texts that a model writes, against those of the data."""

import math
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count
from ortgrad.metrics.base import Metric, Scored
from ortgrad.metrics.scores import edit_distance

_INNER_APOSTROPHE = re.compile(r"(?<=\w)['’](?=\w)")


@dataclass(frozen=True)
class TextMetric(Metric):
    """Compares each answer with what the model generates greedily, or a transcript with CTC's.

    Attributes:
        max_new_tokens: By default 64, or twice the tokens of an answer that is longer than 32.
    """

    max_new_tokens: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)

    @abstractmethod
    def score(self, predictions: list[str], references: list[str]) -> float:
        """Over all of the data."""

    def collect(self, batch: Scored) -> Array:
        raise TypeError("A metric of texts takes no scores.")

    def compute(self, table: Array) -> float:
        raise TypeError("A metric of texts takes no scores.")


@dataclass(frozen=True)
class _Compared(TextMetric):
    normalize: bool = False

    def _form(self, text: str) -> str:
        if not self.normalize:
            return text.strip()
        text = _INNER_APOSTROPHE.sub("", text.casefold())
        return " ".join("".join(" " if _is_punctuation(c) else c for c in text).split())


class ExactMatch(_Compared):
    """The share of texts that equal their reference, but for white space at the ends.

    Attributes:
        normalize: Ignore letter case, punctuation and the amount of white space.
    """

    default_name = "exact_match"

    def score(self, predictions: list[str], references: list[str]) -> float:
        pairs = zip(map(self._form, predictions), map(self._form, references), strict=True)
        return float(np.mean([found == true for found, true in pairs]))


class WordErrorRate(_Compared):
    """The words to insert, delete or replace, over those of all references. It can exceed 1.

    Attributes:
        normalize: Ignore letter case and punctuation.
    """

    default_name = "wer"
    higher_is_better = False

    def _units(self, text: str) -> Sequence[str]:
        return text.split()

    def score(self, predictions: list[str], references: list[str]) -> float:
        found, true = (
            [np.array([*self._units(self._form(text))], object) for text in texts]
            for texts in (predictions, references)
        )
        count = sum(map(len, true))
        return sum(map(edit_distance, found, true)) / count if count else math.nan


class CharacterErrorRate(WordErrorRate):
    """As `WordErrorRate`, of characters."""

    default_name = "cer"

    def _units(self, text: str) -> Sequence[str]:
        return text


@dataclass(frozen=True)
class CustomText(TextMetric):
    """`function(predictions, references)`, called once with two lists of texts.

    It returns one number, or a number for each text, and those are averaged.

    Attributes:
        higher_is_better: By default so, unless its name ends in "loss" or "error".
    """

    function: Callable[[list[str], list[str]], Any]
    higher_is_better: bool = field(default=None, kw_only=True)  # type: ignore[assignment, misc]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OrtgradError(f"CustomText takes a function, not {quoted(self.function)}.")
        own = getattr(self.function, "__name__", "metric")
        object.__setattr__(self, "name", self.name or own.strip("<>"))
        if self.higher_is_better is None:
            object.__setattr__(self, "higher_is_better", not self.name.endswith(("loss", "error")))
        super().__post_init__()

    def score(self, predictions: list[str], references: list[str]) -> float:
        result = np.asarray(given := self.function(predictions, references), object)
        if result.shape not in ((), (len(predictions),)) or not all(map(_is_number, result.flat)):
            raise OrtgradError(
                f"The metric {quoted(self.name)} returned {quoted(given)}. Return a number, or one "
                "for each text."
            )
        return float(result.astype(float).mean())


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)
