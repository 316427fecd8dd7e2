"""Matmuls and determinants."""

from gradient_builders.core import Context, Tensor, gradient, op, unbroadcast
from gradient_builders.formulas import eye


@gradient("Gemm")
def gemm(
    ctx: Context, dy: Tensor, *, alpha: float, beta: float, transA: int, transB: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    (a, b), c = ctx.inputs[:2], ctx.optional(2)
    scale = None if alpha == 1 else alpha
    if transA:
        da = op.Gemm(b, dy, alpha=scale, transA=transB, transB=1)
    else:
        da = op.Gemm(dy, b, alpha=scale, transB=1 - transB)
    if transB:
        db = op.Gemm(dy, a, alpha=scale, transA=1, transB=transA)
    else:
        db = op.Gemm(a, dy, alpha=scale, transA=1 - transA)
    return da, db, None if c is None else unbroadcast(dy, c) * beta


@gradient("MatMul")
def matmul(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    a, b = ctx.inputs
    if b.rank == 2:
        # One large product in place of a batch of small ones and their sum.
        rows, d_rows = _as_rows(a), _as_rows(dy)
        return op.Gemm(d_rows, b, transB=1).reshape_like(a), op.Gemm(rows, d_rows, transA=1)
    left, right = a, b
    if b.rank == 1:
        right, dy = b.unsqueeze(1), dy.unsqueeze(-1)
    if a.rank == 1:
        left, dy = a.unsqueeze(0), dy.unsqueeze(-2)
    # Not Einsum, whose kernel kills the process on an empty batch.
    da, db = _summed_over_batch(dy @ right.mT, left), _summed_over_batch(left.mT @ dy, right)
    return da.reshape_like(a), db.reshape_like(b)


def _as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with all axes but the last merged."""
    return x if x.has_rank and x.rank == 2 else op.Flatten(x, axis=-1)


def _summed_over_batch(gradient: Tensor, like: Tensor) -> Tensor:
    return unbroadcast(gradient.assume((*gradient.shape[:-2], *like.shape[-2:])), like)


@gradient("Det")
def det(ctx: Context, dy: Tensor) -> Tensor:
    """Cofactor (i, j) is the determinant with unit vector j for row i, singular or not."""
    x = ctx.inputs[0]
    unit = eye(x.size(-1))
    replaced = op.Where(
        unit.unsqueeze([1, 3]), unit.cast(x.dtype).unsqueeze(1), x.unsqueeze([-4, -3])
    )
    return dy.unsqueeze([-2, -1]) * op.Det(replaced)
