"""An anchor and its positive with a list of negatives, whose length may differ between lines."""

import logging
from collections.abc import Sequence
from typing import Any

from gradient_builders.errors import OrtgradError
from ortgrad.data.fields import Array, Locate
from ortgrad.data.part import Request
from ortgrad.data.sources.records import Records
from ortgrad.data.text.texts import Texts


class ListedNegatives(Texts):
    """A line with fewer negatives than others repeats its last text, which the loss counts once."""

    def __init__(self, keys: Sequence[str], request: Request) -> None:
        super().__init__([[key] for key in keys], request, split=True)
        self.rows, self._is_open = request.options.rows_per_example, bool(self._counts)
        self._has_warned = False

    def parse(self, records: Records) -> list[Any]:
        columns = zip(*(records.values(key, None) for key in self.keys[2:]), strict=True)
        pairs = zip(*map(records.texts, self.keys[:2]), strict=True)
        lines = []
        for row, (pair, values) in enumerate(zip(pairs, columns, strict=True)):
            listed = [x for y in values for x in (y if isinstance(y, list) else [y] * bool(y))]
            as_records = Records([{self.keys[2]: x} for x in listed], _always(records.locate(row)))
            lines.append(
                self._fitted((*pair, *as_records.texts(self.keys[2])), records.locate(row))
            )
        return lines

    def _fitted(self, texts: tuple[str, ...], place: str) -> tuple[str, ...]:
        if self._is_open:
            return texts
        if len(texts) < self.rows:
            raise OrtgradError(
                f"The loss takes {self.rows} texts for each example, and {place} has {len(texts)}. "
                "Add negatives, or use multiple_negatives without its option texts."
            )
        if len(texts) > self.rows and not self._has_warned:
            self._has_warned = True
            message = "The loss takes only the first %d of the %d negatives in %s."
            logging.getLogger("ortgrad").warning(message, self.rows - 2, len(texts) - 2, place)
        return texts[: self.rows]

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        self.rows = max([self.rows, *map(len, values)])

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        return super().collate([[*x, *x[-1:] * (self.rows - len(x))] for x in values], seeds)


def _always(place: str) -> Locate:
    return lambda _: place
