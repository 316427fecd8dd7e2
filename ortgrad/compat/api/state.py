"""What a `Module` and its `Optimizer` share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.ort_training.checkpoint import Checkpoint
from ortgrad.files import StrPath
from ortgrad.guard import Guard, guarding, protect

T = TypeVar("T")


class Parameter:
    """`grad` is None until a `Module` trains it."""

    def __init__(self, name: str, data: Array, requires_grad: bool) -> None:
        self.name, self._data, self.requires_grad = name, data, requires_grad
        self.grad: Array | None = None

    @property
    def data(self) -> Array:
        return self._data

    @data.setter
    def data(self, value: Array) -> None:
        if np.shape(value) != self._data.shape:
            raise OrtgradError(
                f"{quoted(self.name)} has the shape {list(self._data.shape)}, not "
                f"{list(np.shape(value))}. Give an array of that shape."
            )
        self._data[...] = value


class _Named(Generic[T]):
    """Like a dict, except that it iterates over pairs."""

    def __init__(self, entries: dict[str, T]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> T:
        return self._entries[name]

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[tuple[str, T]]:
        return iter(self._entries.items())

    def __len__(self) -> int:
        return len(self._entries)


class Parameters(_Named[Parameter]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        weights, self._checkpoint = checkpoint.weights, checkpoint
        super().__init__({n: Parameter(n, x, n in checkpoint.trained) for n, x in weights.items()})

    def __getitem__(self, name: str) -> Parameter:
        check_loaded(self._checkpoint)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        check_loaded(self._checkpoint)
        return super().__iter__()

    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value


class Properties(_Named[int | float | str]):
    def __setitem__(self, name: str, value: int | float | str) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, int | float | str):
            raise OrtgradError(f"The property {quoted(name)} must be an int, a float or a str.")
        self._entries[name] = value


class CheckpointState:
    """The file is onnxruntime-training's own, so each of the two reads the other's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.guard = Guard()  # of its own file, and of the models that are trained with it
        self.properties = Properties(checkpoint.properties)
        self.parameters = Parameters(checkpoint)

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: StrPath) -> CheckpointState:
        state = cls(Checkpoint.load(checkpoint_uri, accept_nominal=True))
        with guarding(state.guard):
            protect(checkpoint_uri, kind="checkpoint")
        return state

    @staticmethod
    def save_checkpoint(
        state: CheckpointState, checkpoint_uri: StrPath, include_optimizer_state: bool = False
    ) -> None:
        progress = state.checkpoint.progress if include_optimizer_state else None
        with guarding(state.guard):
            replace(state.checkpoint, progress=progress).save(checkpoint_uri)


def check_loaded(checkpoint: Checkpoint) -> None:
    if checkpoint.is_nominal:
        raise OrtgradError(
            "The checkpoint is nominal, so its parameters have no values yet. Give them all with "
            "module.copy_buffer_to_parameters(buffer, trainable_only=False)."
        )
