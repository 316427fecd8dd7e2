"""A linear layer whose many logits only a cross entropy reads."""

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, DataType, PatternContext, Tensor, op, pattern
from gradient_builders.rules.cross_entropy import linear_cross_entropy

_MANY_CLASSES = 1024


@pattern("CrossEntropy", domain=COMPOSITE, kernels=["cpu"])
def last_layer(ctx: PatternContext, logits: Tensor, *per_row: Tensor, axis: int) -> Tensor | None:
    if logits.dtype != DataType.FLOAT or axis not in (-1, logits.rank - 1):
        return None
    if not isinstance(classes := logits.shape[-1], int) or classes < _MANY_CLASSES:
        return None
    bias = None
    node = ctx.sole_producer(before_reshaping(ctx, logits), "Add", "MatMul", "Gemm")
    if node and node.op_type == "Add":
        product, bias = sorted((node.input(0), node.input(1)), key=_is_bias)
        node = ctx.sole_producer(before_reshaping(ctx, product), "MatMul", "Gemm")
    if node is None or not all(x is None or x.has_rank for x in node.inputs):
        return None
    x, w, own_bias = node.input(0), node.input(1), (*node.inputs, None)[2]
    biases = [b for b in (bias, own_bias) if b is not None]
    if w.rank != 2 or len(biases) > 1:
        return None
    if not all(_is_bias(b) and b.shape[-1] == classes for b in biases):
        return None
    is_gemm = node.op_type == "Gemm"
    if is_gemm and [node.attr(name) for name in ("alpha", "beta", "transA")] != [1, 1, 0]:
        return None
    is_transposed = is_gemm and bool(node.attr("transB"))
    if w.shape[not is_transposed] != classes:
        return None
    if (turned := ctx.producer(w, "Transpose")) and turned.attr("perm") in (None, (1, 0)):
        w, is_transposed = turned.input(), not is_transposed
    vectors = (t.reshape([-1]) for t in (*per_row, *biases))
    return linear_cross_entropy(op.Flatten(x, axis=-1), w, *vectors, is_transposed=is_transposed)


def before_reshaping(ctx: PatternContext, x: Tensor) -> Tensor:
    while node := ctx.sole_producer(x, *traits.RESHAPE):
        if not node.input().has_rank or node.input().shape[-1:] != x.shape[-1:]:
            break
        x = node.input()
    return x


def _is_bias(x: Tensor) -> bool:
    return x.has_rank and x.rank > 0 and all(n == 1 for n in x.shape[:-1]) and x.shape[-1] != 1
