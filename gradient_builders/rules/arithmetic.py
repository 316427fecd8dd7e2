"""Elementwise operators of several inputs, and those that change only the type."""

from functools import reduce

from gradient_builders.core import Context, Tensor, gradient, no_gradient, op
from gradient_builders.formulas import has_flat_root, masked

no_gradient("Ceil", "Floor", "Round", "Sign")


@gradient("Identity", "Cast", "CastLike", wrt=[0])
def cast(ctx: Context, dy: Tensor) -> Tensor:
    return dy.cast(ctx.inputs[0].dtype)


@gradient("Add", "Sum", broadcasts=True)
def add(ctx: Context, dy: Tensor) -> list[Tensor]:
    return [dy] * len(ctx.inputs)


@gradient("Sub", broadcasts=True)
def sub(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    return dy, -dy


@gradient("Mul", broadcasts=True)
def mul(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.inputs
    return dy * b, dy * a


@gradient("Div", broadcasts=True)
def div(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    da = dy / ctx.inputs[1]
    return da, -da * ctx.outputs[0]


@gradient("Where", broadcasts=True, wrt=[1, 2])
def where(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    condition = ctx.inputs[0]
    return op.Where(condition, dy, 0), op.Where(condition, 0, dy)


@gradient("Pow", broadcasts=True)
def power(ctx: Context, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (base, exponent), y = ctx.inputs, ctx.outputs[0]
    p = exponent.cast(base.dtype)
    # As in PyTorch: x**0 is flat in x even at 0, and 0**p is flat in p where p >= 0.
    is_root = has_flat_root(base)
    flat = (base.equal(0) & (p < 1 if is_root else p.equal(0))).cast(base.dtype)
    d_base = dy * ((p - p * flat if is_root else p) * (base + flat) ** (p - 1))
    d_exponent = dy * y * op.Log(base + (base.equal(0) & (p >= 0)).cast(base.dtype))
    return d_base, d_exponent.cast(exponent.dtype)


@gradient("Mean", broadcasts=True)
def mean(ctx: Context, dy: Tensor) -> list[Tensor]:
    return [dy / len(ctx.inputs)] * len(ctx.inputs)


@gradient("Mod", broadcasts=True)
def mod(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.inputs
    return dy, -dy * op.Round((a - ctx.outputs[0]) / b)


@gradient("Max", "Min", broadcasts=True)
def extreme(ctx: Context, dy: Tensor) -> list[Tensor]:
    """Inputs that tie share the gradient evenly."""
    if len(ctx.inputs) == 1:
        return [dy]
    # No input need equal the output: the runtime may have rounded only one of the two.
    beats = op.GreaterOrEqual if ctx.node.op_type == "Max" else op.LessOrEqual
    wins = [
        reduce(Tensor.__and__, (beats(x, rival) for j, rival in enumerate(ctx.inputs) if j != i))
        for i, x in enumerate(ctx.inputs)
    ]
    share = op.Reciprocal(reduce(Tensor.__add__, (won.cast(dy.dtype) for won in wins)))
    return [masked(dy, won) * share for won in wins]


@gradient("Clip", broadcasts=True)
def clip(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """At a bound the gradient goes to the input. Where the bounds cross, the upper one wins."""
    x, low, high = ctx.inputs[0], ctx.optional(1), ctx.optional(2)
    if high is None:
        return (
            (dy, None, None) if low is None else (masked(dy, x >= low), masked(dy, x < low), None)
        )
    if low is None:
        return masked(dy, x <= high), None, masked(dy, x > high)
    return (
        masked(dy, (x >= low) & (x <= high)),
        masked(dy, (x < low) & (low <= high)),
        masked(dy, (x > high) | (low > high)),
    )
