"""Activation functions. At a kink, each takes the side that PyTorch takes."""

import math

from gradient_builders.core import COMPOSITE, Context, Tensor, gradient, no_gradient, op
from gradient_builders.formulas import masked, widened

no_gradient("Hardmax")


@gradient("Relu")
def relu(ctx: Context, dy: Tensor) -> Tensor:
    # The output is kept for the next layer's gradient anyway, so the input can be freed.
    return masked(dy, ctx.outputs[0] > 0)


@gradient("ThresholdedRelu")
def thresholded_relu(ctx: Context, dy: Tensor, *, alpha: float) -> Tensor:
    return masked(dy, ctx.inputs[0] > alpha)


@gradient("Shrink")
def shrink(ctx: Context, dy: Tensor, *, lambd: float) -> Tensor:
    return masked(dy, abs(ctx.inputs[0]) > lambd)


@gradient("LeakyRelu")
def leaky_relu(ctx: Context, dy: Tensor, *, alpha: float) -> Tensor:
    return dy * ((ctx.inputs[0] > 0).cast(dy.dtype) * (1 - alpha) + alpha)


@gradient("PRelu", broadcasts=True)
def prelu(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    x, slope = ctx.inputs
    below = masked(dy, x <= 0)
    return masked(dy, x > 0) + below * slope, below * x


@gradient("Elu", "Selu")
def elu(ctx: Context, dy: Tensor, *, alpha: float, gamma: float = 1) -> Tensor:
    x = ctx.inputs[0]
    return dy * op.Where(x > 0, gamma, gamma * alpha * op.Exp(op.Clip(x, None, 0)))


@gradient("Celu")
def celu(ctx: Context, dy: Tensor, *, alpha: float) -> Tensor:
    return dy * op.Exp(op.Clip(ctx.inputs[0], None, 0) / alpha)


@gradient("Sigmoid")
def sigmoid(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy * y * (1 - y)


@gradient("HardSigmoid")
def hard_sigmoid(ctx: Context, dy: Tensor, *, alpha: float) -> Tensor:
    y = ctx.outputs[0]
    return masked(dy, (y > 0) & (y < 1)) * alpha


@gradient("HardSwish")
def hard_swish(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    return masked(dy, (x > -3) & (x < 3)) * (x / 3 + 0.5) + masked(dy, x >= 3)


@gradient("Softplus")
def softplus(ctx: Context, dy: Tensor) -> Tensor:
    return dy * op.Sigmoid(ctx.inputs[0])


@gradient("Softsign")
def softsign(ctx: Context, dy: Tensor) -> Tensor:
    root = op.Reciprocal(1 + abs(ctx.inputs[0]))
    return dy * root * root


@gradient("Mish")
def mish(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    gate = op.Tanh(op.Softplus(x))
    return dy * (gate + x * op.Sigmoid(x) * (1 - gate * gate))


@gradient("Gelu")
def gelu(ctx: Context, dy: Tensor, *, approximate: str) -> Tensor:
    x = widened(ctx.inputs[0])
    if approximate == "tanh":
        # y = x sigmoid(x (a + b x²)). Beyond 10 the slope is 0 or 1 even in double precision.
        x = op.Clip(x, -10, 10)
        a = math.sqrt(8 / math.pi)
        rate = x * x * (0.044715 * a) + a
        gate = op.Sigmoid(x * rate)
        slope = gate + x * gate * (1 - gate) * (3 * rate - 2 * a)
    else:
        # Erf costs as much as all the rest, so the two passes share it.
        gate = op.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5
        ctx.replace_outputs([(x * gate).cast(dy.dtype)])
        slope = gate + op.Exp(x * x * -0.5) * x * (1 / math.sqrt(2 * math.pi))
    return dy * slope.cast(dy.dtype)


@gradient("Softmax")
@gradient("SafeSoftmax", domain=COMPOSITE, wrt=[0])
def softmax(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    y = ctx.outputs[0]
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@gradient("LogSoftmax")
def log_softmax(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    return dy - op.Exp(ctx.outputs[0]) * dy.sum(axis, keepdims=True)
