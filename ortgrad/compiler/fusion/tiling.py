"""How much of a loop nest one CUDA thread takes at once. cuda/loops.h describes the division."""

import math
from dataclasses import dataclass
from typing import Self

from gradient_builders.core import dims
from ortgrad.compiler.fusion.nest import Nest
from ortgrad.compiler.kernels import Arguments

_WARP, _THREADS, _MOST_THREADS = 32, 256, 512  # as in cuda/loops.c and cuda/loops.h
_VECTOR_BYTES, _WIDEST = 16, 8
_REGISTERS = 96  # for a thread's elements, out of the 128 that so many threads can have
_BYTES_IN_FLIGHT = 64  # for each thread; with fewer, it is memory's latency that limits a loop


@dataclass(frozen=True)
class Tiling:
    """Of the wide kernel. The narrow one takes single elements, and serves every other case.

    Attributes:
        width: How many neighbouring columns a thread has.
        depth: How many turns a thread loads before it computes the first.
        lanes: For rows that are reduced, how many threads hold one in their registers. It is 0
            for rows of open or great length, which are read again in each pass.
        keeps_columns: Whether a thread reads some vectors only once, for all its rows.
    """

    width: int
    depth: int
    lanes: int
    keeps_columns: bool

    @classmethod
    def of(cls, nest: Nest) -> Self:
        outer = len(nest.shape) - nest.row_rank
        sizes, has_rows = dims.static(nest.shape[outer:]), any(n != 1 for n in nest.shape[:outer])
        length = math.prod(sizes) if sizes is not None else 0
        width = math.gcd(_width(nest, length), length)
        columns = [x for x in nest.inputs if nest.step(x)]
        loaded = [x for x in columns if not (has_rows and nest.is_same_in_all_rows(x))]
        keeps_columns = len(loaded) < len(columns)
        if nest.group.row_rank:
            return cls(width, 1, _lanes(length // width), keeps_columns)
        turn_bytes = width * sum(x.dtype.itemsize for x in loaded)
        return cls(width, 2 if 2 * turn_bytes <= _BYTES_IN_FLIGHT else 1, 0, keeps_columns)

    def arguments(self) -> Arguments:
        return {"width": self.width, "lanes": self.lanes, "keeps_columns": self.keeps_columns}


def _width(nest: Nest, length: int) -> int:
    vectors = [x for x in nest.operands if nest.step(x)]
    width = _VECTOR_BYTES // min((int(x.dtype.itemsize) for x in vectors if x.is_float), default=4)
    if nest.group.row_rank and length > width * _THREADS:
        width = _WIDEST
    held = sum(x in nest.inputs or x.node in nest.group.sums for x in vectors)
    while width > 1 and held * width > _REGISTERS:
        width //= 2
    return width


def _lanes(vectors: int) -> int:
    """Part of a warp, or whole warps."""
    if not 0 < vectors <= _MOST_THREADS:
        return 0
    return 1 << (vectors - 1).bit_length() if vectors < _WARP else -(-vectors // _WARP) * _WARP
