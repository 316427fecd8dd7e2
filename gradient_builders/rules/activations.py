"""Activation functions."""

from gradient_builders.core import Context, Tensor, gradient, op


@gradient("Relu")
def relu(ctx: Context, dy: Tensor) -> Tensor:
    # The output is kept for the next layer's gradient anyway, so the input can be freed.
    return dy * (ctx.outputs[0] > 0).cast(dy.dtype)


@gradient("Sigmoid")
def sigmoid(ctx: Context, dy: Tensor) -> Tensor:
    y = ctx.outputs[0]
    return dy * y * (1 - y)


@gradient("Softmax")
def softmax(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    y = ctx.outputs[0]
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@gradient("LogSoftmax")
def log_softmax(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    return dy - op.Exp(ctx.outputs[0]) * dy.sum(axis, keepdims=True)
