"""Parameters and gradients on their way to and from the user."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Field, as_array
from ortgrad.graph.names import listing, select

Shapes = Mapping[str, tuple[int, ...]]


class Arrays(dict[str, Any]):
    """Copies of parameters or gradients, by name. A gradient that is always zero is None.

    Attributes:
        loss: With gradients, that of their batch.
    """

    loss: float | None = None

    def __init__(
        self,
        arrays: Mapping[str, Array | None],
        shapes: Shapes,
        on_assignment: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        super().__init__(arrays)
        self._shapes, self._on_assignment = shapes, on_assignment

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *others: Any, **named: Any) -> None:
        values = dict(*others, **named)
        if self._on_assignment:  # dict's own would pass over `__setitem__`
            self._on_assignment(values)
        super().update(values)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is tied to no trainer.
        return Arrays, (dict(self), self._shapes), {"loss": self.loss}

    @property
    def vector(self) -> Array:
        """All of them in one vector, in the order of `Trainer.parameters`."""
        parts = (
            np.zeros(shape, np.float32) if self[name] is None else self[name]
            for name, shape in self._shapes.items()
        )
        return np.concatenate([np.ravel(part) for part in parts])


def by_name(
    given: Any,
    shapes: Shapes,
    needed: Collection[str] = (),
    what: str = "parameter that is being trained",
) -> dict[str, Array]:
    """Checked arrays, from a mapping or from one vector of all."""
    if not isinstance(given, Mapping):
        vector, sizes = _numbers("vector", given), [math.prod(s) for s in shapes.values()]
        if vector.shape != (sum(sizes),):
            raise OrtgradError(
                f"Got an array of shape {list(vector.shape)}. Give a dict by parameter name, or "
                f"one vector of all {sum(sizes)} numbers."
            )
        ends = np.cumsum(sizes, dtype=np.int64)
        parts = zip(shapes.items(), np.split(vector, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}
    select(map(str, given), shapes, what, globs_over=())
    arrays = {name: _numbers(name, value) for name, value in given.items() if value is not None}
    if missing := [name for name in needed if name not in arrays]:
        raise OrtgradError(
            f"There is no gradient for {listing(missing)}. Give zeros, or use freeze."
        )
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise OrtgradError(
                f"{quoted(name)} has the shape {list(shapes[name])}, but {list(array.shape)} was "
                "given. Reshape or transpose it."
            )
    return arrays


def _numbers(name: str, value: Any) -> Array:
    array = as_array(value, Field(name, np.dtype(float)))
    if array.dtype.kind not in "fiuV":
        raise OrtgradError(f"{quoted(name)} was given as {array.dtype}. Give real numbers.")
    return array
