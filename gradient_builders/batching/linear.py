"""Matrix products."""

from string import ascii_letters

from gradient_builders.core import Tensor, op
from gradient_builders.core.batching import BatchContext, batching
from gradient_builders.core.einsum import sides


@batching("MatMul", over=None)
def matmul(ctx: BatchContext, a: Tensor, b: Tensor) -> Tensor:
    if b not in ctx.batched and b.rank <= 2:
        return ctx.again(a, b)[0]
    if a not in ctx.batched and a.rank == 2 and ctx.rank(b) == 1:
        return b @ a.mT
    rank = max(ctx.rank(a), ctx.rank(b), 2)
    left = a.unsqueeze(0) if a.rank == 1 else ctx.aligned(a, rank)
    right = ctx.aligned(b, rank - 1).unsqueeze(-1) if ctx.rank(b) == 1 else ctx.aligned(b, rank)
    return (left @ right).squeeze([i for i, x in ((-2, a), (-1, b)) if ctx.rank(x) == 1])


@batching("Gemm", over=None)
def gemm(
    ctx: BatchContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    if a in ctx.batched and b not in ctx.batched and not transA:  # one product for all examples
        takes_bias = c is not None and c not in ctx.batched and c.rank < 2
        (rows,) = ctx.again(ctx.merged(a), b, c if takes_bias else None)
        y, c = ctx.unmerged(rows, a.size(1)), None if takes_bias else c
    else:
        y = (a.mT if transA else a) @ (b.mT if transB else b)
        y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + ctx.aligned(c, 2) * beta


@batching("Einsum", over=None)
def einsum(ctx: BatchContext, *operands: Tensor, equation: str) -> Tensor | None:
    left, result = sides(equation)  # the ellipsis stays, since ONNX lets only it broadcast
    terms = left.split(",")
    if any(term.count(label) > 1 for term in terms for label in term if label.isalpha()):
        return None  # the runtime takes only some diagonals
    batch = next(label for label in ascii_letters if label not in left)
    terms = [batch * (x in ctx.batched) + term for x, term in zip(operands, terms, strict=True)]
    return op.Einsum(*operands, equation=f"{','.join(terms)}->{batch}{result}")
