"""Operators that rearrange, join or repeat elements."""

import numpy as np

from gradient_builders.core import Context, Tensor, gradient, no_gradient, op

no_gradient("ConstantOfShape", "EyeLike")


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze", wrt=[0])
def reshape(ctx: Context, dy: Tensor) -> Tensor:
    return dy.reshape_like(ctx.inputs[0])


@gradient("Transpose")
def transpose(ctx: Context, dy: Tensor, *, perm: tuple[int, ...] | None) -> Tensor:
    return op.Transpose(dy, perm=perm and np.argsort(perm).tolist())


@gradient("Expand", broadcasts=True, wrt=[0])
def expand(ctx: Context, dy: Tensor) -> Tensor:
    return dy


@gradient("Concat")
def concat(ctx: Context, dy: Tensor, *, axis: int) -> tuple[Tensor, ...]:
    return op.Split(dy, [x.size(axis) for x in ctx.inputs], axis=axis, outputs=len(ctx.inputs))


@gradient("Split", wrt=[0])
def split(ctx: Context, *dys: Tensor, axis: int) -> Tensor:
    return op.Concat(*dys, axis=axis)
