"""Follows the contents of small tensors, so that shape arithmetic can be seen through."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradient_builders.core import dims
from gradient_builders.core.dims import Dim, Symbol
from gradient_builders.core.schemas import Attrs
from gradient_builders.core.spec import Array, DataType, Spec

MAX_ELEMENTS = 256
"""Larger tensors are left for the runtime to compute."""

_INDEX_TYPES = (DataType.INT64, DataType.INT32)
_PLAIN_TYPES = (*_INDEX_TYPES, DataType.BOOL, DataType.FLOAT, DataType.DOUBLE)

Element = Dim | None


def evaluate(
    op_type: str, attrs: Attrs, inputs: Sequence[Spec | None], result: Spec
) -> Array | None:
    """What is known of the contents of an operator's only output."""
    function = _SYMBOLIC.get(op_type) or _NUMERIC.get(op_type)
    shape = dims.static(result.shape)
    if shape is None or math.prod(shape) > MAX_ELEMENTS or result.dtype not in _PLAIN_TYPES:
        return None
    if op_type in ("Shape", "Size"):
        return _sizes(op_type, attrs, inputs[0])
    arrays = [spec and _contents(spec) for spec in inputs]
    if function is None or any(s and a is None for s, a in zip(inputs, arrays, strict=True)):
        return None
    if op_type not in _SYMBOLIC and any(a is not None and a.dtype == object for a in arrays):
        return None
    try:
        with np.errstate(all="ignore"):
            value = np.asarray(function(shape, attrs, *arrays))
        return _settled(value.reshape(shape), result.dtype)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None  # the node cannot run, and the runtime will say why if it ever has to


def _sizes(op_type: str, attrs: Attrs, spec: Spec | None) -> Array | None:
    if spec is None or spec.shape is None:
        return None
    if op_type == "Size":
        return _settled(np.array(dims.product(spec.shape), object), DataType.INT64)
    sizes = spec.shape[attrs.get("start", 0) : attrs.get("end")]
    return _settled(np.array(sizes, object), DataType.INT64)


def _contents(spec: Spec) -> Array | None:
    if spec.value is not None:
        return spec.value
    shape = dims.static(spec.shape)
    if spec.dtype in _INDEX_TYPES and shape is not None and math.prod(shape) <= MAX_ELEMENTS:
        return np.full(shape, None, object)
    return None


def _settled(value: Array, dtype: DataType) -> Array | None:
    if value.dtype != object or not any(v is None or isinstance(v, Symbol) for v in value.flat):
        return value.astype(dtype.numpy())
    return value if dtype in _INDEX_TYPES and any(v is not None for v in value.flat) else None


def _arithmetic(
    numeric: Callable[..., Any], symbolic: Callable[[Dim, Dim], Dim]
) -> Callable[..., Any]:
    def element(a: Element, b: Element) -> Element:
        if a is None or b is None:
            return None
        if isinstance(a, int) and isinstance(b, int):
            return int(numeric(np.int64(a), np.int64(b)))
        # A symbol is never negative, which rules out arithmetic with what is.
        return None if any(isinstance(n, int) and n < 0 for n in (a, b)) else symbolic(a, b)

    def apply(_shape: object, _attrs: Attrs, a: Array, b: Array) -> Any:
        mixed = object in (a.dtype, b.dtype)
        return np.frompyfunc(element, 2, 1)(a, b) if mixed else numeric(a, b)

    return apply


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b))  # ONNX truncates, NumPy floors


def _equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    if a == b or not (isinstance(a, Symbol) or isinstance(b, Symbol)):
        return bool(a == b)
    return False if any(isinstance(n, int) and n < 0 for n in (a, b)) else None


def slice_of(size: int, start: int, end: int, step: int) -> range:
    """The positions that ONNX's Slice takes from an axis of `size`."""
    start, end = (n + size if n < 0 else n for n in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice(_shape: object, _attrs: Attrs, x: Array, starts: Array, ends: Array, *more: Any) -> Any:
    axes, steps = (*more, None, None)[:2]
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[i])
        x = np.take(x, slice_of(x.shape[axis], int(starts[i]), int(ends[i]), step), int(axis))
    return x


def _reduce_prod(shape: tuple[int, ...], _attrs: Attrs, x: Array, *_: Any) -> Any:
    known = x.dtype.kind != "f" and all(
        isinstance(v, Symbol) or (v is not None and v >= 0) for v in x.flat
    )
    return dims.product(x.ravel().tolist()) if known and math.prod(shape) == 1 else None


def _same_elements(_shape: object, _attrs: Attrs, x: Array, *_: Any) -> Array:
    return x


def _fill(shape: tuple[int, ...], attrs: Attrs, _sizes: Array) -> Array:
    return np.full(shape, attrs["value"].numpy().item() if "value" in attrs else 0)


def _ufunc(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _shape, _attrs, *arrays: function(*arrays)


# Each takes the result's shape, the attributes and the inputs.
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Identity", "Reshape", "Squeeze", "Unsqueeze", "Cast"], _same_elements),
    "Add": _arithmetic(np.add, lambda a, b: dims.total([a, b])),
    "Mul": _arithmetic(np.multiply, lambda a, b: dims.product([a, b])),
    "Div": _arithmetic(_divide, dims.quotient),
    "Equal": _ufunc(np.frompyfunc(_equal, 2, 1)),
    "Where": _ufunc(np.where),
    "Concat": lambda _, attrs, *parts: np.concatenate(parts, attrs["axis"]),
    "Gather": lambda _, attrs, x, at: np.take(x, at.astype(np.int64), attrs.get("axis", 0)),
    "Expand": lambda shape, _, x, __: np.broadcast_to(x, shape),
    "Transpose": lambda _, attrs, x: x.transpose(attrs.get("perm")),
    "Slice": _slice,
    "ReduceProd": _reduce_prod,
}
_NUMERIC: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _fill,
    "Range": lambda _, __, *bounds: np.arange(*bounds) if bounds[0].dtype.kind == "i" else None,
    "Mod": lambda _, attrs, a, b: np.fmod(a, b) if attrs.get("fmod") else np.mod(a, b),
    "Max": lambda _, __, *arrays: np.maximum.reduce(np.broadcast_arrays(*arrays)),
    "Min": lambda _, __, *arrays: np.minimum.reduce(np.broadcast_arrays(*arrays)),
    "Sub": _ufunc(np.subtract),
    "Neg": _ufunc(np.negative),
    "Abs": _ufunc(np.abs),
    "Sqrt": _ufunc(np.sqrt),
    "Reciprocal": _ufunc(np.reciprocal),
    "Floor": _ufunc(np.floor),
    "Ceil": _ufunc(np.ceil),
    "Less": _ufunc(np.less),
    "LessOrEqual": _ufunc(np.less_equal),
    "Greater": _ufunc(np.greater),
    "GreaterOrEqual": _ufunc(np.greater_equal),
    "Not": _ufunc(np.logical_not),
    "And": _ufunc(np.logical_and),
    "Or": _ufunc(np.logical_or),
}
