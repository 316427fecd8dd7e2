"""Small whole powers, whose general rule is slow."""

from gradient_builders.core import PatternContext, Tensor, pattern


@pattern("Pow")
def small_power(ctx: PatternContext, x: Tensor, exponent: Tensor) -> Tensor | None:
    if not x.is_float or not x.same_shape(ctx.outputs[0]):
        return None
    power = ctx.number(exponent)
    return x * x if power == 2 else x * x * x if power == 3 else None
