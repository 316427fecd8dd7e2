"""Python's operators on tensors, where ONNX's nearest operator differs from NumPy's.

Types are promoted only in a user's loss or rule. In ortgrad's own code an operator keeps its
operands' type, as in ONNX, so `/` and `mean` of integers give integers.
"""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

import gradient_builders.core.ops as ops  # as modules, because the three need each other
import gradient_builders.core.tensor as tensors
from gradient_builders.core.dims import Symbol
from gradient_builders.core.node import site
from gradient_builders.core.spec import FLOATS, DataType
from gradient_builders.errors import OrtgradError

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Operand, Tensor

_ON_BOOLEANS = {"Add": "Or", "Mul": "And", "Equal": "Equal"}


def binary(op_type: str, left: Operand, right: Operand) -> Tensor:
    """Arithmetic or a comparison."""
    if not site().by_user:
        return ops.op[op_type](left, right)
    dtype = _common_type(left, right)
    if op_type == "Div" and dtype not in FLOATS:
        dtype = DataType.FLOAT
    elif dtype == DataType.BOOL:
        if op_type in ("Sub", "MatMul"):
            raise OrtgradError(
                f"{op_type} is not defined for two tensors of booleans. Use &, | or ^, or cast one "
                'with astype("float32").'
            )
        dtype = dtype if op_type in _ON_BOOLEANS else DataType.INT64
        op_type = _ON_BOOLEANS.get(op_type, op_type)
    return ops.op[op_type](_as(left, dtype), _as(right, dtype))


def promoted(x: Tensor, *others: Operand) -> Tensor:
    """`x` in the type that it has in common with `others`."""
    return x.cast(_common_type(x, *others)) if site().by_user else x


def summable(x: Tensor) -> Tensor:
    """`x` in the type of its sum."""
    is_narrow = x.dtype == DataType.BOOL or (site().by_user and x.dtype.is_integer())
    return x.cast(DataType.INT64) if is_narrow else x


def floor_divide(left: Operand, right: Operand) -> Tensor:
    a, b = _operands("Div", left, right)
    if a.is_float:
        # Not Floor(a / b), where the quotient may be rounded up to a whole number first.
        rest = ops.op.Mod(a, b, fmod=1)
        return ops.op.Round((a - rest) / b) - _has_other_sign(rest, b).cast(a.dtype)
    if _is_natural(a) and _is_natural(b):  # as sizes are. Shape inference follows a plain Div
        return ops.op.Div(a, b)
    return ops.op.Div(a - ops.op.Mod(a, b), b)


def remainder(left: Operand, right: Operand) -> Tensor:
    """It has the divisor's sign. For floats, Mod offers only the dividend's."""
    a, b = _operands("Mod", left, right)
    if not a.is_float:
        return ops.op.Mod(a, b)
    rest = ops.op.Mod(a, b, fmod=1)
    return ops.op.Where(_has_other_sign(rest, b), rest + b, rest)


def power(base: Operand, exponent: Operand) -> Tensor:
    """Pow's result has the type of its base, even if only the exponent is a float."""
    has_float_base = isinstance(base, tensors.Tensor) and base.is_float
    a, b = (ops.coerced if has_float_base else _operands)("Pow", base, exponent)
    if not (a.is_float or b.is_float) and b.value is not None and (b.value < 0).any():
        raise OrtgradError('An integer has no negative power. Cast it with astype("float32").')
    if a.is_literal and a is not base and (b.is_float or not a.is_float):
        a = ops.constant(base, b.dtype)
    return ops.op.Pow(a.cast(b.dtype) if b.is_float and not a.is_float else a, b)


def logical(name: str, left: Operand, right: Operand) -> Tensor:
    """And, Or or Xor: of booleans, or of the bits of integers."""
    a, b = _operands(name, left, right)
    return ops.op[name if a.dtype == DataType.BOOL else f"Bitwise{name}"](a, b)


def _operands(op_type: str, left: Operand, right: Operand) -> list[Tensor]:
    if not site().by_user:
        return ops.coerced(op_type, left, right)
    dtype = _common_type(left, right)
    return [_as(left, dtype), _as(right, dtype)]


def _common_type(*operands: Operand) -> DataType:
    """As in PyTorch, any float outranks any integer, and a number takes a tensor's precision."""
    dtype = reduce(_wider, (x.dtype for x in operands if isinstance(x, tensors.Tensor)))
    for number in (np.asarray(x) for x in operands if not isinstance(x, tensors.Tensor)):
        if dtype in FLOATS or number.dtype.kind not in "iuf":
            continue
        if number.dtype.kind == "f":
            dtype = DataType.FLOAT
        elif dtype == DataType.BOOL or (number.astype(dtype.numpy()) != number).any():
            dtype = DataType.INT64
    return dtype


def _wider(a: DataType, b: DataType) -> DataType:
    if a == b or (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a in FLOATS:
        return DataType.DOUBLE if DataType.DOUBLE in (a, b) else DataType.FLOAT
    return DataType.from_numpy(np.promote_types(a.numpy(), b.numpy()))


def _as(x: Operand, dtype: DataType) -> Tensor:
    if isinstance(x, tensors.Tensor):
        return x.cast(dtype)
    if isinstance(x, list | tuple) and any(isinstance(entry, tensors.Tensor) for entry in x):
        return ops.vector(x, dtype)
    return ops.constant(x, dtype)


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _is_natural(x: Tensor) -> bool:
    known = x.spec.value
    return known is not None and all(
        isinstance(n, Symbol) or (n is not None and n >= 0) for n in known.flat
    )
