import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, Stored, floats


def fused(op_type, *inputs, order=1, **options):
    return Sample(op_type, *inputs, domain="com.microsoft", order=order, **options)


def ints(*values):
    return np.array(values, np.int32)


def small(*shape, salt=0):
    return floats(*shape, low=-1, high=1, salt=salt)


def attention(*extras, width=12, **options):
    return fused(
        "Attention", small(2, 3, 2), small(2, width), small(width), *extras, num_heads=2, **options
    )


def bnb4(x, **options):
    """Every code is among the 35, which leave the last block and the last byte part empty."""
    packed, scales = Stored(np.arange(18, dtype=np.uint8) * 15), Stored(floats(3))
    return fused("MatMulBnb4", x, packed, scales, K=5, N=7, block_size=16, **options)


def grouped(length, past, last_positions, *extras, packed=False, **options):
    """The kernel wants heads of a multiple of 8 features, and of 16 to rotate them."""
    size = 16 if options.get("do_rotary") else 8
    batch = len(last_positions)
    qkv = [small(batch, length, n * size, salt=i) for i, n in enumerate((2, 1, 1))]
    cache = [small(batch, 1, past, size, salt=i) if past else None for i in range(2)]
    return fused(
        "GroupQueryAttention",
        *([np.concatenate(qkv, 2), None, None] if packed else qkv),
        *cache,
        ints(*last_positions),
        np.array(max(last_positions) + 1, np.int32),
        *extras,
        num_heads=2,
        kv_num_heads=1,
        outputs=3,
        **options,
    )


X, SKIP, ROW = floats(2, 2, 3), floats(1, 2, 3), [floats(3, salt=i) for i in range(3)]
QKV = small(2, 2, 4), small(2, 3, 4), small(2, 3, 2)
HEADS = small(2, 2, 3, 2), small(2, 2, 3, 2, salt=1)
MASK = ints([1, 0, 1], [1, 1, 0])
ANGLES = floats(4, 2), floats(4, 2, salt=1)
TABLES = Stored(small(5, 8)), Stored(small(5, 8, salt=1))
EMBEDDINGS = floats(4, 3), floats(3, 3)
IDS = ints([3, 0], [3, 1])
WITH_SUM = """g () => (float[?, ?, ?] y, float[?, ?, ?] total) {{
    y, mean, deviation, total = com.microsoft.{}<epsilon = 0.1>(x, skip, scale, {}bias) }}"""
SUMMANDS = {"x": X, "skip": floats(2, 2, 3, salt=1), "scale": ROW[0], "bias": ROW[1]}

SAMPLES = [
    fused("Gelu", X),
    fused("BiasGelu", X, ROW[0]),
    fused("FastGelu", X, ROW[0]),
    fused("QuickGelu", X),
    fused("QuickGelu", X, alpha=1.0),
    Sample("SimplifiedLayerNormalization", X, ROW[0], opset=14, order=1, epsilon=0.1),
    Sample("SimplifiedLayerNormalization", X, floats(2, 3), opset=22, order=1, axis=1),
    fused("SkipLayerNormalization", X, SKIP, ROW[0]),
    fused("SkipSimplifiedLayerNormalization", X, SKIP, ROW[0]),
    Sample.text(
        "Skip", WITH_SUM.format("SkipLayerNormalization", "shift, "), shift=ROW[2], **SUMMANDS
    ),
    Sample.text(
        "Skip", WITH_SUM.format("SkipSimplifiedLayerNormalization", ""), order=1, **SUMMANDS
    ),
    fused("EmbedLayerNormalization", IDS, None, *EMBEDDINGS, None, *ROW[:2], outputs=2),
    fused(
        "EmbedLayerNormalization",
        *(IDS, IDS % 2, *EMBEDDINGS, floats(2, 3), *ROW[:2], ints([1, 0], [1, 1]), ints([2, 0])),
        epsilon=0.1,
        outputs=3,
    ),
    fused("FusedMatMul", floats(2, 3, 2), floats(2, 3), transA=1, transB=1, alpha=0.5),
    fused("FusedMatMul", floats(3, 2, 4), floats(2, 2, 4), transBatchA=1, transBatchB=1, transB=1),
    fused("FusedGemm", floats(2, 3), floats(2, 3, salt=1), floats(2), transB=1, activation="Tanh"),
    fused("FusedGemm", floats(2, 3), floats(3, 2), activation="LeakyRelu", activation_alpha=0.3),
    fused(
        "FusedConv",
        *(small(1, 2, 2, 3), Fixed(small(2, 2, 2, 2)), small(2), small(1, 2, 1, 2)),
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
    ),
    fused(
        "FusedConv",
        *(floats(1, 1, 2, 3), Fixed(floats(1, 1, 1, 1) + 1)),
        pads=[0, 1, 0, 0],
        activation="Clip",
        activation_params=[-0.5, 0.6],
    ),
    bnb4(floats(2, 5), quant_type=0),
    bnb4(floats(2, 5), quant_type=1),
    attention(order=2),
    attention(MASK, width=10, qkv_hidden_sizes=[4, 4, 2], mask_filter_value=-2.0, scale=0.3),
    attention(ints(2, 3), None, small(1, 2, 3, 3)),
    attention(ints(3, 2, 1, 0)),
    attention(np.stack([np.tri(3, dtype=np.int32), np.eye(3, dtype=np.int32)])),
    attention(None, small(2, 2, 2, 1, 2), unidirectional=1, outputs=2),
    fused("MultiHeadAttention", *QKV, small(10), MASK, small(2, 1, 2, 3), num_heads=2),
    fused("MultiHeadAttention", *QKV, None, ints(2, 3), num_heads=2, unidirectional=1),
    fused("MultiHeadAttention", QKV[0], *HEADS, small(12), num_heads=2),
    fused("MultiHeadAttention", small(2, 1, 4), *QKV[1:], num_heads=2, unidirectional=1),
    fused(
        "MultiHeadAttention",
        *(small(2, 2, 4, salt=i) for i in range(3)),
        *(None, None, None, *HEADS),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    fused("RotaryEmbedding", floats(1, 2, 8), np.array([[3, 1]]), *ANGLES, interleaved=1),
    fused("RotaryEmbedding", floats(2, 1, 2, 4), np.array([1]), *ANGLES),
    fused(
        "RotaryEmbedding",
        floats(1, 2, 12),
        np.array([1]),
        *ANGLES,
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    grouped(3, 0, [2, 1], softcap=1.5),
    grouped(1, 4, [2, 1], packed=True, smooth_softmax=1, scale=0.5),
    grouped(2, 2, [3], local_window_size=2),
    grouped(3, 0, [2, 0], local_window_size=2),
    grouped(2, 0, [1], causal=0),
    grouped(2, 1, [2], *TABLES, do_rotary=1),
    grouped(2, 1, [2], *TABLES, np.array([[3, 1]]), do_rotary=1),
    grouped(2, 0, [1], *TABLES, np.array([[3, 1]]), do_rotary=1, rotary_interleaved=1),
    grouped(2, 1, [2], None, None, None, small(1, 2, 2, 3), small(2), softcap=1.5),
]
