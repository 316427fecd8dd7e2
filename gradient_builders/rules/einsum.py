"""Einsum. An operand's gradient is the Einsum of the output's gradient with the other operands."""

from collections.abc import Sequence

from gradient_builders.core import Context, Tensor, gradient, op, unbroadcast
from gradient_builders.core.einsum import spelled_out
from gradient_builders.formulas import eye


@gradient("Einsum")
def einsum(ctx: Context, dy: Tensor, *, equation: str) -> list[Tensor]:
    terms, result = spelled_out(equation, [x.rank for x in ctx.inputs])
    operands = list(zip(terms, ctx.inputs, strict=True))
    return [
        _operand_gradient(term, x, [(result, dy), *operands[:i], *operands[i + 1 :]])
        for i, (term, x) in enumerate(operands)
    ]


def _operand_gradient(term: str, x: Tensor, others: Sequence[tuple[str, Tensor]]) -> Tensor:
    terms, factors = zip(*others, strict=True)
    # The first axis with each label, unless `x` alone has it and so was summed along it.
    kept = [i for i, label in enumerate(term) if term.index(label) == i and label in "".join(terms)]
    labels = "".join(term[i] for i in kept)
    dx: Tensor = factors[0]
    if terms != (labels,):
        dx = op.Einsum(*factors, equation=f"{','.join(terms)}->{labels}")
    dx = dx.unsqueeze([i for i in range(x.rank) if i not in kept])
    for i, label in enumerate(term):
        if (first := term.index(label)) != i:
            diagonal = eye(x.size(i)).unsqueeze([a for a in range(x.rank) if a not in (first, i)])
            dx = op.Where(diagonal, dx, 0)
    # An axis of size 1 is broadcast, whether it is that of `x` or of all the others.
    return unbroadcast(dx.expand_like(x), x)
