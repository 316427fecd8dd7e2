"""Data frames, and keeping named columns in the order that the model was trained with."""

import logging
from collections.abc import Sequence
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Field
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import matches
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")


def is_frame(value: Any) -> bool:
    """Whether it is a table of pandas, Polars or Arrow."""
    return hasattr(type(value), "columns") and hasattr(value, "__array__")


def is_table(value: Any, fields: Sequence[Field]) -> bool:
    """Whether it is a frame whose columns must be shared out, and not one key's array."""
    required = [field for field in fields if not field.optional]
    if not is_frame(value) or len(required) != 1:
        return is_frame(value)
    [field] = required
    return value.shape[1] > 1 if field.target else not field.fits(value.shape)


class ColumnOrder:
    """Matches columns to `options.feature_names`, and adds to those what is new."""

    def __init__(self, fields: Sequence[Field], options: DataOptions) -> None:
        self._known = options.feature_names
        inputs = [field.name for field in fields if not (field.target or field.optional)]
        self._chosen = {inputs[0]: options.columns} if len(inputs) == 1 else {}
        self._seen: dict[tuple[str, ...], list[int] | None] = {}  # so that each is reported once

    def arranged(self, value: Any, field: Field) -> Any:
        """A frame with the field's columns in their order. Anything else stays as it is."""
        if not is_frame(value):
            return value
        is_arrow = hasattr(type(value), "column_names")
        names = list(value.column_names if is_arrow else value.columns)
        if not all(isinstance(name, str) for name in names):  # pandas numbers unnamed columns
            return value
        if (key := (field.name, *names)) not in self._seen:
            self._seen[key] = self.positions(names, field)
        if (positions := self._seen[key]) is None:
            self.remember(names, field)
            return value
        chosen = [names[position] for position in positions]
        self.remember(chosen, field)
        return value.select(chosen) if is_arrow else value[chosen]

    def positions(self, names: Sequence[str], field: Field) -> list[int] | None:
        """Where the field's columns are, or None if the model knows no names."""
        known = self._chosen.get(field.name) or self._known.get(field.name)
        if not known:
            return None
        found = [matches(name, names) for name in known]
        if missing := [name for name, places in zip(known, found, strict=True) if len(places) != 1]:
            raise OrtgradError(
                f"{quoted(field.name)} had the columns {listing(known, most=12)}, but this data "
                f"has no single {listing(missing, 'or')}, only {listing(names, most=12)}. Rename "
                "them, or list them in the model's order as columns."
            )
        positions = [place for [place] in found]
        if positions != list(range(len(names))):
            logger.info("%s takes the columns %s.", quoted(field.name), listing(known, most=12))
        return positions

    def remember(self, names: Sequence[str], field: Field) -> bool:
        """Whether the names can tell the columns apart, and so are kept."""
        if are_distinct := all(names) and len(set(names)) == len(names):
            self._known[field.name] = list(names)
        return are_distinct
