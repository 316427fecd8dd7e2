"""Operators that reduce axes."""

from gradient_builders.core import Context, Tensor, gradient, op


def with_reduced_axes(ctx: Context, y: Tensor) -> Tensor:
    """`y`, which has the output's shape, in a shape that broadcasts against the input."""
    axes = ctx.optional(1)
    if ctx.attrs["keepdims"] or axes is None or axes.spec.shape == (0,):
        return y
    return op.Unsqueeze(y, axes)


@gradient("ReduceSum", wrt=[0])
def reduce_sum(ctx: Context, dy: Tensor) -> Tensor:
    return with_reduced_axes(ctx, dy).expand_like(ctx.inputs[0])


@gradient("ReduceMean", wrt=[0])
def reduce_mean(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    count = op.Size(x) // op.Max(op.Size(dy), 1)
    return (with_reduced_axes(ctx, dy) / count.cast(dy.dtype)).expand_like(x)
