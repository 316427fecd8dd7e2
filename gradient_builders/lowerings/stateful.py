"""The layers of LFM2 and Qwen3.5 that hand a state from call to call, and their gates.

ONNX took the convolution and the attention from the runtime, which has more options for them.
All compute in at least float32.
"""

from typing import Literal

from gradient_builders.core import NodeContext, Size, Tensor, full, lowering, op, scalar
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.formulas import softplus, widened
from gradient_builders.lowerings.new_opsets import rms_normalization
from gradient_builders.rules.linear_attention import linear_attention

_UPDATE_RULES = "linear", "gated", "delta", "gated_delta"


@lowering("CausalConvWithState")
@lowering("CausalConvWithState", domain=MICROSOFT)
def causal_convolution(
    ctx: NodeContext,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: Literal[0, 1] = 0,
    ndim: Literal[1] = 1,
    state_window: int = 0,
) -> tuple[Tensor, Tensor] | None:
    """Depthwise. The state is the last inputs, as far back as the next call reaches."""
    _refuse_window(ctx, state_window)
    channels, taps = weight.size(0), weight.size(2)
    if ndim != 1 or x.rank != 3 or not isinstance(channels, int) or not isinstance(taps, int):
        return None
    # All but the Conv has its channels last, so that the model's own transposes cancel.
    time, reach = 1 if channels_last else 2, (taps - 1) * dilation
    x = x.moveaxis(time, 1)
    past = (
        full([x.size(0), reach, channels], 0, x.dtype) if past is None else past.moveaxis(time, 1)
    )
    seen = op.Concat(past, x, axis=1)
    inputs = (None if t is None else widened(t) for t in (seen.mT, weight, bias))
    y = _activated(op.Conv(*inputs, group=channels, dilations=[dilation]).mT, activation)
    present = seen.slice(1, x.size(1)).assume(past.shape)
    return y.cast(x.dtype).assume(x.shape).moveaxis(1, time), present.moveaxis(1, time)


@lowering("LinearAttention")
@lowering("LinearAttention", domain=MICROSOFT)
def packed_linear_attention(
    ctx: NodeContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # only a hint
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    """There is a state for each head of the values. Queries and keys may have fewer heads."""
    _refuse_window(ctx, state_window)
    if update_rule not in _UPDATE_RULES:
        raise OrtgradError(f"{ctx.node} has an unknown update_rule, {quoted(update_rule)}.")
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    if (is_gated and decay is None) or (is_delta and beta is None):
        raise OrtgradError(f"{ctx.node} lacks the decay or beta that {quoted(update_rule)} takes.")
    (batch, length, _), dtype, heads = q.sizes, q.dtype, max(q_num_heads, kv_num_heads)
    key_size, value_size = q.size(2) // q_num_heads, v.size(2) // kv_num_heads

    def by_head(x: Tensor, size: Size) -> Tensor:
        return _repeated(widened(x).reshape([batch, length, x.size(2) // size, size]), 2, heads)

    q, k, v = by_head(q, key_size), by_head(k, key_size), by_head(v, value_size)
    if past is None:
        past = full([batch, kv_num_heads, key_size, value_size], 0, dtype)
    if decay is None or not is_gated:
        decay = full([batch, length, kv_num_heads], 0, dtype)
    y, state = linear_attention(
        q,
        k,
        v,
        _repeated(widened(past).reshape([batch, kv_num_heads, key_size, value_size]), 1, heads),
        by_head(decay, decay.size(2) // kv_num_heads),
        by_head(beta, 1) if beta is not None and is_delta else None,
    )
    if scale != 1:
        y = y * scale if scale else y / op.Sqrt(scalar(key_size, y.dtype))
    if heads > kv_num_heads:
        state = state.slice(1, step=heads // kv_num_heads)
    return y.reshape([batch, length, heads * value_size]).cast(dtype), state.cast(past.dtype)


@lowering("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    ctx: NodeContext, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    decay = (scale * softplus(widened(a) + bias)).cast(a.dtype).assume(a.spec.shape)
    return decay, None if b is None else op.Sigmoid(b)


@lowering("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_normalization(
    ctx: NodeContext,
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Tensor:
    """Each head is normalised alone, and is as wide as `scale`."""
    sizes = [*x.sizes[:-1], x.size(-1) // scale.size(0), scale.size(0)]
    heads, gate = (widened(t).reshape(sizes) for t in (x, gate))
    y = rms_normalization(ctx, heads, widened(scale), epsilon=epsilon)
    return (y * _activated(gate, activation)).reshape_like(x).cast(x.dtype)


@lowering("GatedAdd", domain=MICROSOFT)
def gated_add(ctx: NodeContext, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return (x + y * gate).assume(x.spec.shape)


def _activated(x: Tensor, activation: str) -> Tensor:
    match activation:
        case "none":
            return x
        case "sigmoid":
            return op.Sigmoid(x)
        case "silu" | "swish":
            return x * op.Sigmoid(x)
    raise OrtgradError(f"Unknown activation {quoted(activation)}. Export the model with SiLU.")


def _repeated(x: Tensor, axis: int, heads: int) -> Tensor:
    """With each head along `axis` repeated for the group of `heads` that shares it."""
    if x.shape[axis] == heads:
        return x
    before, own, after = x.sizes[:axis], x.size(axis), x.sizes[axis + 1 :]
    groups = op.Expand(x.unsqueeze(axis + 1), [*before, own, heads // own, *after])
    return groups.reshape([*before, heads, *after])


def _refuse_window(ctx: NodeContext, state_window: int) -> None:
    if state_window:
        raise OrtgradError(
            f"{ctx.node} keeps the states of its last {state_window} tokens, for speculative "
            "decoding. Build the model without state_window."
        )
