"""The rotary embedding of Qwen's vision-language models, whose positions are time, row, column."""

from typing import Literal

import numpy as np

from gradient_builders.core import NodeContext, Tensor, lowering, op
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.lowerings.attention import merge_heads, rotated, split_heads


@lowering("MRotaryEmbedding", domain=MICROSOFT)
def multi_axis_rotary_embedding(
    ctx: NodeContext,
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: Literal[0, 1] = 0,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:
    """Each pair of features turns by the position on one axis of `ids` [3, batch, length]."""
    pairs = sum(mrope_section)
    if mrope_layout:  # the axes take turns, and time has what the others leave
        axes = [i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(pairs)]
    else:
        axes = [axis for axis, count in enumerate(mrope_section) for _ in range(count)]
    if is_flat := x.rank == 3:
        x = split_heads(x, num_heads if rotary_embedding_dim else x.size(2) // (2 * pairs))
    chosen = np.equal.outer(range(3), axes)[:, None, None] * scale
    cos, sin = ((op.Gather(table, ids) * chosen).sum(0) for table in (cos, sin))
    y = rotated(x, cos, sin, interleaved)
    return merge_heads(y) if is_flat else y
