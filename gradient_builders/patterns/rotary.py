"""Rotary position embeddings, as Transformers writes them: `x * cos + rotate_half(x) * sin`.

Spelled out, each direction is five copies: two transposes, two slices and a concatenation. As a
2×2 matrix on the halves of each head, it is one elementwise loop, in the layout that attention has.
"""

from gradient_builders.core import (
    COMPOSITE,
    Context,
    DataType,
    PatternContext,
    Tensor,
    composite,
    gradient,
    op,
    pattern,
)
from gradient_builders.core.matching import Named, call

_X = Named("x")
_ROTATED = call("Concat", call("Neg", Named("second")), Named("first")).named("rotated")
_ROTARY = _X * Named("cos") + _ROTATED * Named("sin")
_MOST_AXES = 5


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a tensor whose shape ends in [2, pairs]."""
    return x.slice(x.rank - 2, 0, 1), x.slice(x.rank - 2, 1, 2)


def _rotate(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Each pair of `x` times the matrix that has these two columns."""

    def definition(x: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
        first, second = halves(x)
        return [(first * left + second * right).assume(x.shape)]

    return composite("Rotate", definition, x, left, right)[0]


@gradient("Rotate", domain=COMPOSITE, broadcasts=True)
def rotate_gradient(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, left, right = ctx.inputs
    rows = (op.Concat(*row, axis=-2) for row in zip(halves(left), halves(right), strict=True))
    first, second = halves(x)
    return _rotate(dy, *rows), dy * first, dy * second


@pattern("Add", kernels=["cuda"])
def rotary_embedding(ctx: PatternContext, *_: Tensor) -> Tensor | None:
    found = _ROTARY.match(ctx)
    if not found or not (pairs := _pairs(ctx, found)):
        return None
    x, cos, sin = found["x"], found["cos"], found["sin"]
    cos, sin = (table.unsqueeze(range(x.rank - table.rank)) for table in (cos, sin))
    # The heads have just been moved before the positions, and attention moves them back.
    turn = ctx.producer(x, "Transpose")
    order = list(turn.attr("perm") or ()) if turn else []
    is_turned = order[-1:] == [x.rank - 1]
    if turn and is_turned:
        back = [order.index(axis) for axis in range(x.rank)]
        x, cos, sin = turn.input(), cos.transpose(back), sin.transpose(back)
    kept = [0] * (x.rank - 1)  # Reshape's word for an axis that keeps its size
    x, cos, sin = (op.Reshape(t, [*kept, 2, pairs]) for t in (x, cos, sin))
    (cos_1, cos_2), (sin_1, sin_2) = halves(cos), halves(sin)
    y = _rotate(x, op.Concat(cos_1, sin_2, axis=-2), op.Concat(-sin_1, cos_2, axis=-2))
    y = op.Reshape(y, [*kept, 2 * pairs])
    return y.transpose(order) if is_turned else y


def _pairs(ctx: PatternContext, found: dict[str, Tensor]) -> int | None:
    """Half of a head's size, if the match swaps the halves of the last axis."""
    x, cos, sin, rotated = (found[name] for name in ("x", "cos", "sin", "rotated"))
    if not all(x.same_shape(y) for y in (rotated, ctx.outputs[0])) or not cos.same_shape(sin):
        return None
    if x.dtype == DataType.DOUBLE or not x.is_float or not 0 < x.rank <= _MOST_AXES:
        return None
    if not isinstance(size := x.shape[-1], int) or size % 2 or cos.shape[-1:] != (size,):
        return None
    pairs = size // 2
    starts = [_start(ctx, found[name], x, pairs) for name in ("first", "second")]
    return pairs if starts == [0, pairs] else None


def _start(ctx: PatternContext, part: Tensor, x: Tensor, size: int) -> int | None:
    """Where `part` begins, if it is `size` adjacent elements of each row of `x`."""
    node = ctx.producer(part, "Slice")
    if not node or ctx.source(node.input()) is not x or part.spec.shape != (*x.shape[:-1], size):
        return None
    starts, _, axes, steps = (
        None if given is None or given.value is None else given.value.tolist()
        for given in (*node.inputs, None, None)[1:5]
    )
    is_adjacent = steps == [1] or node.optional(4) is None
    return starts[0] if starts and is_adjacent and axes in ([-1], [x.rank - 1]) else None
