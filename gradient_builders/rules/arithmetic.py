"""Elementwise operators of several inputs, and those that change only the type."""

from gradient_builders.core import Context, Tensor, gradient, no_gradient, op

no_gradient("Ceil", "Floor", "Round", "Sign")


@gradient("Identity")
def identity(ctx: Context, dy: Tensor) -> Tensor:
    return dy


@gradient("Cast", "CastLike", wrt=[0])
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
    d_base = dy * (p * base ** op.Where(p.equal(0), 1, p - 1))
    d_exponent = dy * y * op.Log(op.Where(base.equal(0) & (p >= 0), 1, base))
    return d_base, d_exponent.cast(exponent.dtype)
