"""The runtime's operators for LFM2, Qwen3.5 and Qwen3-VL."""

import numpy as np

from tests.gradient_builders.sample import Fixed, Stored, floats, positive
from tests.gradient_builders.samples.fused import fused, small


def convolution(x, *extras, taps=3, **options):
    return fused("CausalConvWithState", x, Fixed(floats(2, 1, taps)), *extras, outputs=2, **options)


def attention(rule, heads=(1, 1, 1), length=3, decays=1, betas=None, has_state=True, **options):
    """`heads` are those of the queries, the keys and the values."""
    q, k, v = (small(1, length, 2 * n, salt=i) * 0.7 for i, n in enumerate(heads))
    return fused(
        "LinearAttention",
        q,
        k,
        v,
        small(1, heads[2], 2, 2) if has_state else None,
        -positive(1, length, heads[2] * decays) / 4 if "gated" in rule else None,
        positive(1, length, betas or heads[2], salt=1) / 3 if "delta" in rule else None,
        q_num_heads=heads[0],
        kv_num_heads=heads[2],
        update_rule=rule,
        outputs=2,
        **options,
    )


def rotary(x, sections, **options):
    tables = (Stored(small(5, sum(sections), salt=i)) for i in range(2))
    ids = np.array([[[0, 1]], [[3, 2]], [[4, 0]]])
    return fused("MRotaryEmbedding", x, ids, *tables, mrope_section=sections, **options)


QKV = (1, 2), (1, 2), (2, 3)  # heads, and their size
GATES = floats(1, 2, 2), floats(2), -positive(2)

SAMPLES = [
    convolution(floats(2, 2, 3), floats(2), floats(2, 2, 2), activation="silu"),
    convolution(floats(1, 2, 1), taps=4),
    convolution(floats(1, 3, 2), None, floats(1, 4, 2), channels_last=1, dilation=2),
    attention("gated_delta", (1, 1, 2), scale=1.0),
    attention("gated_delta", decays=2),
    attention("delta", (2, 1, 2), betas=1, has_state=False),
    attention("gated", (2, 1, 1), scale=0.5),
    attention("linear", length=1),
    fused(
        "GatedDeltaNet",
        *(small(1, 2, heads, size, salt=i) for i, (heads, size) in enumerate(QKV)),
        None,
        GATES[0],
        floats(1, 2, 2, salt=1),
        small(1, 2, 3, 2),
        small(2),
        GATES[1],
        gate_activation="qwen",
        beta_activation="sigmoid",
        qk_l2_norm=1,
        outputs=2,
    ),
    fused("LinearAttentionGate", *GATES, floats(1, 2, 2, salt=1), outputs=2),
    fused("GatedRMSNorm", floats(1, 2, 4), floats(2), floats(1, 2, 4, salt=1), epsilon=0.1),
    fused("GatedRMSNorm", floats(2, 3), floats(3), floats(2, 3, salt=1), activation="sigmoid"),
    fused("GatedAdd", floats(2, 3), floats(2, 3, salt=1), floats(2, 1)),
    rotary(floats(1, 2, 12), [2, 2, 1], mrope_layout=1, num_heads=1, rotary_embedding_dim=10),
    rotary(floats(1, 2, 2, 8), [1, 2, 1], interleaved=1, scale=0.5),
]
