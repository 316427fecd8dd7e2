"""Elementary functions of one input."""

import math

from gradient_builders.core import Context, Tensor, gradient, op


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
    return dy / (2 * ctx.outputs[0])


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
    return dy * op.Cos(ctx.inputs[0])


@gradient("Cos")
def cos(ctx: Context, dy: Tensor) -> Tensor:
    return -dy * op.Sin(ctx.inputs[0])


@gradient("Tanh")
def tanh(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy * (1 - y * y)
