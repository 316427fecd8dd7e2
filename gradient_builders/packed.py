"""The weights of a MatMulNBits, which hold several elements in each byte."""

import math
from dataclasses import asdict, dataclass

from gradient_builders.core import DataType, Node, Tensor, composite, constant, op
from gradient_builders.core.registry import unknown_option
from gradient_builders.formulas import biased

MOST_UNPACKED = 1 << 23
"""How many elements of a weight exist as floats at a time."""


@dataclass(frozen=True)
class Packing:
    """A matrix of `N` rows, whose `K` columns come in blocks with a scale and a zero point each."""

    K: int
    N: int
    block_size: int
    bits: int
    accuracy_level: int = 0  # what the file asks of the runtime's kernel

    @staticmethod
    def of(node: Node) -> "Packing | None":
        """None for an empty weight, and for options such as a layout for one device's kernel."""
        if unknown_option(node) or 0 in node.input(1).shape:
            return None
        bits = node.attrs.get("bits", 4)
        k, n, block_size = (node.attrs[name] for name in ("K", "N", "block_size"))
        return Packing(k, n, block_size, bits, node.attrs.get("accuracy_level", 0))

    def product(
        self,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        groups: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        at_once: bool = False,
    ) -> Tensor:
        """What MatMulNBits computes, as matmuls with some rows of the weight each."""
        pieces = 1 if at_once else math.ceil(self.N * self.K / MOST_UNPACKED)
        count = math.ceil(self.N / pieces)
        spans = [(start, min(start + count, self.N)) for start in range(0, self.N, count)]
        parts = [x @ self.rows(*span, packed, scales, zeros, groups).mT for span in spans]
        return biased(op.Concat(*parts, axis=-1) if len(parts) > 1 else parts[0], bias)

    def rows(
        self,
        start: int,
        stop: int,
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        groups: Tensor | None,
    ) -> Tensor:
        blocks, count = math.ceil(self.K / self.block_size), stop - start

        def own(x: Tensor) -> Tensor:
            return x.reshape([self.N, -1]).slice(0, start, stop)

        def levels(x: Tensor, length: int) -> Tensor:
            x = own(x)
            if self.bits < 8:
                parts = [_bits(x, low, self.bits).unsqueeze(2) for low in range(0, 8, self.bits)]
                x = op.Concat(*parts, axis=2).reshape([count, -1])
            return x.slice(1, 0, length).cast(scales.dtype)

        def spread(per_block: Tensor) -> Tensor:
            if groups is None:
                return per_block.unsqueeze(2)
            return op.Gather(per_block, groups.slice(0, 0, self.K), axis=1)

        def unpack(scales: Tensor, packed: Tensor, zeros: Tensor | None = None) -> list[Tensor]:
            if zeros is None:
                centre = constant(2 ** (self.bits - 1), scales.dtype)
            else:
                centre = spread(own(zeros) if zeros.is_float else levels(zeros, blocks))
            if groups is not None:
                return [(levels(packed, self.K) - centre) * spread(own(scales))]
            whole = levels(packed, blocks * self.block_size).reshape([count, blocks, -1])
            weights = (whole - centre) * spread(own(scales))
            return [weights.reshape([count, -1]).slice(1, 0, self.K)]

        inputs = [scales, packed] if zeros is None else [scales, packed, zeros]
        if groups is not None:
            return unpack(*inputs)[0]
        return composite("Unpack", unpack, *inputs, start=start, stop=stop, **asdict(self))[0]


def _bits(x: Tensor, low: int, count: int) -> Tensor:
    shifted = op.BitShift(x, constant(low, DataType.UINT8), direction="RIGHT") if low else x
    return shifted if low + count == 8 else op.BitwiseAnd(shifted, 2**count - 1)
