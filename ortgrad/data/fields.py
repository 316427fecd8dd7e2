"""What one key of a batch must be, and making an array meet that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradient_builders.errors import OrtgradError, quoted

Array = NDArray[Any]
Locate = Callable[[int], str]
"""Says where the row with this index is, in the user's terms: `line 7 of "train.jsonl"`."""

_ROWS_JUDGED = 16


@dataclass(frozen=True)
class Field:
    """One key of a batch."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None = None
    """With the batch axis. A string or None is any size; no shape at all is any rank."""
    valid: range | None = None
    """The integers allowed, such as the classes or the vocabulary."""
    ignore_index: int | None = None
    """One more allowed integer, which marks a label that does not count."""
    target: bool = False
    optional: bool = False
    """Whether a batch may leave it out."""
    per_row: bool = True
    """Whether the first axis is the batch. Without a batch axis, every batch gets all of it."""
    row_axis: int | None = None
    """A later axis that is the batch, as in a recurrent state. Data sets are cut along it."""
    unnamed: tuple[int, ...] = ()
    """The later axes that may be the batch, for all that the model says."""
    has_order: bool = False
    """Whether the model's classes have an order already, which sorted labels might not be."""
    may_pad: bool = True
    """Whether the loss can tell tokens of padding from the others."""
    pads_right: bool = False
    """Whether it is the attention mask of a model that is right only with the padding last."""
    counts_rows: bool = False
    """Whether it is the scalar that says how many rows make an example."""
    logits: bool = False
    """Whether probabilities are refused."""
    defaults_to_tokens: bool = False
    """Whether arrays that lack it take their real `input_ids` for it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.shape == ():
            object.__setattr__(self, "per_row", False)

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iub"

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSUT"

    def size(self, axis: int) -> int | None:
        """The size of an axis, if it is fixed."""
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        first = int(self.per_row)  # a short batch is padded later
        return len(shape) == len(self.shape) and all(
            self.size(axis) in (None, shape[axis]) for axis in range(first, len(shape))
        )


def at_index(row: int) -> str:
    return f"row {row} (counting from 0)"


def as_array(value: Any, field: Field) -> Array:
    """An array, nested lists or a framework's CPU tensor as a NumPy array, if possible a view."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "bfloat16" in str(value.dtype):  # PyTorch hands NumPy no such type
            value = value.float()
    try:
        if hasattr(value, "__array__"):
            return np.asarray(value)
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise OrtgradError(
            f"{quoted(field.name)} cannot be made an array: {quoted(error)}. "
            "Give numbers, with every row of the same shape."
        ) from error


def shaped(array: Array, field: Field) -> Array:
    """The array in the field's shape. A target gains or loses a last axis of 1, never more."""
    if field.fits(array.shape):
        return array
    if field.target and field.shape:
        if field.size(-1) == 1 and field.fits((*array.shape, 1)):
            return array[..., None]
        if array.shape[-1:] == (1,) and field.fits(array.shape[:-1]):
            return array[..., 0]
    raise wrong_shape(array.shape, field)


def wrong_shape(shape: Sequence[int], field: Field) -> OrtgradError:
    sizes = (str(size) if isinstance(size, int) else "any" for size in field.shape or ())
    return OrtgradError(
        f"{quoted(field.name)} has the shape {list(shape)}, but the model needs "
        f"[{', '.join(sizes)}]. Reshape the data, or export the model for this shape."
    )


def converted(array: Array, field: Field, locate: Locate = at_index) -> Array:
    """A contiguous array of the field's type. Only a float's precision may be lost."""
    if array.dtype != field.dtype:
        array = _cast(array, field, locate)
    if field.valid is not None and array.size:
        _check_range(array, field, field.valid, locate)
    if field.pads_right and array.ndim == 2 and (gaps := array[:, 1:] > array[:, :-1]).any():
        row = locate(int(gaps.any(axis=1).argmax()))
        raise OrtgradError(
            f"{quoted(field.name)} has padding before a token in {row}, and this model would read "
            'that padding as text. Pad on the right: tokenizer.padding_side = "right".'
        )
    return array if array.flags.c_contiguous else np.ascontiguousarray(array)


def check_finite(array: Array, field: Field, locate: Locate = at_index) -> None:
    if not (field.is_integer or field.is_text or (finite := np.isfinite(array)).all()):
        problem = (
            f"which is not a finite {field.dtype}. Correct or remove that row, or set allow_nan if "
            f"the {'loss' if field.target else 'model'} deals with such values."
        )
        _refuse(~finite, array, field, locate, problem)


def check_logits(array: Array, field: Field) -> None:
    """Logits are not, in row after row, shares that sum to 1."""
    rows = array[:_ROWS_JUDGED] if field.logits else None
    if rows is None or not rows.size or rows.min() < 0:
        return
    if any(np.allclose(rows.sum(axis), 1, atol=1e-3) for axis in range(1, rows.ndim)):
        raise OrtgradError(
            f"{quoted(field.name)} holds probabilities, and the loss takes it for logits. Use "
            'KLDivergence(teacher="probabilities") or "soft_cross_entropy".'
        )


def _cast(array: Array, field: Field, locate: Locate) -> Array:
    if field.is_text and array.dtype.kind in "OSUT":
        return array.astype(field.dtype)
    if field.is_text or not np.can_cast(array.dtype, np.longdouble):
        raise OrtgradError(
            f"{quoted(field.name)} holds values of type {quoted(array.dtype)}, but the model needs "
            f"{'text' if field.is_text else field.dtype}. Convert them first."
        )
    with np.errstate(all="ignore"):
        result = array.astype(field.dtype, order="C")
    if field.is_integer and not np.can_cast(array.dtype, field.dtype):
        problem = f"which is no {field.dtype}. Give whole numbers that fit that type."
        _refuse(result != array, array, field, locate, problem)
    return result


def _check_range(array: Array, field: Field, valid: range, locate: Locate) -> None:
    # On a small batch argmin and argmax take a fraction of the time of min and max.
    if valid.start <= array.item(array.argmin()) and array.item(array.argmax()) < valid.stop:
        return
    outside = (array < valid.start) | (array >= valid.stop)
    problem = f"outside the model's range of {valid.start} to {valid.stop - 1}"
    if field.ignore_index is not None:
        outside &= array != field.ignore_index
        problem += f" ({field.ignore_index} is ignored)"
    remedy = "Number the classes from 0" if field.target else "Use the model's own vocabulary"
    _refuse(outside, array, field, locate, f"{problem}. {remedy}, or correct that row.")


def _refuse(bad: Array, array: Array, field: Field, locate: Locate, problem: str) -> None:
    if bad.any():
        first = np.unravel_index(bad.argmax(), bad.shape)
        place = f" in {locate(int(first[0]))}" if first else ""
        raise OrtgradError(f"{quoted(field.name)} holds {array[first]}{place}, {problem}")
