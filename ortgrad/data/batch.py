"""Checking one batch, and filling it up for a model with a fixed batch size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradient_builders.core.dims import Symbol
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import (
    Field,
    as_array,
    check_finite,
    check_logits,
    converted,
    shaped,
    wrong_shape,
)
from ortgrad.data.frames import ColumnOrder
from ortgrad.data.options import DataOptions
from ortgrad.graph.names import listing

LABEL_KEYS = ("labels", "label")  # what Hugging Face data calls the target
_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory


class BatchChecker:
    """Checks and converts batches. Arrays that are right, and device tensors, are not copied.

    NaN passes, since `check_batch_finite` costs more than all the rest.
    A batch need not have the model's fixed batch size. `options` say which columns of a data
    frame to take.
    """

    def __init__(self, fields: Sequence[Field], *, options: DataOptions | None = None) -> None:
        self._order = ColumnOrder(fields, options or DataOptions())
        self._fields = {field.name: field for field in fields}
        self._last_good_shape: dict[str, tuple[int, ...]] = {}

    def __call__(self, batch: Any, *, may_be_empty: bool = False) -> dict[str, Any]:
        if type(batch) is not dict or batch.keys() != self._fields.keys():
            batch = by_name(batch, list(self._fields.values()))
        checked = {}
        lengths = {}
        for name, value in batch.items():
            field = self._fields[name]
            if type(value) is np.ndarray and value.shape == self._last_good_shape.get(name):
                value = converted(value, field)
                shape = value.shape
            else:
                value, shape = self._check_fully(value, field)
                self._last_good_shape[name] = shape
            checked[name] = value
            if shape and field.per_row:
                lengths[name] = shape[0]
        if any(lengths.values()) or not may_be_empty:
            common_length(lengths, "The batch")
        return checked

    def _check_fully(self, value: Any, field: Field) -> tuple[Any, tuple[int, ...]]:
        if not _on_device(value):
            value = self._order.arranged(value, field)
            array = shaped(as_array(value, field), field)
            check_logits(array := converted(array, field), field)
            return array, array.shape
        if not field.fits(shape := shape_of(value)):
            raise wrong_shape(shape, field)
        return value, shape


class SharedSizes:
    """Checks that the axes to which a model gives one name are equally long.

    Gradients are built on that, and the runtime does not check it.
    """

    def __init__(self, shapes: Mapping[str, Sequence[object]], rows: object) -> None:
        first: dict[object, tuple[str, int]] = {}
        self._pairs = [
            (size, *other, name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if isinstance(size, Symbol)
            and (other := first.setdefault(size, (name, axis))) != (name, axis)
            and (axis or other[1] or size != rows)  # `BatchChecker` counts the rows
        ]

    def __call__(self, batch: Mapping[str, Any]) -> None:
        for size, other, other_axis, name, axis in self._pairs:
            if name in batch and other in batch:
                a, b = shape_of(batch[other]), shape_of(batch[name])
                if a[other_axis] != b[axis] and 0 not in (a[0], b[0]):
                    raise OrtgradError(
                        f"The size {quoted(size)} is {a[other_axis]} in axis {other_axis} of "
                        f"{quoted(other)}, and {b[axis]} in axis {axis} of {quoted(name)}, whose "
                        f"shape is {list(b)}. Make them equal or, if the model's inputs may differ "
                        "there, name them apart with input_shapes (--input-shape)."
                    )


def check_batch_finite(batch: Mapping[str, Any], fields: Sequence[Field]) -> None:
    """Tensors on a device are not read."""
    for field in fields:
        if isinstance(array := batch.get(field.name), np.ndarray):
            check_finite(array, field)


def by_name(batch: Any, fields: Sequence[Field], label_key: str | None = None) -> dict[str, Any]:
    """The batch's values under the fields' names, with none missing and none left over."""
    ordered = sorted(fields, key=lambda field: field.target)
    names = [field.name for field in ordered]
    required = [field.name for field in ordered if not field.optional]
    targets = [field.name for field in ordered if field.target]
    labels_only = names == targets  # the inputs are then passed over
    if isinstance(batch, tuple) and hasattr(batch, "_asdict"):
        batch = batch._asdict()
    if isinstance(batch, tuple | list):
        batch = batch[-len(names) :] if labels_only else batch
        if len(batch) not in (len(names), len(required)):
            raise OrtgradError(
                f"The batch has {len(batch)} items, but the model needs {listing(required)}. "
                "Give them in that order, or in a dict."
            )
        return dict(zip(names if len(batch) == len(names) else required, batch, strict=True))
    if not isinstance(batch, Mapping):
        if len(required) == 1:
            return {required[0]: batch}
        raise OrtgradError(
            f"The batch is of type {type(batch).__name__}. Give a dict with {listing(required)}."
        )

    values = dict(batch)
    for key in (label_key,) if label_key else LABEL_KEYS:
        if len(targets) == 1 and targets[0] not in values and key in values and key not in names:
            values[targets[0]] = values.pop(key)
    for field in fields:
        if field.defaults_to_tokens and field.name not in values and "input_ids" in values:
            ids, mask = (as_array(values.get(n, 1), field) for n in ("input_ids", "attention_mask"))
            is_real = mask != 0 if mask.shape == ids.shape else True
            values[field.name] = np.where(is_real, ids, field.ignore_index or 0)
    if missing := [name for name in required if name not in values]:
        raise OrtgradError(
            f"The data lacks {listing(missing)}. It has {listing(batch)}, and the model needs "
            f"{listing(required)}. Add or rename keys."
        )
    if not labels_only and (extra := [key for key in values if key not in names]):
        raise OrtgradError(
            f"The data has {listing(extra)}, which the model does not take. Keep only "
            f"{listing(names)}."
        )
    return {name: values[name] for name in names if name in values}


def common_length(lengths: Mapping[str, int], subject: str) -> int:
    """The number of rows, which must be the same for every key, and not zero."""
    distinct = set(lengths.values())
    if len(distinct) > 1:
        counts = ", ".join(f"{quoted(name)} has {count}" for name, count in lengths.items())
        raise OrtgradError(
            f"{subject} has unequal numbers of rows: {counts}. Give each key one row per example."
        )
    if 0 in distinct:
        raise OrtgradError(f"{subject} is empty. Give at least one row.")
    return distinct.pop() if distinct else 1


def row_count(arrays: Mapping[str, Any], fields: Sequence[Field]) -> int:
    """The rows of a checked batch. One that has no batch axis counts as a single row."""
    shapes = (shape_of(arrays[f.name]) for f in fields if f.per_row and f.name in arrays)
    return next((shape[0] for shape in shapes if shape), 1)


def fixed_batch_size(fields: Sequence[Field]) -> int | None:
    """The only batch size that the model takes, if it was exported with one."""
    return next((size for field in fields if field.per_row and (size := field.size(0))), None)


def pad_batch(arrays: Mapping[str, Any], fields: Sequence[Field], size: int) -> dict[str, Any]:
    """The batch filled to the model's fixed size.

    Real rows come first and are repeated, since zeros can make a model give NaN. A target with
    an `ignore_index` is filled with that; for any other, the caller must leave the filling out.
    """
    rows = row_count(arrays, fields)
    if rows > size:
        raise OrtgradError(
            f"The batch has {rows} rows, but the model was exported for {size}. "
            f"Use a batch size of {size}, or export it with a dynamic batch axis."
        )
    padded = dict(arrays)
    for field in fields:
        if field.per_row and field.name in arrays:
            array = as_array(arrays[field.name], field)
            filled = np.resize(array, (size, *array.shape[1:]))
            if field.ignore_index is not None and field.dtype.kind == "i":
                filled[rows:] = field.ignore_index
            padded[field.name] = filled
    return padded


def _on_device(value: Any) -> bool:
    device = getattr(value, "__dlpack_device__", None)
    return device is not None and device()[0] not in _DLPACK_HOST_DEVICES


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape() if callable(value.shape) else value.shape)  # OrtValue has a method
