"""Reading the equation of an Einsum."""

from collections.abc import Sequence
from string import ascii_letters


def sides(equation: str) -> tuple[str, str]:
    """What stands before the arrow, and what stands or is implied after it."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = "".join(c for c in sorted(left) if c.isalpha() and left.count(c) == 1)
        result = "..." * ("..." in left) + once
    return left, result


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The operands' and the result's labels, with letters of their own for the ellipsis."""
    left, result = sides(equation)
    spare = "".join(c for c in ascii_letters if c not in left)
    terms = left.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    batch = spare[: max(widths)]
    pairs = zip(terms, widths, strict=True)
    terms = [term.replace("...", batch[len(batch) - width :]) for term, width in pairs]
    return terms, result.replace("...", batch)
