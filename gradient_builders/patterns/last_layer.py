"""A linear layer, perhaps with an adapter, of whose many logits only the labels' are wanted."""

import math
from typing import NamedTuple

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    DataType,
    Node,
    PatternContext,
    Tensor,
    full,
    op,
    pattern,
    vector,
)
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.formulas import widened
from gradient_builders.packed import Packing
from gradient_builders.rules.cross_entropy import LastLayer, Term

_MANY_CLASSES = 1024
_MOST_DEPTH = 3  # of the sums; the kernel has scratch for eight terms


class _Logits(NamedTuple):
    """As in `LastLayer`, but the `x` of a term has the leading axes of the logits."""

    terms: list[Term]
    bias: list[Tensor]
    scale: float = 1.0
    cap: float = 0.0


@pattern("CrossEntropy", domain=COMPOSITE, kernels=["cpu", "cuda"])
def last_layer_loss(
    ctx: PatternContext, logits: Tensor, labels: Tensor, ignored: Tensor, factors: Tensor
) -> list[Tensor] | None:
    if logits.dtype != DataType.FLOAT or not _is_last(ctx.node, logits):
        return None
    if not (layer := _layer(ctx, logits, labels, ignored)):
        return None
    loss, argmax = layer.cross_entropy(factors.reshape([-1]))
    return [loss, argmax.reshape_like(labels)]


@pattern("LogProbabilities", domain=COMPOSITE, kernels=["cpu", "cuda"])
def last_layer_per_label(
    ctx: PatternContext, logits: Tensor, labels: Tensor, ignored: Tensor
) -> list[Tensor] | None:
    layer = _layer(ctx, logits, labels, ignored) if logits.dtype == DataType.FLOAT else None
    return layer and [y.reshape_like(labels) for y in layer.log_probabilities()]


@pattern("GatherElements", kernels=["cpu", "cuda"])
def log_probabilities(ctx: PatternContext, log_p: Tensor, labels: Tensor) -> Tensor | None:
    """`log_softmax(logits).gather(-1, labels)`, for a loss that is any function of the result."""
    softmax = ctx.sole_producer(log_p, "LogSoftmax")
    if not (softmax and _is_last(softmax, log_p) and _is_last(ctx.node, labels)):
        return None
    if labels.shape[-1] != 1 or not isinstance(classes := log_p.shape[-1], int):
        return None
    labels = labels.cast(DataType.INT64)
    labels = op.Where(labels < 0, labels + classes, labels)
    layer = _layer(ctx, softmax.input(), labels, full(labels.sizes, False, DataType.BOOL))
    return layer and layer.log_probabilities()[0].reshape_like(labels).cast(log_p.dtype)


@pattern("Shape", "Size", kernels=["cpu", "cuda"])
def sizes_of_logits(ctx: PatternContext, y: Tensor) -> Tensor | None:
    """Read from the layer's input, or else the logits would be computed for their shape alone."""
    softmax = ctx.sole_producer(y, "LogSoftmax")
    if not (found := _wide_logits(ctx, softmax.input() if softmax else y)):
        return None
    sizes = [*found.terms[0].x.sizes[:-1], y.size(-1)]
    if ctx.node.op_type == "Size":
        return op.ReduceProd(vector(sizes), keepdims=0)
    return vector(sizes[ctx.attrs["start"] : ctx.attrs["end"]])


def _is_last(node: Node, x: Tensor) -> bool:
    """Whether `node` works along the last axis of `x`."""
    return x.has_rank and node.attr("axis") in (-1, x.rank - 1)


def _layer(
    ctx: PatternContext, logits: Tensor, labels: Tensor, ignored: Tensor
) -> LastLayer | None:
    if not (found := _wide_logits(ctx, logits)) or len(found.bias) > 1:
        return None

    def rows(x: Tensor) -> Tensor:
        if ctx.node.op_type == "GatherElements" and labels.shape[:-1] != x.shape[:-1]:
            x = op.Slice(x, [0] * (x.rank - 1), vector(labels.sizes[:-1]))  # labels may be fewer
        return op.Flatten(x, axis=-1)

    terms = [term._replace(x=widened(rows(term.x)), w=widened(term.w)) for term in found.terms]
    bias = [widened(b.reshape([-1])) for b in found.bias]
    return LastLayer(labels.flatten(), ignored.flatten(), terms, bias, found.scale, found.cap)


def _wide_logits(ctx: PatternContext, y: Tensor) -> _Logits | None:
    classes = y.shape[-1] if y.dtype in (DataType.FLOAT, *ctx.half_types) and y.spec.shape else 0
    return _logits(ctx, y) if isinstance(classes, int) and classes >= _MANY_CLASSES else None


