"""The tensors that last from one step to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradient_builders.core import Array
from ortgrad.runtime import Buffer, Device

Shapes = Mapping[str, Sequence[int]]


class State:
    """Named buffers of one type, which is all that a checkpoint needs to hold.

    They are views of a few flat buffers, so that an update takes no notice of where one ends.
    """

    def __init__(self, dtype: np.dtype[Any], device: Device) -> None:
        self.dtype, self.device = dtype, device
        self.buffers: dict[str, Buffer] = {}

    def add(self, shapes: Shapes, initial: float = 0.0) -> Buffer:
        """Make room for more tensors, and return the flat buffer that holds them."""
        flat, views = self.scratch(shapes)
        if initial:
            flat.copy_from(np.broadcast_to(np.array(initial, self.dtype), flat.shape))
        self.buffers |= views
        return flat

    def scratch(self, shapes: Shapes) -> tuple[Buffer, dict[str, Buffer]]:
        """A flat buffer and its views, which are no part of the state."""
        flat, views = Buffer.joined(shapes.values(), self.dtype, self.device)
        return flat, dict(zip(shapes, views, strict=True))


class Staged:
    """Small state whose next values wait in a twin buffer until the step is known to be sound."""

    def __init__(self, state: State, shapes: Shapes) -> None:
        self._now = state.add(shapes)
        self._next, self.next = state.scratch(shapes)

    def commit(self) -> None:
        if self.next:
            self._now.copy_from(self._next)


class Arrays(dict[str, Any]):
    """Copies of parameters or gradients, by name. A gradient that is always zero may be None."""

    def __init__(
        self,
        arrays: Mapping[str, Array | None],
        sizes: Mapping[str, int],
        on_assignment: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        super().__init__(arrays)
        self._sizes, self._on_assignment = sizes, on_assignment

    def __setitem__(self, name: str, value: Any) -> None:
        if self._on_assignment:
            self._on_assignment({name: value})
        super().__setitem__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is tied to no trainer

    @property
    def vector(self) -> Array:
        """All of them in one vector, in the order of `Trainer.parameters`."""
        return np.concatenate(
            [
                np.zeros(size, np.float32) if self[name] is None else np.ravel(self[name])
                for name, size in self._sizes.items()
            ]
        )
