"""Logarithms of what underflows or overflows, taken without computing it."""

import math

from gradient_builders import traits
from gradient_builders.core import PatternContext, Tensor, op, pattern
from gradient_builders.formulas import softplus, widened

MOVES = traits.COPY | traits.MOVEMENT - {"Split"}


@pattern("Log")
def stable_logarithm(ctx: PatternContext, x: Tensor) -> Tensor | None:
    y = log_of_probabilities(ctx, x)
    y = _log_of_exponentials(ctx, x) if y is None else y
    return None if y is None else y.cast(x.dtype)


def log_of_probabilities(
    ctx: PatternContext, p: Tensor, *, complement: bool = False
) -> Tensor | None:
    """`log(p)` or `log(1 - p)` from the logits, in at least single precision, if `p` has any."""
    node = ctx.producer(p, "Sigmoid", "Softmax", "Concat", *MOVES) if p.is_float else None
    if node is None:
        rest = _subtracted_from_one(ctx, p)
        return None if rest is None else log_of_probabilities(ctx, rest, complement=not complement)
    x = node.input()
    if node.op_type == "Sigmoid":
        return -softplus(widened(x) if complement else -widened(x))
    if node.op_type == "Softmax":
        return None if complement else op.LogSoftmax(widened(x), axis=node.attr("axis"))
    parts = []
    for position in range(len(node.inputs) if node.op_type == "Concat" else 1):
        part = log_of_probabilities(ctx, node.input(position), complement=complement)
        if part is None or node.op_type in traits.COPY:
            return part
        parts.append(part)
    if len({part.dtype for part in parts}) > 1:
        return None
    return op[node.op_type](*parts, *node.inputs[len(parts) :], **node.attrs)


def _subtracted_from_one(ctx: PatternContext, y: Tensor) -> Tensor | None:
    """`p` if `y` is `1 - p`, or `1 + -p` as `log1p` makes it."""
    node = ctx.producer(y, "Sub", "Add")
    if node is None:
        return None
    a, b = node.input(0), node.input(1)
    if node.op_type == "Sub":
        return b if _is_one(ctx, a, b) else None
    negations = (ctx.producer(x, "Neg") for one, x in ((a, b), (b, a)) if _is_one(ctx, one, x))
    return next((negation.input() for negation in negations if negation), None)


def _is_one(ctx: PatternContext, x: Tensor, beside: Tensor) -> bool:
    """Whether `x` is 1, and adds no axes to `beside` by broadcasting."""
    is_narrower = x.has_rank and x.rank <= len(beside.spec.shape or ())
    return is_narrower and ctx.number(ctx.source(x)) == 1


def _log_of_exponentials(ctx: PatternContext, total: Tensor) -> Tensor | None:
    """`logaddexp`, `logaddexp2` and `log1p(exp(x))`."""
    add = ctx.producer(ctx.source(total), "Add")
    if add is None:
        return None
    a, b = (_exponent(ctx, add.input(i)) for i in (0, 1))
    if a is None or b is None:
        x, other = (b, add.input(0)) if a is None else (a, add.input(1))
        return softplus(x) if x is not None and _is_one(ctx, other, x) else None
    # Max and Abs in place of these choices would lose the second derivative where a equals b.
    high, low = op.Where(a > b, a, b), op.Where(a > b, b, a)
    return high + softplus(low - op.Where(abs(high).equal(math.inf), 0, high))


def _exponent(ctx: PatternContext, y: Tensor) -> Tensor | None:
    """`x` if `y` is `exp(x)`."""
    node = ctx.producer(ctx.source(y), "Exp", "Pow")
    if node is None or node.op_type == "Exp":
        return None if node is None else widened(node.input())
    base, x = ctx.number(node.input(0)), node.input(1)
    if base is None or base <= 0 or x.dtype != y.dtype or not x.same_shape(y):
        return None
    return widened(x) * math.log(base)