def _logits(ctx: PatternContext, y: Tensor, depth: int = 0) -> _Logits | None:
    """What `y` is made of, unless a part is something else. `depth` counts the sums around it."""
    if (view := ctx.sole_producer(y, *traits.RESHAPE, "Slice")) and _keeps_rows_whole(view):
        inner = _logits(ctx, view.input(), depth)
        terms = [term._replace(x=_viewed(view, term.x)) for term in inner.terms] if inner else []
        return inner and inner._replace(terms=terms)
    cast = ctx.sole_producer(y, "Cast") if y.dtype == DataType.FLOAT else None
    if cast and cast.input().dtype in ctx.half_types:
        return _logits(ctx, cast.input(), depth)
    if not depth and (node := ctx.sole_producer(y, "Mul", "Div", "Tanh")):
        return _scaled_or_capped(ctx, node)
    y = _unpacked(ctx, y)
    if not (total := ctx.sole_producer(y, "Add")):
        return _matmul(ctx, y)
    found = _Logits([], [])
    for x in total.input(), total.input(1):
        if _is_bias(x, y):
            found.bias.append(x)
        elif x.same_shape(y) and depth < _MOST_DEPTH and (more := _logits(ctx, x, depth + 1)):
            found.terms.extend(more.terms)
            found.bias.extend(more.bias)
        else:
            return None
    return found if found.terms else None


def _scaled_or_capped(ctx: PatternContext, node: Node) -> _Logits | None:
    """A model's factor for its logits, a loss's temperature, or a part of a soft cap."""
    if node.op_type == "Tanh":
        inner = _logits(ctx, node.input())
        return inner._replace(cap=1.0) if inner and not inner.cap else None
    x, other = node.input(), node.input(1)
    if node.op_type == "Mul" and ctx.number(other) is None:
        x, other = other, x
    if not ((factor := ctx.number(other)) and math.isfinite(factor)):
        return None
    if not (x.same_shape(node.outputs[0]) and (inner := _logits(ctx, x))):
        return None
    factor = 1 / factor if node.op_type == "Div" else factor
    if inner.cap:
        return inner._replace(cap=inner.cap * factor)
    return inner._replace(scale=inner.scale * factor)


def _matmul(ctx: PatternContext, y: Tensor) -> _Logits | None:
    node = ctx.sole_producer(y, "MatMul", "Gemm")
    if node is None or not all(x is None or x.has_rank for x in node.inputs):
        return None
    x, w, *bias = (x for x in node.inputs if x is not None)
    if w.rank != 2 or not all(_is_bias(b, y) for b in bias):
        return None
    if {node.attr("alpha"), node.attr("beta")} - {None, 1} or node.attr("transA"):
        return None
    is_transposed = bool(node.attr("transB"))
    if (turned := ctx.producer(w, "Transpose")) and turned.attr("perm") in (None, (1, 0)):
        w, is_transposed = turned.input(), not is_transposed
    return _Logits([Term(x, w, is_transposed)], bias)


def _unpacked(ctx: PatternContext, y: Tensor) -> Tensor:
    """A quantized layer as one matmul in floats. The kernel then unpacks a block at a time."""
    passed = ctx.sole_producer(y, "StraightThrough", domain=COMPOSITE)  # only under a gradient
    find, product = (ctx.producer, passed.input()) if passed else (ctx.sole_producer, y)
    layer = find(product, "MatMulNBits", domain=MICROSOFT)
    if not layer or not (packing := Packing.of(layer)):
        return y
    inputs = layer.inputs
    if y.dtype not in ctx.target.half_types:  # a cast of the whole weight would hide its packing
        inputs = tuple(widened(x) if x is not None and x.is_float else x for x in inputs)
    return packing.product(*inputs, at_once=True)  # type: ignore[arg-type]


def _keeps_rows_whole(view: Node) -> bool:
    x, y = view.input(), view.outputs[0]
    if not x.has_rank or x.shape[-1:] != y.shape[-1:]:
        return False
    if view.op_type != "Slice":
        return True
    axes = view.optional(3)
    return axes is not None and axes.value is not None and x.rank - 1 not in axes.value % x.rank


def _viewed(view: Node, x: Tensor) -> Tensor:
    """The rows of `x`, chosen and arranged as `view` does with those of its own input."""
    y, others = view.outputs[0], view.inputs[1:]
    if view.op_type == "Reshape":
        others = (vector([view.input(1)[:-1], x.size(-1)]),)
    elif view.op_type == "Squeeze" and not any(axes is not None for axes in others):
        return x.reshape([*y.sizes[:-1], x.size(-1)])  # an adapter's last axis may be 1 too
    return with_inputs(view, [x, *others])[0].assume((*y.shape[:-1], x.shape[-1]))


def _is_bias(x: Tensor, y: Tensor) -> bool:
    return x.has_rank and x.shape[-1:] == y.shape[-1:] and all(n == 1 for n in x.shape[:-1])
