"""ONNX Runtime's own attention operators, as its CPU kernels compute them."""

from dataclasses import dataclass
from typing import Literal

from gradient_builders.core import (
    END,
    DataType,
    NodeContext,
    Size,
    Tensor,
    arange,
    composite,
    constant,
    full,
    lowering,
    op,
    scalar,
    vector,
)
from gradient_builders.core.options import UnknownOption, setting
from gradient_builders.core.registry import invoke
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.formulas import biased, masked_softmax, shared_among
from gradient_builders.lowerings.attention import (
    appended,
    as_bias,
    capped,
    distances,
    merge_heads,
    per_row,
    positions,
    rotated,
    similarities,
    split_heads,
)
from gradient_builders.lowerings.new_opsets import rms_normalization


@lowering("Attention", domain=MICROSOFT)
def projected_attention(
    ctx: NodeContext,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] | None,
    scale: float | None,
    mask_filter_value: float | None,
    unidirectional: Literal[0, 1] | None,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    """A projection, then MultiHeadAttention, which reads its attributes from this node."""
    if mask is not None and mask.rank > 3:
        raise UnknownOption("a mask with four axes")
    widths = qkv_hidden_sizes or [weights.size(1) // 3] * 3
    q, k, v = op.Split(biased(x @ weights, bias), widths, axis=2, outputs=3)
    past_key, past_value = (None if past is None else op.Gather(past, i) for i in (0, 1))
    inputs = q, k, v, None, mask, score_bias, past_key, past_value
    y, k, v = invoke(multi_head_attention, ctx, inputs)
    return y, op.Concat(k.unsqueeze(0), v.unsqueeze(0), axis=0)


@lowering("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    ctx: NodeContext,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    scale: float | None,
    mask_filter_value: float = -10000.0,
    unidirectional: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    if k is None or v is None:  # only the GPU kernels take them
        raise UnknownOption("the packed keys and values")
    width = q.size(2)
    bounds = [(0, width), (width, 2 * width), (2 * width, END)]
    q, k, v = (
        x  # keys and values that come in heads have had their bias
        if x.rank == 4
        else split_heads(x if bias is None else x + bias.slice(0, *part), num_heads)
        for x, part in zip((q, k, v), bounds, strict=True)
    )
    k, v = appended(past_key, k), appended(past_value, v)
    scores = biased(similarities(q, k, scale), score_bias)
    if mask is not None:
        scores = scores + as_bias(_unpadded(mask, k), q.dtype, mask_filter_value)
    if unidirectional:
        behind = distances(q, k, 0 if past_key is None else past_key.size(2))
        is_last = (positions(q) + 1).equal(q.size(2)).unsqueeze(1)  # which sees every key
        scores = scores + as_bias((behind >= 0) | is_last, q.dtype)
    return merge_heads(op.Softmax(scores) @ v), k, v


def _unpadded(mask: Tensor, k: Tensor) -> Tensor:
    """Which keys count, by a mask of them, or by each row's end and then perhaps each start."""
    if mask.rank > 1:
        return (mask > 0).unsqueeze(range(1, 5 - mask.rank))
    batch = k.size(0)
    has_starts = scalar(mask.size(0)).equal(scalar(2 * batch))
    starts = per_row(mask.slice(0, -batch)) * has_starts.cast(DataType.INT64)
    return (positions(k) >= starts) & (positions(k) < per_row(mask.slice(0, 0, batch)))


@lowering("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    ctx: NodeContext,
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:
    width = 2 * cos.size(1)
    if scale != 1:
        raise UnknownOption(setting("scale", scale))
    if isinstance(width, int) and rotary_embedding_dim not in (0, width):
        raise UnknownOption(f"rotary_embedding_dim={rotary_embedding_dim} with tables for {width}")
    if is_flat := x.rank == 3:
        x = split_heads(x, num_heads if rotary_embedding_dim else x.size(2) // width)
    if ids.rank < 2:  # the position of the first token
        ids = (positions(x) + ids).unsqueeze(0)
    y = rotated(x, op.Gather(cos, ids), op.Gather(sin, ids), interleaved)
    return merge_heads(y) if is_flat else y


@lowering("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    ctx: NodeContext,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: Literal[0, 1] = 0,
    rotary_interleaved: Literal[0, 1] = 0,
    smooth_softmax: Literal[-1, 0, 1] = 0,
    causal: Literal[0, 1] = 1,
    sliding_window_cache: Literal[0, 1] = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
) -> tuple[Tensor, ...]:
    def in_heads(x: Tensor, heads: int) -> Tensor:
        return x.reshape([*x.sizes[:2], heads, x.size(2) // heads])

    def normalized(x: Tensor, weight: Tensor | None, epsilon: float | None) -> Tensor:
        if weight is None:
            return x
        return rms_normalization(ctx, x, weight, epsilon=epsilon or qk_norm_epsilon)

    heads = [num_heads, kv_num_heads, kv_num_heads]
    if k is None or v is None:
        q, k, v = op.Split(in_heads(q, sum(heads)), heads, axis=2, outputs=3)
    else:
        q, k, v = map(in_heads, (q, k, v), heads)
    q, k = normalized(q, q_norm, q_norm_epsilon), normalized(k, k_norm, k_norm_epsilon)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    lengths, longest = per_row(last_positions) + 1, longest.cast(DataType.INT64).reshape([1])
    # A first prompt may be padded on the right.
    offset = _unless_empty(past_key, op.Max(lengths - q.size(2), 0), constant([[[[0]]]]))

    if do_rotary:
        if ids is None:
            ids = positions(q) + offset.reshape([-1, 1])
        else:  # a first prompt counts on from the very first id
            ids = op.Where(longest.equal(q.size(2)), positions(q) + op.GatherND(ids, [0, 0]), ids)
        angles = op.Gather(cos, ids), op.Gather(sin, ids)
        q, k = (rotated(x, *angles, rotary_interleaved) for x in (q, k))
    cache = _Cache(offset, lengths, longest, local_window_size if sliding_window_cache else None)
    (k, present_key), (v, present_value) = cache.updated(past_key, k), cache.updated(past_value, v)

    behind, allowed = distances(q, k, offset), positions(k) < lengths
    if causal:
        allowed = allowed & (behind >= 0)
    if local_window_size >= 0:
        allowed = allowed & (behind < local_window_size)
    scores = biased(capped(similarities(q, k, scale), softcap), score_bias)
    mask = as_bias(allowed, q.dtype)
    if sinks is None and smooth_softmax != 1:
        # The window of a padding token may hold no key.
        weights = (
            masked_softmax(scores, mask) if local_window_size >= 0 else op.Softmax(scores + mask)
        )
    else:
        sink = constant(0, q.dtype) if sinks is None else sinks.reshape([-1, 1, 1])
        column = op.Expand(sink, [*q.sizes[:3], 1])
        weights = op.Softmax(op.Concat(scores + mask, column, axis=3)).slice(3, 0, -1)
    return merge_heads(weights @ shared_among(v, q)), present_key, present_value


def _unless_empty(past: Tensor | None, usual: Tensor, simpler: Tensor) -> Tensor:
    """`usual`, marked as being just `simpler` if `past` turns out to be empty, as in training."""
    if past is None:
        return simpler
    return composite("UnlessEmpty", lambda y, *_: [op.Identity(y)], usual, past, simpler)[0]


@dataclass(frozen=True)
class _Cache:
    """The layout of GroupQueryAttention's KV cache.

    Attributes:
        offset, lengths: How many tokens each row has before this step, and after it.
        window: That of a cache which evicts older tokens, and holds the rest from its start.
    """

    offset: Tensor
    lengths: Tensor
    longest: Tensor
    window: int | None

    def updated(self, past: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        """The entries at every position so far, and the next cache."""
        if past is None:
            return x, x
        batch, heads, length, size = x.sizes
        entries = op.Concat(past, x, full([batch, heads, 1, size], 0, x.dtype), axis=2)

        def span(start: Size, count: Tensor) -> Tensor:
            """Zeros follow the last token. An evicted one is masked, so any entry stands for it."""
            position = arange(count).unsqueeze(1) + start
            old = op.Max(position - self._evicted(past, self.offset), 0)
            new = past.size(2) + op.Min(position - self.offset, length)
            source = op.Where(position < self.offset, old, new)
            return op.GatherElements(
                entries, op.Expand(source, [batch, heads, count, size]), axis=2
            )

        if self.window is None:
            present = span(0, op.Max(self.longest, past.size(2)))
            return _unless_empty(past, present.slice(2, 0, self.longest), x), present
        capacity = op.Max(op.Min(self.longest, self.window), past.size(2))
        present = span(self._evicted(past, self.lengths), capacity)
        return _unless_empty(past, span(0, self.longest), x), present

    def _evicted(self, past: Tensor, tokens: Tensor) -> Size:
        """A full cache drops as many tokens at once as still leaves the window whole.

        The runtime refuses a cache that is shorter than the window. Here it grows to that length.
        """
        if self.window is None:
            return 0
        capacity = op.Max(vector([past.size(2)]), self.window)
        at_once = capacity - self.window + 1
        return op.Div(op.Max(tokens - capacity, 0) + at_once - 1, at_once) * at_once
