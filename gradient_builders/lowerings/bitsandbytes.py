"""A matmul with a weight in bitsandbytes' 4-bit types, as in transformers.js's bnb4 files."""

from typing import Literal

import numpy as np

from gradient_builders.core import DataType, NodeContext, Tensor, constant, lowering, op
from gradient_builders.core.schemas import MICROSOFT

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# The quantiles of a normal distribution, from the QLoRA paper.
_NF4_BELOW = [1, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.09105004, 0]
_NF4_ABOVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_CODES = np.r_[_FP4, -_FP4], np.r_[np.negative(_NF4_BELOW), _NF4_ABOVE]


@lowering("MatMulBnb4", domain=MICROSOFT)
def bnb4_matmul(
    ctx: NodeContext,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: Literal[1] = 1,  # with 0, the CPU's kernel departs from the operator's description
    training_mode: Literal[0, 1] = 0,  # only whether the runtime may keep the unpacked weight
) -> Tensor:
    """A byte holds two codes, the high bits first. Blocks run on from row to row."""
    codes = _CODES[quant_type]
    pairs = constant(np.stack([codes.repeat(16), np.tile(codes, 16)], axis=1), x.dtype)
    levels = op.Gather(pairs, packed.cast(DataType.INT32)).reshape([-1])
    if rest := -(N * K + N * K % 2) % block_size:
        levels = op.Pad(levels, [0, rest])
    blocks = levels.reshape([-1, block_size]) * scales.reshape([-1, 1])
    weight = blocks.reshape([-1]).slice(0, 0, N * K).reshape([N, K])
    return x @ weight.mT
