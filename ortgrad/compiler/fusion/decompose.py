"""Operators that are a few elementwise steps and reductions, said as those, so that they fuse."""

import math
from collections.abc import Callable, Sequence

from gradient_builders import traits
from gradient_builders.core import DataType, DeviceKind, Node, Tensor, emitting, op
from gradient_builders.core.node import producer
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.formulas import biased, per_channel
from ortgrad.compiler.fusion.operators import is_fusible
from ortgrad.compiler.reductions import reduced_axes

_SHORTEST_ROW = 8  # elements; a vector has little to do in a shorter one


def decomposed(target: DeviceKind, node: Node, _original: Node) -> Sequence[Tensor] | None:
    if node.operator in traits.SHAPE_ONLY:
        return _measured_earlier(node, target)
    form = _FORMS.get(node.operator)
    if form is None or not all(_is_single(x) for x in (*node.inputs[:1], *node.outputs)):
        return None
    with emitting(name=node.name, internal=True):
        return form(node, *node.inputs)


def _is_single(x: Tensor | None) -> bool:
    return x is not None and x.dtype == DataType.FLOAT and x.has_rank


def _measured_earlier(node: Node, target: DeviceKind) -> Sequence[Tensor] | None:
    """A tensor that is read for its shape would have to be stored."""
    x = node.input()
    while x.node and x.node.operator in traits.ELEMENTWISE:
        alike = [a for a in x.node.inputs if a is not None and a.same_shape(x)]
        if not alike or not is_fusible(x.node, target):
            break
        x = alike[0]
    return None if x is node.input() else with_inputs(node, [x])


def _is_long_row(x: Tensor, axis: int) -> bool:
    length = x.shape[-1]
    return axis in (-1, x.rank - 1) and (not isinstance(length, int) or length >= _SHORTEST_ROW)


def _softmax(node: Node, x: Tensor) -> list[Tensor] | None:
    if not _is_long_row(x, node.attr("axis")):
        return None
    shifted = x - x.max(-1, keepdims=True)
    total = (exponential := op.Exp(shifted)).sum(-1, keepdims=True)
    return [exponential * (1 / total) if node.op_type == "Softmax" else shifted - op.Log(total)]


def _layer_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor] | None:
    if not _is_long_row(x, node.attr("axis")):
        return None
    mean = x.mean(-1, keepdims=True)
    centred = x - mean
    rstd = 1 / op.Sqrt((centred * centred).mean(-1, keepdims=True) + node.attr("epsilon"))
    return [biased(centred * rstd * scale, bias), mean, rstd][: len(node.outputs)]


def _batch_norm(node: Node, x: Tensor, *parameters: Tensor) -> list[Tensor] | None:
    """The runtime folds one that has only constants into the convolution before it."""
    if node.attr("training_mode") or x.rank < 2 or all(t.data is not None for t in parameters):
        return None
    scale, bias, mean, variance = (t.cast(x.dtype) for t in parameters)
    gain = scale / op.Sqrt(variance + node.attr("epsilon"))
    return [x * per_channel(gain, x) + per_channel(bias - mean * gain, x)]


def _gelu(node: Node, x: Tensor) -> list[Tensor]:
    if node.attr("approximate") == "tanh":
        a = math.sqrt(8 / math.pi)
        return [x * op.Sigmoid(x * (x * x * (0.044715 * a) + a))]
    return [x * (op.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5)]


def _sum_of_squares(node: Node, x: Tensor, axes: Tensor | None = None) -> list[Tensor] | None:
    return [op.ReduceSum(x * x, axes, **node.attrs)] if reduced_axes(node) else None


def _sum_before_reshape(node: Node, x: Tensor, _axes: Tensor | None = None) -> list[Tensor] | None:
    """A bias's gradient sums the rows of a flattened tensor. It is taken where that is made."""
    if not (x.node and x.node.operator in traits.RESHAPE and x.rank > 1):
        return None
    source = x.node.input()
    if reduced_axes(node) != list(range(x.rank - 1)) or not source.has_rank or source.rank < 2:
        return None
    if source.shape[-1] != x.shape[-1] or not producer(source, *traits.ELEMENTWISE):
        return None
    total = source.sum(range(source.rank - 1))
    return [total.unsqueeze(range(x.rank - 1)) if node.attr("keepdims") else total]


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return op.Clip(x * alpha + beta, 0.0, 1.0)


_FORMS: dict[str, Callable[..., list[Tensor] | None]] = {
    **dict.fromkeys(traits.SOFTMAX, _softmax),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Gelu": _gelu,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceSum": _sum_before_reshape,
    "LeakyRelu": lambda node, x: [op.Where(x < 0, x * node.attr("alpha"), x)],
    "HardSigmoid": lambda node, x: [_hard_sigmoid(x, node.attr("alpha"), node.attr("beta"))],
    "HardSwish": lambda _, x: [x * _hard_sigmoid(x, 1 / 6, 0.5)],
}
