"""Arithmetic on sizes that are ints where they are fixed, and otherwise tensors of shape [1]."""

import math
from collections.abc import Sequence

from gradient_builders.core.ops import op
from gradient_builders.core.tensor import Size, Tensor


def at_least(size: Size, other: int) -> Size:
    return max(size, other) if isinstance(size, int) else op.Max(size, other)


def fixed(size: Size, otherwise: int) -> int:
    return size if isinstance(size, int) else otherwise


def product(sizes: Sequence[Size]) -> Size:
    total: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Tensor):
            total = size if total == 1 else total * size
    return total
