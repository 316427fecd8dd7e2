"""Reading and assigning any float weight of the model, trained or frozen."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradient_builders.core import Array
from ortgrad.model.weights import stored
from ortgrad.trainer.arrays import Arrays, by_name
from ortgrad.trainer.state import State


class Weights(Arrays):
    """Lists the weights that training changes. A frozen weight is copied when it is looked up."""

    def __init__(self, state: State, on_assignment: Callable[[Mapping[str, Any]], None]) -> None:
        task = state.step.task
        super().__init__(state.read(task.state), task.shapes, on_assignment)
        self._model = task.model

    def __missing__(self, name: str) -> Array:
        if name not in self._model.weights:
            raise KeyError(name)
        return stored(self._model, name).copy()


def assign(state: State, values: Any) -> bool:
    """Returns whether a frozen weight has changed, which outdates every session that reads it."""
    task = state.step.task
    shapes = task.shapes
    if isinstance(values, Mapping):
        floats = {name: x for name, x in task.model.weights.items() if x.is_float}
        shapes = {name: tuple(map(int, x.shape)) for name, x in floats.items()}  # type: ignore[arg-type]
    arrays = by_name(values, shapes, what="float weight of the model")
    state.assign({name: x for name, x in arrays.items() if name in task.state})
    frozen = {
        name: x
        for name, x in arrays.items()
        if name not in task.state and not np.array_equal(x, stored(task.model, name))
    }
    task.edited.assign_frozen(frozen)
    return bool(frozen)
