"""A linear layer, perhaps with an adapter, whose many logits only a cross entropy reads."""

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, DataType, PatternContext, Tensor, op, pattern
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.packed import Packing
from gradient_builders.rules.cross_entropy import Term, linear_cross_entropy

_MANY_CLASSES = 1024
_MOST_DEPTH = 3  # of the sums; the kernel has scratch for eight terms

Addends = list[Term | Tensor]
"""Matmuls and biases."""


@pattern("CrossEntropy", domain=COMPOSITE, kernels=["cpu"])
def last_layer(ctx: PatternContext, logits: Tensor, *per_row: Tensor, axis: int) -> Tensor | None:
    if logits.dtype != DataType.FLOAT or axis not in (-1, logits.rank - 1):
        return None
    if not isinstance(classes := logits.shape[-1], int) or classes < _MANY_CLASSES:
        return None
    addends = _addends(ctx, logits) or []
    terms = [x for x in addends if isinstance(x, Term)]
    bias = [x.reshape([-1]) for x in addends if isinstance(x, Tensor)]
    if not terms or len(bias) > 1:
        return None
    return linear_cross_entropy([x.reshape([-1]) for x in per_row], terms, bias)


def _addends(ctx: PatternContext, y: Tensor, depth: int = 0) -> Addends | None:
    """What `y` is the sum of, unless a part is something else."""
    y = _unpacked(ctx, _before_reshaping(ctx, y))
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
    return [Term(op.Flatten(x, axis=-1), w, is_transposed), *bias]


def _unpacked(ctx: PatternContext, y: Tensor) -> Tensor:
    """A quantized layer as one matmul in floats. The kernel then unpacks a block at a time."""
    passed = ctx.sole_producer(y, "StraightThrough", domain=COMPOSITE)
    layer = passed and ctx.producer(passed.input(), "MatMulNBits", domain=MICROSOFT)
    if not layer or not (packing := Packing.of(layer)):
        return y
    return packing.product(*layer.inputs, at_once=True)  # type: ignore[arg-type]


def _before_reshaping(ctx: PatternContext, x: Tensor) -> Tensor:
    while node := ctx.sole_producer(x, *traits.RESHAPE):
        if not node.input().has_rank or node.input().shape[-1:] != x.shape[-1:]:
            break
        x = node.input()
    return x


def _is_bias(x: Tensor, y: Tensor) -> bool:
    return x.has_rank and x.shape[-1:] == y.shape[-1:] and all(n == 1 for n in x.shape[:-1])
