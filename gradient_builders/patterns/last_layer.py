"""A linear layer, perhaps with an adapter, of whose many logits only the labels' are wanted."""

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

Addends = list[Term | Tensor]
"""Matmuls and biases. The `x` of a matmul has the leading axes of the sum."""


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
    if not (terms := _terms_and_bias(ctx, softmax.input() if softmax else y)[0]):
        return None
    sizes = [*terms[0].x.sizes[:-1], y.size(-1)]
    if ctx.node.op_type == "Size":
        return op.ReduceProd(vector(sizes), keepdims=0)
    return vector(sizes[ctx.attrs["start"] : ctx.attrs["end"]])


def _is_last(node: Node, x: Tensor) -> bool:
    """Whether `node` works along the last axis of `x`."""
    return x.has_rank and node.attr("axis") in (-1, x.rank - 1)


def _layer(
    ctx: PatternContext, logits: Tensor, labels: Tensor, ignored: Tensor
) -> LastLayer | None:
    terms, bias = _terms_and_bias(ctx, logits)
    if not terms or len(bias) > 1:
        return None

    def rows(x: Tensor) -> Tensor:
        if ctx.node.op_type == "GatherElements" and labels.shape[:-1] != x.shape[:-1]:
            x = op.Slice(x, [0] * (x.rank - 1), vector(labels.sizes[:-1]))  # labels may be fewer
        return op.Flatten(x, axis=-1)

    terms = [term._replace(x=widened(rows(term.x)), w=widened(term.w)) for term in terms]
    return LastLayer(labels.reshape([-1]), ignored.reshape([-1]), terms, [*map(widened, bias)])


def _terms_and_bias(ctx: PatternContext, y: Tensor) -> tuple[list[Term], list[Tensor]]:
    classes = y.shape[-1] if y.dtype in (DataType.FLOAT, *ctx.half_types) and y.spec.shape else 0
    is_wide = isinstance(classes, int) and classes >= _MANY_CLASSES
    addends = (is_wide and _addends(ctx, y)) or []
    terms = [x for x in addends if isinstance(x, Term)]
    return terms, [x.reshape([-1]) for x in addends if isinstance(x, Tensor)]


def _addends(ctx: PatternContext, y: Tensor, depth: int = 0) -> Addends | None:
    """What `y` is the sum of, unless a part is something else."""
    if (view := ctx.sole_producer(y, *traits.RESHAPE, "Slice")) and _keeps_rows_whole(view):
        inner = _addends(ctx, view.input(), depth) or []
        return [x._replace(x=_viewed(view, x.x)) if isinstance(x, Term) else x for x in inner]
    cast = ctx.sole_producer(y, "Cast") if y.dtype == DataType.FLOAT else None
    if cast and cast.input().dtype in ctx.half_types:
        return _addends(ctx, cast.input(), depth)
    y = _unpacked(ctx, y)
    if not (total := ctx.sole_producer(y, "Add")):
        return _matmul(ctx, y)
    found: Addends = []
    for x in total.input(), total.input(1):
        if _is_bias(x, y):
            found.append(x)
        elif x.same_shape(y) and depth < _MOST_DEPTH and (more := _addends(ctx, x, depth + 1)):
            found += more
        else:
            return None
    return found


def _matmul(ctx: PatternContext, y: Tensor) -> Addends | None:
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
    return [Term(x, w, is_transposed), *bias]


def _unpacked(ctx: PatternContext, y: Tensor) -> Tensor:
    """A quantized layer as one matmul in floats. The kernel then unpacks a block at a time."""
    passed = ctx.sole_producer(y, "StraightThrough", domain=COMPOSITE)  # only under a gradient
    find, product = (ctx.producer, passed.input()) if passed else (ctx.sole_producer, y)
    layer = find(product, "MatMulNBits", domain=MICROSOFT)
    if not layer or not (packing := Packing.of(layer)):
        return y
    return packing.product(*layer.inputs, at_once=True)  # type: ignore[arg-type]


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
