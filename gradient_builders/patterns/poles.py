"""Functions that are finite and smooth where the nodes that exporters make of them divide by 0."""

import math

from gradient_builders.core import (
    COMPOSITE,
    Context,
    PatternContext,
    Tensor,
    composite,
    gradient,
    op,
    pattern,
)
from gradient_builders.core.node import producer
from gradient_builders.core.properties import Property, properties
from gradient_builders.formulas import singular_input, widened

_POLES = ("Div", "Reciprocal", "Log", "Sqrt")


@pattern("Atan")
def angle(ctx: PatternContext, ratio: Tensor) -> tuple[Tensor, ...] | None:
    """The core of atan2. The choice of the quadrant around it only adds constants."""
    division = ctx.producer(ctx.source(ratio), "Div")
    if division is None or singular_input(division) is None:
        return None
    return composite("Angle", lambda y, x: [op.Atan(y / x)], division.input(0), division.input(1))


@gradient("Angle", domain=COMPOSITE, broadcasts=True)
def angle_gradient(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    """As in PyTorch, it is flat at the origin."""
    y, x = map(widened, ctx.inputs)
    size = op.Max(abs(y), abs(x))  # divided out, so that the squares stay in range
    at_origin = size.equal(0)
    size = op.Where(at_origin, 1, size)
    y, x = y / size, x / size
    rate = widened(dy) / op.Where(at_origin, math.inf, (x * x + y * y) * size)
    return (rate * x).cast(dy.dtype), (-rate * y).cast(dy.dtype)


@pattern("Max", "Clip")
def bounded_logarithm(ctx: PatternContext, *inputs: Tensor | None) -> Tensor | None:
    """`max(log(p), -100)`, as in binary cross entropy. At p = 0 its gradient would be 0 / 0."""
    for position, y in enumerate(inputs if ctx.node.op_type == "Max" else inputs[:1]):
        if len(inputs) > 1 and inputs[1] is not None and (log := ctx.producer(y, "Log")):
            if (p := singular_input(log)) is None:
                continue
            safe = op.Where(p.equal(0), -math.inf, op.Log(op.Where(p.equal(0), 1, p)))
            return op[ctx.node.op_type](*inputs[:position], safe, *inputs[position + 1 :])
    return None


@pattern("Where")
def pole_not_chosen(ctx: PatternContext, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """`where(x == 0, 1, sin(x) / x)`, as in sinc and xlogy: the branch not taken gets a safe input.

    Its gradient is zero there, but zero times an infinite slope is NaN.
    """

    def needs_guard(x: Tensor) -> bool:
        guard = producer(x, "Where")  # a gradient graph that is read again has it already
        return Property.FIXED not in properties(x) and not (guard and guard.input() is condition)

    def safe(y: Tensor, taken: bool, depth: int = 2) -> Tensor:
        node = ctx.producer(y, *_POLES, "Mul", "Where") if y.is_float else None
        if node is None:
            return y
        inputs = [node.input(i) for i in range(len(node.inputs))]
        if node.op_type not in _POLES:
            inputs = [safe(x, taken, depth - 1) if depth else x for x in inputs]
        elif (x := singular_input(node)) is not None and needs_guard(x):
            inputs[-1] = op.Where(condition, x, 1) if taken else op.Where(condition, 1, x)
        return y if tuple(inputs) == node.inputs else op[node.op_type](*inputs)

    branches = safe(a, True), safe(b, False)
    return None if branches == (a, b) else op.Where(condition, *branches)
