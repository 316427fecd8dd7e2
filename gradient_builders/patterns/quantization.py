"""Straight-through gradients for quantized models.

Integers carry no gradient. So where quantized integers turn back into floats, the work that made
them is said again in floats with the rounding left out. That surrogate takes the gradient, and is
never run for its value: the forward pass stays the quantized one.
"""

from typing import Literal, cast

import numpy as np

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    Context,
    DataType,
    Node,
    NodeContext,
    PatternContext,
    Tensor,
    arange,
    composite,
    constant,
    gradient,
    lowering,
    op,
    pattern,
)
from gradient_builders.core.node import producer
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.core.spec import QUANTIZED
from gradient_builders.formulas import biased
from gradient_builders.packed import Packing

_MOVEMENTS = traits.MOVEMENT - {"Split"} | {"DepthToSpace", "MaxPool"}
_PRODUCTS = {
    "MatMulInteger": "MatMul",
    "ConvInteger": "Conv",
    "QLinearMatMul": "MatMul",
    "QLinearConv": "Conv",
}


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate`."""
    surrogate = surrogate.cast(value.dtype).assume(value.spec.shape)
    return composite("StraightThrough", lambda y, _: [op.Identity(y)], value, surrogate)[0]


@gradient("StraightThrough", domain=COMPOSITE, wrt=[1])
def pass_to_surrogate(ctx: Context, dy: Tensor) -> Tensor:
    return dy


@gradient("DynamicQuantizeLinear", nondifferentiable_outputs=[1, 2])
def observed_range(ctx: Context, *_: Tensor | None) -> None:
    """The scale and zero point count as constants, as those of PyTorch's observers do."""


@lowering("DequantizeLinear", when="read")
def without_signed_levels(
    ctx: NodeContext, q: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor | None:
    """The same values for int8 activations that are quantized per tensor, without int8.

    Where a Reshape or the like reads them, onnxruntime 1.32 adds an int8 pair after it, changes
    that pair's zero point to uint8 and then fails to load its own graph.
    """
    if q.data is not None or zero is None or (unsigned := _unsigned(zero)) is None:
        return None
    quantize = producer(q, "QuantizeLinear")
    if quantize and len(quantize.inputs) > 2 and (own := _unsigned(quantize.input(2))) is not None:
        return op.DequantizeLinear(op.QuantizeLinear(*quantize.inputs[:2], own), scale, unsigned)
    centred = _floats(q) - _floats(zero).reshape([])
    return (centred * _floats(scale).reshape([])).cast(ctx.outputs[0].dtype)


def _unsigned(zero: Tensor) -> Tensor | None:
    """The uint8 zero point that rounds and saturates as one stored int8 does."""
    if zero.dtype != DataType.INT8 or zero.data is None or zero.data.size != 1:
        return None
    return constant(zero.data.numpy().astype(np.int64) + 128, DataType.UINT8)


@pattern("Cast")
def cast_back(ctx: PatternContext, q: Tensor) -> Tensor | None:
    (y,) = ctx.outputs
    surrogate = _surrogate(ctx, q) if y.is_float and not q.is_float else None
    return None if surrogate is None else straight_through(y, surrogate)


@pattern("DequantizeLinear")
def dequantize(ctx: PatternContext, q: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    scale, zero = _spread(ctx.node, q, scale, zero)
    return straight_through(ctx.outputs[0], _centred(ctx, q, zero) * scale)


@pattern("MatMulNBits", domain=MICROSOFT)
def packed_matmul(
    ctx: PatternContext,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor | None:
    packing, inputs = Packing.of(ctx.node), (x, packed, scales, zeros, groups, bias)
    return straight_through(ctx.outputs[0], packing.product(*inputs)) if packing else None


def _surrogate(ctx: PatternContext, q: Tensor) -> Tensor | None:
    """Floats that change as `q` would without rounding, if it is known how `q` was made."""
    makers = ("QuantizeLinear", "DynamicQuantizeLinear", "Cast", *_PRODUCTS, *_MOVEMENTS)
    node = ctx.producer(q, *makers)
    if node is None or q is not node.outputs[0] or q.dtype not in (*QUANTIZED, DataType.INT32):
        return None
    x, rest = node.input(), node.inputs[1:]
    if node.op_type == "Cast":
        return _floats(x) if x.is_float and not q.dtype.is_integer() else None
    if node.op_type == "DynamicQuantizeLinear":  # its range leaves nothing out
        return x / node.outputs[1]
    if node.op_type == "QuantizeLinear":
        return _quantized(x, *_spread(node, x, node.input(1), *rest[1:]), q.dtype)
    if node.op_type in _PRODUCTS:
        return _product(ctx, node)
    moved = _levels(ctx, x)
    has_gradient = producer(moved, f"{COMPOSITE}::StraightThrough")
    return op[node.op_type](moved, *rest, **node.attrs) if has_gradient else None


def _levels(ctx: PatternContext, q: Tensor) -> Tensor:
    """The values of `q` as floats, through which a gradient passes if it can."""
    surrogate = _surrogate(ctx, q)
    return _floats(q) if surrogate is None else straight_through(_floats(q), surrogate)


def _centred(ctx: PatternContext, q: Tensor, zero: Tensor | None) -> Tensor:
    return _levels(ctx, q) if zero is None else _levels(ctx, q) - _floats(zero)


def _floats(x: Tensor) -> Tensor:
    if x.dtype.bitwidth < 8:  # older runtimes cannot cast these
        return op.DequantizeLinear(x, constant(1.0))
    return x.cast(DataType.FLOAT)


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DataType) -> Tensor:
    """`x` in steps of `scale`, and constant where it rounds to a level that `dtype` lacks."""
    steps = _floats(x) / _floats(scale)
    level = biased(op.Round(steps), None if zero is None else _floats(zero))
    fits = (level >= float(dtype.min)) & (level <= float(dtype.max))
    return op.Where(fits, steps, 0)


def _spread(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A node's scale and zero point, be they per tensor, axis or block, to broadcast over `x`."""
    axis, block = node.attr("axis"), node.attr("block_size")

    def spread(p: Tensor) -> Tensor:
        if p.spec.shape in ((), (1,)):
            return p.reshape([])
        if not block:
            return p.unsqueeze(range(1, x.rank - axis % x.rank))
        return op.Gather(p, arange(x.size(axis)) // block, axis=axis)

    return spread(_floats(scale)), None if zero is None else spread(_floats(zero))


def _product(ctx: PatternContext, node: Node) -> Tensor:
    kind, given = _PRODUCTS[node.op_type], cast("list[Tensor]", [*node.inputs, None, None])
    if is_bare := node.op_type.endswith("Integer"):
        a, b, a_zero, b_zero = given[:4]
    else:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, bias = given[:9]

    def per_row(p: Tensor) -> Tensor:
        return p.unsqueeze(1) if p.spec.shape and p.rank == 1 and p.shape != (1,) else p

    def per_filter(p: Tensor, rank: int) -> Tensor:
        return p.reshape([-1, *[1] * (rank - 1)]) if kind == "Conv" else p

    left = _centred(ctx, a, None if a_zero is None else per_row(a_zero))
    right = _centred(ctx, b, None if b_zero is None else per_filter(b_zero, b.rank))
    y = op[kind](left, right, **node.attrs)
    if is_bare:
        return y
    y = biased(y, None if bias is None else per_filter(_floats(bias), b.rank - 1))
    y = y * _floats(per_row(a_scale)) * per_filter(_floats(b_scale), b.rank - 1)
    return _quantized(y, y_scale, y_zero, node.outputs[0].dtype)
