"""Activation functions that exporters decompose."""

import math

from gradient_builders.core import (
    COMPOSITE,
    Context,
    DataType,
    PatternContext,
    Tensor,
    composite,
    gradient,
    op,
    pattern,
)
from gradient_builders.core.matching import Named, Pattern, call

_X = Named("x")


def _half_x_times(factor: Pattern) -> Pattern:
    return (_X * 0.5) * factor | (_X * factor) * 0.5 | _X * (factor * 0.5) | (_X * factor) / 2


_CUBIC = _X + (_X**3 | _X * _X * _X) * 0.044715
_GELUS = {
    "none": _half_x_times(call("Erf", _X / math.sqrt(2) | _X * math.sqrt(0.5)) + 1),
    "tanh": _half_x_times(call("Tanh", _CUBIC * math.sqrt(2 / math.pi)) + 1),
}
_SILU = _X * call("Sigmoid", _X)


@pattern("Mul", "Div")
def gelu(ctx: PatternContext, *_: Tensor) -> Tensor | None:
    if ctx.outputs[0].dtype != DataType.FLOAT:  # Gelu has no kernel for float64
        return None
    for approximate, form in _GELUS.items():
        if (found := form.match(ctx)) and found["x"].same_shape(ctx.outputs[0]):
            return op.Gelu(found["x"], approximate=approximate)
    return None


@pattern("MaxPool")
def relu_after_pool(ctx: PatternContext, x: Tensor) -> Tensor | None:
    """The two commute, in their gradients too, and the pool's result is the smaller tensor."""
    relu = ctx.producer(x, "Relu")
    if relu is None or len(ctx.outputs) > 1 or set(ctx.attrs["dilations"] or [1]) != {1}:
        return None  # a dilated window can miss the image, and its maximum is then below 0
    return op.Relu(op.MaxPool(relu.input(), **ctx.node.attrs))


@pattern("Mul")
def silu(ctx: PatternContext, *_: Tensor) -> tuple[Tensor, ...] | None:
    found = _SILU.match(ctx)
    return composite("Silu", lambda x: [x * op.Sigmoid(x)], found["x"]) if found else None


@gradient("Silu", domain=COMPOSITE)
def silu_gradient(ctx: Context, dy: Tensor) -> Tensor:
    (x,) = ctx.inputs
    sigmoid = op.Sigmoid(x)
    return dy * sigmoid * (1 + x * (1 - sigmoid))
