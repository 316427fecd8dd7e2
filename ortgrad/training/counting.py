"""Counting elements where the data is."""

import math
from collections.abc import Sequence

from gradient_builders.core import DataType, Size, Tensor, constant, full, op


def count(sizes: Sequence[Size], dtype: DataType) -> Tensor:
    """The product of `sizes`, as a float scalar.

    Shapes live on the host, so a Cast of one would copy it to the device in every step.
    """
    total = constant(math.prod(n for n in sizes if isinstance(n, int)), dtype)
    for size in sizes:
        if isinstance(size, Tensor):
            total = total * full(size, 1, dtype).sum()
    return total


def count_elements(x: Tensor) -> Tensor:
    return count(x.sizes, x.dtype) if x.has_rank else full(op.Shape(x), 1, x.dtype).sum()
