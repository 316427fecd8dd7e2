"""Batches for private training, in which no example's padding depends on another example.

Clipping bounds what an example adds to the sum. It does not bound what an example changes in the
others' gradients, as the longest does when they are padded to its length. So the private step is
told each example's own sizes, and cuts the padding off.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import shape_of
from ortgrad.data.fields import Field
from ortgrad.data.padding import stacked
from ortgrad.graph.names import attention_masks
from ortgrad.step.examples import open_axes, row_axes
from ortgrad.step.private import SIZES
from ortgrad.step.task import Task

Arrays = Mapping[str, Any]

_BESIDE_THE_TOKENS = {"token_type_ids", "position_ids"}


class Ragged:
    def __init__(self, task: Task) -> None:
        self._rows, self._open = row_axes(task), open_axes(task)
        self._rows_each, self._sizes_name = task.objective.example.rows, task.unique(SIZES)
        self._inputs = [pair for pair in self._open if pair[0] in task.model.inputs]
        self._mask = _mask_of_all(task, self._inputs)
        self._first_sizes: dict[tuple[str, int], int] = {}

    def of_rows(self, take: Callable[[Array], Arrays], indices: Array) -> dict[str, Any]:
        """`take` pads what it is asked for together, so it is asked for each example alone."""
        if not len(indices):
            return self._as_it_is(self._some(take(np.arange(1)), 0, 0))
        if not self._open:
            return dict(take(indices))
        return self._joined([self._unpadded(take(index)) for index in indices[:, None]])

    def of_batch(self, batch: Arrays) -> dict[str, Any]:
        """The caller has padded it. A mask tells how far, or else the sizes must never change."""
        count = self._count(batch)
        if count and self._mask and all(isinstance(batch[n], np.ndarray) for n in self._rows):
            return self._joined([self._unpadded(self._some(batch, i, i + 1)) for i in range(count)])
        for name, axis in self._inputs if count else ():
            size = shape_of(batch[name])[axis]
            if (first := self._first_sizes.setdefault((name, axis), size)) != size:
                raise OrtgradError(
                    f"Axis {axis} of {quoted(name)} is {size} long, and was {first} before. In a "
                    "batch that is padded to its longest example, that one changes all others' "
                    "gradients, which no noise covers. Pad to one fixed length, or use fit."
                )
        return self._as_it_is(batch)

    def _count(self, batch: Arrays) -> int:
        name, axis = next(iter(self._rows.items()))
        return shape_of(batch[name])[axis] // self._rows_each

    def _some(self, batch: Arrays, start: int, stop: int) -> Arrays:
        rows = slice(start * self._rows_each, stop * self._rows_each)
        return {**batch, **{n: _cut(batch[n], axis, rows) for n, axis in self._rows.items()}}

    def _sizes(self, batch: Arrays) -> list[int]:
        return [shape_of(batch[name])[axis] for name, axis in self._open]

    def _as_it_is(self, batch: Arrays) -> dict[str, Any]:
        sizes = np.full((self._count(batch), len(self._open)), self._sizes(batch), np.int64)
        return {**batch, self._sizes_name: sizes}

    def _unpadded(self, example: Arrays) -> Arrays:
        """Without the positions at either end that its attention mask leaves out."""
        if self._mask is None:
            return example
        is_real = example[self._mask].any(axis=0)
        kept = np.flatnonzero(is_real) if is_real.any() else [0]
        along = [(n, axis) for n, axis in self._open if example[n].shape[axis] == len(is_real)]
        return {
            **example,
            **{n: _cut(example[n], a, slice(kept[0], kept[-1] + 1)) for n, a in along},
        }

    def _joined(self, examples: Sequence[Arrays]) -> dict[str, Any]:
        examples = sorted(examples, key=self._sizes)
        batch = {**examples[0], self._sizes_name: np.array([*map(self._sizes, examples)], np.int64)}
        for name in batch.keys() - {*self._rows, self._sizes_name}:
            if not all(
                x[name] is batch[name] or np.array_equal(x[name], batch[name]) for x in examples
            ):
                raise OrtgradError(
                    f"The examples differ in {quoted(name)}, which a batch shares. Make them alike."
                )
        for name, axis in self._rows.items():
            parts = [example[name] for example in examples]
            batch[name] = np.concatenate(stacked(parts, Field(name, parts[0].dtype)), axis)
        return batch


def _mask_of_all(task: Task, axes: Sequence[tuple[str, int]]) -> str | None:
    """The attention mask, if the model's only open axis is that of the one sequence it marks."""
    inputs, names = task.model.inputs, [name for name, _ in axes]
    masks = [n for n in attention_masks(names) if inputs[n].rank == 2 and not inputs[n].is_float]
    sequences = [name for name in names if name not in {*masks, *_BESIDE_THE_TOKENS}]
    return masks[0] if len(masks) == len(sequences) == 1 else None


def _cut(array: Array, axis: int, part: slice) -> Array:
    return array[(*[slice(None)] * axis, part)]
