"""Operators that make new values: ranges, one-hot codes and random numbers."""

from gradient_builders.core import (
    Context,
    Tensor,
    arange,
    constant,
    gradient,
    no_gradient,
    op,
    scalar,
)
from gradient_builders.formulas import masked, widened

no_gradient("ConstantOfShape", "EyeLike", "Bernoulli", "RandomNormalLike", "RandomUniformLike")


@gradient("Range", wrt=[0, 2])
def range_(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    start, _, delta = ctx.inputs
    steps = arange(dy.size(0)).cast(dy.dtype)
    return dy.sum().reshape_like(start), (dy * steps).sum().reshape_like(delta)


@gradient("OneHot", wrt=[2])
def one_hot(ctx: Context, dy: Tensor, *, axis: int) -> Tensor:
    indices, depth, _ = ctx.inputs
    hot = op.OneHot(indices, depth, constant([0, 1], dy.dtype), axis=axis)
    return op.Concat(*((dy * part).sum().reshape([1]) for part in (1 - hot, hot)), axis=0)


@gradient("Dropout", wrt=[0])
def dropout(ctx: Context, dy: Tensor, *_: None) -> Tensor:
    ratio, training = ctx.optional(1), ctx.optional(2)
    if training is None or (training.value is not None and not training.value.item()):
        return dy
    # Reading the mask also stops the runtime's optimizer from deleting the node.
    outputs = op.Dropout(*ctx.inputs, outputs=2, **ctx.node.attrs)
    ctx.replace_outputs(outputs[: len(ctx.outputs)])
    rate = constant(0.5) if ratio is None else widened(ratio)
    scale = op.Reciprocal(1 - rate * training.cast(rate.dtype))
    return masked(dy, outputs[1]) * scalar(scale, dy.dtype)
