"""The quantized weights of a QMoE, and how one expert's matrix is unpacked."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradient_builders.core import DataType, Tensor, constant, op
from gradient_builders.formulas import widened
from gradient_builders.packed import Packing

CUTLASS_TILE = 64
"""How many columns of a row lie together in CUTLASS's order."""

Order = Literal["rows", "columns", "cutlass"]


@dataclass(frozen=True)
class ExpertPacking:
    """Each expert's matrix of `N` rows and `K` columns is (level - zero point) × scale.

    Attributes:
        block: The rows and the columns that share a scale.
        order: That of the codes: by rows, by columns, or as CUTLASS's kernels for Ampere read them.
        level_type: The type of float whose bits the codes are. Without it, they are integers.
        scale_type: Likewise for the scales, if they are given as bytes.
    """

    N: int
    K: int
    bits: int
    block: tuple[int, int]
    order: Order = "rows"
    level_type: DataType | None = None
    scale_type: DataType | None = None

    @property
    def as_matmul_nbits(self) -> Packing | None:
        """The same, if an expert is stored as the weight of a MatMulNBits is."""
        rows, columns = self.block
        is_plain = self.order == "rows" and not self.level_type and not 8 % self.bits
        fits = is_plain and rows == 1 and not self.K % columns
        return Packing(self.K, self.N, columns, self.bits) if fits else None

    def matrix(
        self, packed: Tensor, scales: Tensor | None, zeros: Tensor | None, factor: Tensor | None
    ) -> Tensor:
        """In float32, from one expert's part of each tensor. `factor` scales the whole matrix."""
        if scales is not None:
            scales = _decoded(scales, 8, self.scale_type) if self.scale_type else widened(scales)
            # With one block in a row, QMoE packs the zero points of several rows in a byte.
            if (plain := self.as_matmul_nbits) and (zeros is None or zeros.rank == 2):
                return plain.rows(0, self.N, packed, scales, zeros, None)
        rows, columns = self.block
        blocks = math.ceil(self.K / columns)
        levels = self._levels(packed)
        if blocks * columns > self.K:
            levels = op.Pad(levels, [0, 0, 0, blocks * columns - self.K])
        levels = levels.reshape([self.N, blocks, columns])
        if zeros is not None:
            count = blocks if zeros.rank == 2 else self.N
            centres = _decoded(zeros, self.bits).slice(-1, 0, count).reshape([self.N, blocks, 1])
            levels = levels - centres
        elif not self.level_type:
            levels = levels - 2 ** (self.bits - 1)
        if scales is not None:
            scales = scales.reshape([-1, blocks, 1])
            levels = levels * (op.Gather(scales, np.arange(self.N) // rows) if rows > 1 else scales)
        weights = levels.reshape([self.N, -1]).slice(1, 0, self.K)
        return weights if factor is None else weights * factor

    def _levels(self, packed: Tensor) -> Tensor:
        """As [N, K]."""
        if self.order == "rows":
            rows = packed.reshape([self.N, -1])
            return _decoded(rows, self.bits, self.level_type).slice(1, 0, self.K)
        levels = _decoded(packed, self.bits, self.level_type)
        if self.order == "columns":
            return levels.reshape([self.K, self.N]).mT
        # The tiles of `n` rows take turns, and each 8n levels of a tile are transposed.
        n = 16 // self.bits
        tiles = levels.reshape([self.N // n, self.K // CUTLASS_TILE, n, -1, 8, n])
        return tiles.transpose(0, 2, 1, 3, 5, 4).reshape([self.N, self.K])


def _decoded(packed: Tensor, bits: int, dtype: DataType | None = None) -> Tensor:
    """The integers, or the floats of `dtype`, in the bytes along the last axis, lowest bits first.

    Each byte is looked up in a table. CUDA has no BitShift, and few small floats have a Cast.
    """
    *leading, length = packed.sizes
    width = math.gcd(bits, 8)
    codes = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, width, dtype=np.uint8)
    codes &= 2**width - 1
    table = (codes.view(dtype.numpy()) if dtype else codes).astype(np.float32)
    values = op.Gather(constant(table), packed.cast(DataType.INT32)).reshape([*leading, -1])
    if width == bits:
        return values
    count = length * 8 // bits  # these straddle bytes, and are put together bit by bit
    digits = values.slice(-1, 0, count * bits).reshape([*leading, count, bits])
    return (digits * [2.0**i for i in range(bits)]).sum(-1)
