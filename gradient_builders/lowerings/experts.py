"""MoE and QMoE: route the tokens, sort them by expert, and multiply each expert's rows."""

import math
from collections.abc import Callable
from typing import Literal

from gradient_builders.core import DataType, NodeContext, Tensor, arange, lowering, op
from gradient_builders.core.options import UnknownOption
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.errors import quoted
from gradient_builders.experts import GATED, experts_of
from gradient_builders.formulas import widened
from gradient_builders.rules.grouped_matmul import Linears, grouped_matmul

Activation = Literal["identity", "relu", "relu2", "silu", "gelu", "swiglu", "geglu"]
Bits = Literal[2, 3, 4, 8]

_INPUTS = {"MoE": 8, "QMoE": 17}  # QMoE's later ones quantize the activations
_ROUTER_WEIGHTS = 14  # among the inputs of QMoE
_JITTER = 0.01  # SparseMixer's, which the runtime fixes
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": op.Relu,
    "relu2": lambda x: op.Relu(x) * x,
    "silu": lambda x: x * op.Sigmoid(x),
    "gelu": lambda x: op.Gelu(x, approximate="tanh"),
    "geglu": lambda x: op.Gelu(x, approximate="tanh"),
}


@lowering("MoE", "QMoE", domain=MICROSOFT)
def mixture_of_experts(
    ctx: NodeContext,
    x: Tensor,
    logits: Tensor,
    *_: Tensor | None,
    k: int = 1,
    normalize_routing_weights: Literal[0, 1] = 0,
    use_sparse_mixer: Literal[0, 1] = 0,
    activation_type: Activation = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Literal[0, 1] = 0,
    accuracy_level: int = 0,  # the least that is asked for
    # `experts_of` reads these.
    quant_type: Literal["int", "fp4", "nvfp4", "fp8"] | None,
    block_size: int | None,
    weights_prepacked: Literal[-1, 0, 1] | None,
    expert_weight_bits: Bits | None,
    fc1_expert_weight_bits: Bits | None,
    fc2_expert_weight_bits: Bits | None,
    fc3_expert_weight_bits: Bits | None,
) -> Tensor:
    node, experts = ctx.node, experts_of(ctx.node)
    if k not in ((2,) if use_sparse_mixer else range(1, experts.count + 1)):
        mixer = " and use_sparse_mixer=1" * use_sparse_mixer
        raise UnknownOption(f"k={k} with {experts.count} experts{mixer}")
    if len(node.inputs) > _INPUTS[node.op_type]:
        raise UnknownOption(f"input {len(node.inputs) - 1} ({quoted(ctx.inputs[-1].name)})")

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        limit = swiglu_limit if math.isfinite(swiglu_limit) else None
        before, after = (None, limit) if swiglu_limit_after_activation else (limit, None)
        gate, up = gate.clip(max=before), up if limit is None else up.clip(-limit, limit)
        swish = gate * op.Sigmoid(gate if activation_alpha == 1 else gate * activation_alpha)
        return swish.clip(max=after) * (up + activation_beta if activation_beta else up)

    logits = widened(logits).reshape([-1, experts.count])
    if use_sparse_mixer:
        chosen, shares = _sparse_mixer(logits)
    else:
        separate = ctx.optional(_ROUTER_WEIGHTS)
        # QMoE in float32 is for the CPU, whose kernel normalises a softmax even if not asked to.
        always = node.op_type == "QMoE" and x.dtype == DataType.FLOAT and separate is None
        chosen, shares = _top_k(logits, separate, k, always or bool(normalize_routing_weights))

    # A row is one token's visit to one expert.
    visits = chosen.flatten()
    order = _argsort(visits)
    offsets = (visits < arange(experts.count + 1).unsqueeze(1)).sum(1)
    rows = op.Gather(x.reshape([logits.size(0), experts.hidden_size]), order // k)

    def project(rows: Tensor, layers: Linears) -> Tensor:
        return widened(grouped_matmul(rows.cast(x.dtype), offsets, layers))

    gate = project(rows, experts.fc1)
    up = project(rows, experts.fc3) if experts.fc3 else None
    if up is None and activation_type in GATED:
        gate, up = _halves(gate, is_interleaved=swiglu_fusion != 2)
    if activation_type == "swiglu" and up is not None:
        hidden = swiglu(gate, up)
    else:
        hidden = _ACTIVATIONS[activation_type](gate)
        hidden = hidden if up is None else hidden * up
    results = op.Gather(project(hidden, experts.fc2), _argsort(order).reshape([logits.size(0), k]))
    return (results * shares.unsqueeze(2)).sum(1).cast(x.dtype).reshape_like(x)


def _top_k(
    logits: Tensor, separate: Tensor | None, k: int, normalize: bool
) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares of its result, both [tokens, k]."""
    chosen = op.TopK(logits, [k], outputs=2)[1]
    if separate is not None:
        shares = op.GatherElements(widened(separate), chosen, axis=1)
        total = shares.sum(1, keepdims=True)
        return chosen, shares / op.Where(total.equal(0), 1, total) if normalize else shares
    if normalize:
        return chosen, op.Softmax(op.GatherElements(logits, chosen, axis=1))
    return chosen, op.GatherElements(op.Softmax(logits), chosen, axis=1)


def _sparse_mixer(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Phi-3.5-MoE's top two. Each one's share is a softmax over the logits just below its own."""
    best, chosen = op.TopK(logits, [2], outputs=2)
    best, scores = best.unsqueeze(2), logits.unsqueeze(1)  # [tokens, choice, expert]
    is_far = best - scores > 2 * _JITTER * op.Max(abs(scores), best)
    is_first = chosen.slice(1, 0, 1).unsqueeze(2).equal(arange(logits.size(1)))
    is_taken = is_first & (arange(2).unsqueeze(1) > 0)
    shares = op.Softmax(op.Where(is_far | is_taken, -math.inf, scores))
    return chosen, op.GatherElements(shares, chosen.unsqueeze(2), axis=2).squeeze(2)


def _argsort(x: Tensor) -> Tensor:
    return op.TopK(x, [x.size(0)], largest=0, outputs=2)[1].assume(x.shape)


def _halves(x: Tensor, *, is_interleaved: bool) -> tuple[Tensor, Tensor]:
    """The gate and the linear part of a fused projection."""
    rows, half = x.size(0), x.size(1) // 2
    pairs, axis = (x.reshape([rows, half, 2]), 2) if is_interleaved else (x, 1)
    gate, up = op.Split(pairs, axis=axis, num_outputs=2, outputs=2)
    return gate.reshape([rows, half]), up.reshape([rows, half])
