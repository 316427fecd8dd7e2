"""Operators that reduce axes, or accumulate along one."""

from functools import partial

from gradient_builders.core import Context, Tensor, gradient, op
from gradient_builders.formulas import count, masked, product_of_others, widened


def with_reduced_axes(ctx: Context, y: Tensor) -> Tensor:
    """`y`, which has the output's shape, in a shape that broadcasts against the input."""
    axes = ctx.optional(1)
    if ctx.attrs["keepdims"] or axes is None or axes.spec.shape == (0,):
        return y
    return op.Unsqueeze(y, axes)


def _reduced(ctx: Context, op_type: str, x: Tensor) -> Tensor:
    """`x` reduced over the node's axes, which are kept."""
    noop = ctx.attrs["noop_with_empty_axes"] or None
    return op[op_type](x, ctx.optional(1), noop_with_empty_axes=noop)


@gradient("ReduceSum", wrt=[0])
def reduce_sum(ctx: Context, dy: Tensor) -> Tensor:
    return with_reduced_axes(ctx, dy).expand_like(ctx.inputs[0])


@gradient("ReduceMean", wrt=[0])
def reduce_mean(ctx: Context, dy: Tensor) -> Tensor:
    x, axes, wide = ctx.inputs[0], ctx.optional(1), widened(dy)
    if axes is not None and axes.value is not None and axes.value.size:
        size = count(x, set(axes.value.tolist()), wide.dtype)
    else:
        size = (op.Size(x) // op.Max(op.Size(dy), 1)).cast(wide.dtype)
    return reduce_sum(ctx, (wide / size).cast(dy.dtype))


@gradient("ReduceSumSquare", wrt=[0])
def reduce_sum_square(ctx: Context, dy: Tensor) -> Tensor:
    return with_reduced_axes(ctx, 2 * dy) * ctx.inputs[0]


@gradient("ReduceL1", wrt=[0])
def reduce_l1(ctx: Context, dy: Tensor) -> Tensor:
    return with_reduced_axes(ctx, dy) * op.Sign(ctx.inputs[0])


@gradient("ReduceL2", wrt=[0])
def reduce_l2(ctx: Context, dy: Tensor) -> Tensor:
    """As in PyTorch, the norm of a zero vector is flat."""
    y = widened(ctx.outputs[0])
    ratio = op.Where(y.equal(0), 0, widened(dy)) / op.Where(y.equal(0), 1, y)
    return (with_reduced_axes(ctx, ratio) * widened(ctx.inputs[0])).cast(dy.dtype)


@gradient("ReduceLogSum", wrt=[0])
def reduce_log_sum(ctx: Context, dy: Tensor) -> Tensor:
    x = ctx.inputs[0]
    total = _reduced(ctx, "ReduceSum", widened(x))
    return (widened(with_reduced_axes(ctx, dy)) / total).cast(x.dtype).expand_like(x)


@gradient("ReduceLogSumExp", wrt=[0])
def reduce_log_sum_exp(ctx: Context, dy: Tensor) -> Tensor:
    shares = op.Exp(ctx.inputs[0] - with_reduced_axes(ctx, ctx.outputs[0]))
    # They would sum to 1, but for the rounding of a large output.
    return shares * (with_reduced_axes(ctx, dy) / _reduced(ctx, "ReduceSum", shares))


@gradient("ReduceMax", "ReduceMin", wrt=[0])
def reduce_extreme(ctx: Context, dy: Tensor) -> Tensor:
    """Elements that tie share the gradient evenly."""
    # The output may be rounded otherwise than the input that is read here, so the winners are found
    # anew. Negating keeps this reduction from being merged with the forward one.
    negated = -widened(ctx.inputs[0])
    opposite = "ReduceMin" if ctx.node.op_type == "ReduceMax" else "ReduceMax"
    wins = negated.equal(_reduced(ctx, opposite, negated))
    wide = widened(with_reduced_axes(ctx, dy))
    share = op.Reciprocal(_reduced(ctx, "ReduceSum", wins.cast(wide.dtype)))
    return masked((wide * share).cast(dy.dtype), wins)


@gradient("ReduceProd", wrt=[0])
def reduce_prod(ctx: Context, dy: Tensor) -> Tensor:
    total, product = (partial(_reduced, ctx, name) for name in ("ReduceSum", "ReduceProd"))
    others = product_of_others(widened(ctx.inputs[0]), total, product)
    return with_reduced_axes(ctx, dy) * others.cast(dy.dtype)


@gradient("CumSum", wrt=[0])
def cumulative_sum(ctx: Context, dy: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return op.CumSum(dy, ctx.inputs[1], exclusive=exclusive, reverse=1 - reverse)
