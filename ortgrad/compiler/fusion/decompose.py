"""Operators that are a few elementwise steps and reductions, said as those, so that they fuse."""

import math
from collections.abc import Sequence
from functools import partial

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, composite, dims, op, vector
from gradient_builders.core.node import producer, source
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.formulas import batch_norm_affine, biased, moments, per_channel
from ortgrad.compiler.fusion.operators import is_fusible
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.reductions import reduced_axes

_SHORTEST_ROW = 8  # elements; a vector has little to do in a shorter one


def _is_float32(node: Node) -> bool:
    return all(x.dtype == DataType.FLOAT and x.has_rank for x in (node.input(), *node.outputs))


_decomposition = partial(rewrite, "fusion", where=_is_float32)


@rewrite("fusion", *traits.SHAPE_ONLY)
def _measured_earlier(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """A tensor that is read for its shape would have to be stored."""
    x = node.input()
    while x.node and x.node.operator in traits.ELEMENTWISE:
        alike = [a for a in x.node.inputs if a is not None and a.same_shape(x)]
        if not alike or not is_fusible(x.node, options.target):
            break
        x = alike[0]
    return None if x is node.input() else with_inputs(node, [x])


def _is_long_row(x: Tensor, axis: int) -> bool:
    length = x.shape[-1]
    return axis in (-1, x.rank - 1) and (not isinstance(length, int) or length >= _SHORTEST_ROW)


@_decomposition(*traits.SOFTMAX)
def _softmax(node: Node, _options: CompileOptions) -> Tensor | None:
    if not _is_long_row(x := node.input(), node.attr("axis")):
        return None
    shifted = x - x.max(-1, keepdims=True)
    total = (exponential := op.Exp(shifted)).sum(-1, keepdims=True)
    return exponential * (1 / total) if node.op_type == "Softmax" else shifted - op.Log(total)


@_decomposition("LayerNormalization")
def _layer_norm(node: Node, _options: CompileOptions) -> list[Tensor] | None:
    if not _is_long_row(x := node.input(), node.attr("axis")):
        return None
    mean = x.mean(-1, keepdims=True)
    centred = x - mean
    rstd = 1 / op.Sqrt((centred * centred).mean(-1, keepdims=True) + node.attr("epsilon"))
    return [biased(centred * rstd * node.input(1), node.optional(2)), mean, rstd]


@_decomposition("BatchNormalization")
def _batch_norm(node: Node, _options: CompileOptions) -> Tensor | None:
    """The runtime folds one that has only constants into the convolution before it."""
    x, is_constant = node.input(), all(node.input(i).data is not None for i in range(1, 5))
    if node.attr("training_mode") or x.rank < 2 or is_constant:
        return None
    gain, shift = batch_norm_affine(node, x.dtype)
    return x * per_channel(gain, x) + per_channel(shift, x)


@_decomposition("Gelu")
def _gelu(node: Node, _options: CompileOptions) -> Tensor:
    x = node.input()
    if node.attr("approximate") == "tanh":
        a = math.sqrt(8 / math.pi)
        return x * op.Sigmoid(x * (x * x * (0.044715 * a) + a))
    return x * (op.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@_decomposition("ReduceSumSquare")
def _sum_of_squares(node: Node, _options: CompileOptions) -> Tensor | None:
    x = node.input()
    return op.ReduceSum(x * x, node.optional(1), **node.attrs) if reduced_axes(node) else None


@_decomposition("ReduceMean", kernels="cuda")
def _variance(node: Node, options: CompileOptions) -> Tensor | None:
    """One that runs across rows, as BatchNorm's does, need not wait for the mean."""
    square, axes = producer(node.input(), "Mul"), reduced_axes(node)
    if not square or square.input() is not square.input(1) or not axes or 0 not in axes:
        return None
    if not (centred := producer(square.input(), "Sub")) or not is_fusible(node, options.target):
        return None
    x, spread = centred.input(), centred.input(1)
    mean = producer(source(spread, traits.RESHAPE), "ReduceMean")
    if not mean or mean.input() is not x or reduced_axes(mean) != axes or not spread.has_rank:
        return None
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    if dims.aligned(spread.shape, x.rank) != kept or spread.rank > x.rank:
        return None

    def definition(x: Tensor, _axes: Tensor) -> list[Tensor]:
        variance = moments(x, axes)[1]
        return [variance if node.attr("keepdims") else variance.squeeze(axes)]

    return composite("Variance", definition, x, vector(axes), keepdims=node.attr("keepdims"))[0]


@_decomposition("ReduceSum")
def _sum_before_reshape(node: Node, _options: CompileOptions) -> Tensor | None:
    """A bias's gradient sums the rows of a flattened tensor. It is taken where that is made."""
    if not (view := producer(x := node.input(), *traits.RESHAPE)) or x.rank < 2:
        return None
    source = view.input()
    if reduced_axes(node) != list(range(x.rank - 1)) or not source.has_rank or source.rank < 2:
        return None
    if source.shape[-1] != x.shape[-1] or not producer(source, *traits.ELEMENTWISE):
        return None
    total = source.sum(range(source.rank - 1))
    return total.unsqueeze(range(x.rank - 1)) if node.attr("keepdims") else total


@_decomposition("LeakyRelu", "HardSigmoid", "HardSwish")
def _hard_activation(node: Node, _options: CompileOptions) -> Tensor:
    x = node.input()
    if node.op_type == "LeakyRelu":
        return op.Where(x < 0, x * node.attr("alpha"), x)
    if node.op_type == "HardSigmoid":
        return op.Clip(x * node.attr("alpha") + node.attr("beta"), 0.0, 1.0)
    return x * op.Clip(x * (1 / 6) + 0.5, 0.0, 1.0)
