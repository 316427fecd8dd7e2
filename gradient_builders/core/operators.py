"""Python's operators on tensors, where ONNX's nearest operator differs from NumPy's."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import gradient_builders.core.ops as ops  # as a module, because the two need each other
from gradient_builders.core.dims import Symbol
from gradient_builders.core.node import site
from gradient_builders.core.spec import DataType

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Operand, Tensor

logger = logging.getLogger("ortgrad")


def floor_divide(left: Operand, right: Operand) -> Tensor:
    a, b = ops.coerced("Div", left, right)
    if a.is_float:
        # Not Floor(a / b), where the quotient may be rounded up to a whole number first.
        rest = ops.op.Mod(a, b, fmod=1)
        return ops.op.Round((a - rest) / b) - _has_other_sign(rest, b).cast(a.dtype)
    if _is_natural(a) and _is_natural(b):  # as sizes are. Shape inference follows a plain Div
        return ops.op.Div(a, b)
    return ops.op.Div(a - ops.op.Mod(a, b), b)


def remainder(left: Operand, right: Operand) -> Tensor:
    """It has the divisor's sign. For floats, Mod offers only the dividend's."""
    a, b = ops.coerced("Mod", left, right)
    if not a.is_float:
        return ops.op.Mod(a, b)
    rest = ops.op.Mod(a, b, fmod=1)
    return ops.op.Where(_has_other_sign(rest, b), rest + b, rest)


def power(base: Operand, exponent: Operand) -> Tensor:
    """Pow's result has the type of its base, even if only the exponent is a float."""
    a, b = ops.coerced("Pow", base, exponent)
    if a.is_literal and a is not base and (b.is_float or not a.is_float):
        a = ops.constant(base, b.dtype)
    return ops.op.Pow(a.cast(b.dtype) if b.is_float and not a.is_float else a, b)


def logical(name: str, left: Operand, right: Operand) -> Tensor:
    """And, Or or Xor: of booleans, or of the bits of integers."""
    a, b = ops.coerced(name, left, right)
    return ops.op[name if a.dtype == DataType.BOOL else f"Bitwise{name}"](a, b)


def warn_if_truncated(y: Tensor, operation: str) -> Tensor:
    """For what gives a float in NumPy. Programs may rely on the integer, as a size or an index."""
    if y.dtype.is_integer() and not site().internal:
        logger.warning(
            "%s of integer tensors drops the fraction. Cast to a float type first, or use //.",
            operation,
        )
    return y


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _is_natural(x: Tensor) -> bool:
    known = x.spec.value
    return known is not None and all(
        isinstance(n, Symbol) or (n is not None and n >= 0) for n in known.flat
    )
