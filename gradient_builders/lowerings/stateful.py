"""The layers of LFM2 and Qwen3.5 that hand a state from call to call, and their gates.

ONNX took the convolution and the attention from the runtime, which has more options for them.
All compute in at least float32.
"""

from typing import Literal, get_args

from gradient_builders.core import NodeContext, Size, Tensor, full, lowering, op, scalar
from gradient_builders.core.options import UnknownOption, setting
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.formulas import biased, softplus, widened
from gradient_builders.lowerings.new_opsets import rms_normalization
from gradient_builders.rules.linear_attention import linear_attention

_UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]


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
    state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    """Depthwise. The state is the last inputs, as far back as the next call reaches."""
    channels, taps = weight.size(0), weight.size(2)
    if x.rank != 3 or not isinstance(channels, int) or not isinstance(taps, int):
        raise UnknownOption("several axes of channels, or a filter of open size")
    # All but the Conv has its channels last, so that the model's own transposes cancel.
    time, reach = 1 if channels_last else 2, (taps - 1) * dilation
    x = x.moveaxis(time, 1)
    zeros = full([x.size(0), reach, channels], 0, x.dtype)
    past = zeros if past is None else past.moveaxis(time, 1)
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
    update_rule: _UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # only a hint
    state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    """Each token's heads lie side by side."""
    batch, length, _ = q.sizes
    key_size, value_size = q.size(2) // q_num_heads, v.size(2) // kv_num_heads

    def by_head(x: Tensor, size: Size) -> Tensor:
        return x.reshape([batch, length, x.size(2) // size, size])

    y, state = _attention(
        by_head(q, key_size),
        by_head(k, key_size),
        by_head(v, value_size),
        past,
        None if decay is None else by_head(decay, decay.size(2) // kv_num_heads),
        None if beta is None else by_head(beta, 1),
        heads=max(q_num_heads, kv_num_heads),
        update_rule=update_rule,
        scale=scale,
    )
    y = y.reshape([batch, length, y.size(2) * value_size]).cast(q.dtype)
    if q_num_heads > kv_num_heads:
        state = state.slice(1, step=q_num_heads // kv_num_heads)
    return y, state.cast(q.dtype if past is None else past.dtype)


@lowering("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    ctx: NodeContext,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cu_seqlens: None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    past: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    update_rule: _UpdateRule = "gated_delta",
    scale: float = 0.0,
    gate_activation: Literal["none", "softplus", "qwen"] = "none",
    beta_activation: Literal["none", "sigmoid"] = "none",
    qk_l2_norm: int = 0,
    chunk_size: int = 64,  # only a hint
) -> tuple[Tensor, Tensor]:
    """LinearAttention with Qwen3.5's gates and norms inside, and with its state transposed."""
    if k is None or v is None or q.rank != 4 or (decay is not None and decay.rank != 3):
        raise UnknownOption("packed inputs, or a decay for each feature")
    dtype, q, k = q.dtype, widened(q), widened(k)
    if qk_l2_norm:
        q, k = (x / op.Sqrt((x * x).sum(3, keepdims=True) + 1e-12) for x in (q, k))
    if decay is not None and a_log is not None and gate_activation != "none":
        decay = -op.Exp(a_log) * softplus(biased(widened(decay), dt_bias))
    y, state = _attention(
        q,
        k,
        v,
        None if past is None else past.mT,
        None if decay is None else decay.unsqueeze(3),
        None if beta is None else _activated(widened(beta), beta_activation).unsqueeze(3),
        heads=v.size(2),
        update_rule=update_rule,
        scale=scale,
    )
    return y.cast(dtype), state.mT


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    *,
    heads: Size,
    update_rule: _UpdateRule,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """`linear_attention`, where an input with fewer heads shares each among a group of `heads`."""
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    lacks_input = (is_gated and decay is None) or (is_delta and beta is None)
    if lacks_input or update_rule not in get_args(_UpdateRule):
        raise UnknownOption(f"{setting('update_rule', update_rule)} with these inputs")
    batch, length, _, key_size = q.sizes
    if past is None:
        past = full([batch, heads, key_size, v.size(3)], 0, q.dtype)
    if decay is None or not is_gated:
        decay = full([batch, length, heads, 1], 0, q.dtype)
    q, k, v, decay = (_repeated(widened(x), 2, heads) for x in (q, k, v, decay))
    beta = _repeated(widened(beta), 2, heads) if beta is not None and is_delta else None
    past = _repeated(widened(past), 1, heads).checked([batch, heads, key_size, v.size(3)])
    y, state = linear_attention(q, k, v, past, decay, beta)
    if scale != 1:
        y = y * scale if scale else y / op.Sqrt(scalar(key_size, y.dtype))
    return y, state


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
    raise UnknownOption(setting("activation", activation))


def _repeated(x: Tensor, axis: int, heads: Size) -> Tensor:
    """With each head along `axis` repeated for the group of `heads` that shares it."""
    if x.shape[axis] == heads:
        return x
    before, own, after = x.sizes[:axis], x.size(axis), x.sizes[axis + 1 :]
    groups = op.Expand(x.unsqueeze(axis + 1), [*before, own, heads // own, *after])
    return groups.reshape([*before, heads, *after])
