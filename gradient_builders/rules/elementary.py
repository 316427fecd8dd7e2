"""Elementary functions of one input."""

import math

from gradient_builders.core import Context, DataType, Tensor, gradient, op
from gradient_builders.formulas import has_flat_root


@gradient("Neg")
def neg(ctx: Context, dy: Tensor) -> Tensor:
    return -dy


@gradient("Abs")
def absolute(ctx: Context, dy: Tensor) -> Tensor:
    return dy * op.Sign(ctx.inputs[0])


@gradient("Reciprocal")
def reciprocal(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return -dy * y * y


@gradient("Sqrt")
def sqrt(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy / (2 * (op.Where(y.equal(0), math.inf, y) if has_flat_root(ctx.inputs[0]) else y))


@gradient("Exp")
def exp(ctx: Context, dy: Tensor) -> Tensor:
    return dy * ctx.outputs[0]


@gradient("Log")
def log(ctx: Context, dy: Tensor) -> Tensor:
    return dy / ctx.inputs[0]


@gradient("Erf")
def erf(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return dy * (2 / math.sqrt(math.pi)) * op.Exp(-x * x)


@gradient("Sin")
def sin(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    if x.dtype != DataType.DOUBLE:
        return dy * op.Cos(x)
    half = op.Sin(x / 2)  # onnxruntime 1.19 has Sin for doubles, but no Cos
    return dy * (1 - 2 * half * half)


@gradient("Cos")
def cos(ctx: Context, dy: Tensor) -> Tensor:
    return -dy * op.Sin(ctx.inputs[0])


@gradient("Tanh")
def tanh(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy * (1 - y * y)


@gradient("Tan")
def tan(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy * (1 + y * y)


@gradient("Sinh")
def sinh(ctx: Context, dy: Tensor) -> Tensor:
    return dy * op.Cosh(ctx.inputs[0])


@gradient("Cosh")
def cosh(ctx: Context, dy: Tensor) -> Tensor:
    return dy * op.Sinh(ctx.inputs[0])


@gradient("Asin")
def asin(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return dy / op.Sqrt((1 - x) * (1 + x))


@gradient("Acos")
def acos(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return -dy / op.Sqrt((1 - x) * (1 + x))


@gradient("Atan")
def atan(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return dy / (1 + x * x)


@gradient("Asinh")
def asinh(ctx: Context, dy: Tensor) -> Tensor:
    return dy / op.Cosh(ctx.outputs[0])


@gradient("Acosh")
def acosh(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return dy / (op.Sqrt(x - 1) * op.Sqrt(x + 1))


@gradient("Atanh")
def atanh(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return dy / ((1 - x) * (1 + x))
