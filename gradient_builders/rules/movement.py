"""Operators that rearrange, join or repeat elements."""

import numpy as np

from gradient_builders.core import Context, Tensor, gradient, op, scalar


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


@gradient("Tile", wrt=[0])
def tile(ctx: Context, dy: Tensor) -> Tensor:
    x, repeats = ctx.inputs
    pairs = op.Concat(repeats.unsqueeze(1), op.Shape(x).unsqueeze(1), axis=1)
    copies = op.Range(0, scalar(op.Size(pairs)), 2)
    return op.ReduceSum(dy.reshape(pairs.reshape([-1])), copies, keepdims=0)


@gradient("Trilu", "ReverseSequence", wrt=[0])
def self_adjoint(ctx: Context, dy: Tensor) -> Tensor:
    return op[ctx.node.op_type](dy, *ctx.inputs[1:], **ctx.node.attrs)
