"""ONNX's Attention and RotaryEmbedding, from pieces that the runtime's own forms share.

Queries, keys and values are [batch, heads, length, size] here.
"""

import math

from gradient_builders.core import (
    DataType,
    NodeContext,
    Size,
    Tensor,
    arange,
    constant,
    lowering,
    op,
    scalar,
)
from gradient_builders.formulas import masked_softmax, shared_among


def split_heads(x: Tensor, heads: Size) -> Tensor:
    batch, length, width = x.sizes
    return x.reshape([batch, length, heads, width // heads]).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.sizes
    return x.swapaxes(1, 2).reshape([batch, length, heads * size])


def appended(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else op.Concat(past, x, axis=2)


def similarities(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    size = q.size(3)
    if not scale and isinstance(size, Tensor):
        return (q / op.Sqrt(scalar(size, q.dtype))) @ shared_among(k, q).mT
    return (q * (scale or size**-0.5)) @ shared_among(k, q).mT


def capped(scores: Tensor, softcap: float) -> Tensor:
    return op.Tanh(scores / softcap) * softcap if softcap else scores


def positions(x: Tensor) -> Tensor:
    return arange(x.size(2))


def distances(q: Tensor, k: Tensor, offset: Size) -> Tensor:
    """How far each key lies behind each query, when the first query is at `offset`."""
    return positions(q).unsqueeze(1) + offset - positions(k)


def per_row(x: Tensor) -> Tensor:
    """One integer for each row of the batch, shaped to broadcast over scores."""
    return x.cast(DataType.INT64).reshape([-1, 1, 1, 1])


def as_bias(allowed: Tensor, dtype: DataType, penalty: float = -math.inf) -> Tensor:
    return op.Where(allowed, constant(0, dtype), penalty)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of `x`'s first features by angles of shape [batch, length, pairs]."""
    cos, sin, pairs = cos.unsqueeze(1), sin.unsqueeze(1), cos.size(2)
    if interleaved:
        real, imaginary = x.slice(3, 0, 2 * pairs, 2), x.slice(3, 1, 2 * pairs, 2)
    else:
        real, imaginary = x.slice(3, 0, pairs), x.slice(3, pairs, 2 * pairs)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        woven = op.Concat(*(part.unsqueeze(4) for part in parts), axis=4)
        parts = [woven.reshape([*x.sizes[:3], 2 * pairs])]
    if not isinstance(pairs, int) or x.shape[3] != 2 * pairs:
        parts.append(x.slice(3, 2 * pairs))
    return op.Concat(*parts, axis=3).assume(x.shape)


@lowering("RotaryEmbedding")
def rotary_embedding(
    ctx: NodeContext,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int,
    num_heads: int,
) -> Tensor:
    if ids is not None:
        cos, sin = op.Gather(cos, ids), op.Gather(sin, ids)
    if x.rank == 4:
        return rotated(x, cos, sin, interleaved)
    return merge_heads(rotated(split_heads(x, num_heads), cos, sin, interleaved))


@lowering("Attention")
def attention(
    ctx: NodeContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    qk_matmul_output_mode: int,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    if is_flat := q.rank == 3:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v = appended(past_key, k), appended(past_value, v)

    biases = [] if mask is None else [_mask_bias(mask, k, may_be_short=ctx.node.version > 23)]
    offset = 0 if past_key is None else past_key.size(2)
    if lengths is not None:
        offset = per_row(lengths) - q.size(2)
        biases.append(as_bias(positions(k) < per_row(lengths), q.dtype))
    behind = distances(q, k, offset)
    if left_window_size >= 0:
        biases.append(as_bias(behind <= left_window_size, q.dtype))
    may_hide_every_key = bool(biases)
    if is_causal or right_window_size >= 0:
        biases.append(as_bias(behind >= (0 if is_causal else -right_window_size), q.dtype))

    raw = similarities(q, k, scale)
    scores, precision = capped(raw, softcap), DataType(softmax_precision or q.dtype)
    biased = scores + (bias := sum(biases[1:], biases[0])) if biases else scores
    if may_hide_every_key:
        weights = masked_softmax(scores.cast(precision), bias.cast(precision)).cast(q.dtype)
    else:
        weights = op.Softmax(biased.cast(precision)).cast(q.dtype)
    y = weights @ shared_among(v, q).cast(q.dtype)
    shown = (raw, scores, biased, weights)[qk_matmul_output_mode]
    return merge_heads(y) if is_flat else y, k, v, shown


def _mask_bias(mask: Tensor, k: Tensor, *, may_be_short: bool) -> Tensor:
    bias = as_bias(mask, k.dtype) if mask.dtype == DataType.BOOL else mask.cast(k.dtype)
    if not may_be_short or bias.shape[-1] == k.shape[2]:
        return bias
    pads = [*[0] * (2 * bias.rank - 1), k.size(2) - bias.size(-1)]
    return op.Pad(bias, pads, -math.inf).assume((*bias.shape[:-1], k.shape[2]))
