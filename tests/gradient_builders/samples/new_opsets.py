import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, Stored, floats, positive


def new(opset, op_type, *inputs, order=1, **options):
    """The runtime does not load the newest opset, which onnx.reference then runs."""
    options.setdefault("reference", opset > 28)
    return Sample(op_type, *inputs, opset=opset, order=order, **options)


Q, K, V = floats(2, 2, 2, 2), floats(2, 1, 3, 2), floats(2, 1, 3, 2, salt=1)
FLAT = floats(1, 2, 8), floats(1, 2, 4), floats(1, 2, 2)
PAST = floats(2, 1, 1, 2), floats(2, 1, 1, 2, salt=1)
BLIND_ROW = np.array([[True, False, True], [False, False, False]])
ANGLES = floats(3, 2), floats(3, 2, salt=1)
IDS = np.array([[2, 0]])
ZEROS = np.array([[1.5, 0, -0.5, 2], [0, 0.7, 0, -1]], np.float32)

SAMPLES = [
    new(23, "Attention", Q, K, V, order=2),
    new(23, "Attention", *FLAT, q_num_heads=4, kv_num_heads=2, is_causal=1, scale=0.4),
    new(23, "Attention", Q, K, V, BLIND_ROW, order=2),
    new(23, "Attention", Q, K, V, Stored(np.where(BLIND_ROW, 0.5, -np.inf).astype(np.float32))),
    new(23, "Attention", Q, K, V, floats(2, 4), *PAST, is_causal=1, softcap=1.5, outputs=4),
    *(
        new(23, "Attention", Q, K, V, floats(2, 3), softcap=2.0, qk_matmul_output_mode=m, outputs=4)
        for m in (1, 2, 3)
    ),
    new(24, "Attention", Q, K, V, None, None, None, np.array([1, 3]), is_causal=1),
    new(24, "Attention", Q, K, V, floats(2, 2), reference=True),
    new(25, "Attention", Q, K, V, left_window_size=0, right_window_size=1, reference=True),
    new(23, "RotaryEmbedding", floats(1, 2, 2, 4), *ANGLES, IDS, order=2),
    new(23, "RotaryEmbedding", floats(1, 1, 2, 6), *ANGLES, IDS, rotary_embedding_dim=4),
    new(
        23,
        "RotaryEmbedding",
        *(floats(1, 2, 8), floats(1, 2, 2), floats(1, 2, 2, salt=1)),
        num_heads=2,
        interleaved=1,
    ),
    new(23, "RMSNormalization", floats(2, 3), floats(3), order=2),
    new(23, "RMSNormalization", floats(2, 2, 3), floats(2, 3), axis=1, epsilon=0.5),
    new(24, "Swish", floats(2, 3), alpha=1.5),
    new(24, "TensorScatter", floats(2, 3, 2), floats(2, 2, 2), [1, 0]),
    new(24, "TensorScatter", floats(2, 3), floats(2, 2), [2, 4], axis=1, mode="circular"),
    new(26, "CumProd", ZEROS, -1, order=2),
    new(26, "CumProd", floats(3, 2), np.array(0), exclusive=1, reverse=1),
    new(
        27,
        "CausalConvWithState",
        floats(1, 2, 3),
        Fixed(floats(2, 1, 2)),
        floats(2),
        floats(1, 2, 1),
        activation="silu",
        outputs=2,
        reference=True,
    ),
    new(
        27,
        "LinearAttention",
        *(floats(1, 2, 2, salt=i) / 2 for i in range(3)),
        None,
        -positive(1, 2, 1),
        positive(1, 2, 1) / 3,
        q_num_heads=1,
        kv_num_heads=1,
        outputs=2,
        reference=True,
    ),
    new(28, "SwiGLU", floats(2, 3), floats(2, 3, salt=1), reference=True),
    new(28, "Mod", floats(4), np.array([0.7, -0.7, 1.1, -1.1], np.float32)),
    new(28, "SpaceToDepth", floats(1, 2, 2, 4), blocksize=2, mode="CRD"),
    new(29, "GeGLU", floats(2, 3), floats(2, 3, salt=1)),
    new(29, "Expm1", floats(2, 3, low=-1.2, high=1.2), order=2),
    new(29, "Log1p", floats(2, 3, low=-0.7, high=1.0), order=2),
    new(29, "LogCumSumExp", floats(2, 3), axis=1),
    new(29, "GroupedMatMul", floats(2, 3), floats(2, 3, 2), np.array([[1], [1]]), floats(2, 2)),
    new(29, "Gemm", floats(2, 3, 2), floats(3, 2), floats(2), transA=1, alpha=0.5, beta=2.0),
    new(29, "GatherND", floats(2, 3), np.array([[1], [1]], np.int32)),
    new(
        29,
        "ScatterND",
        floats(2, 3),
        np.array([[1], [1]], np.int32),
        floats(2, 3, salt=1),
        reduction="mean",
    ),
    new(29, "ScatterElements", floats(3), [1, 1, 0], positive(3), reduction="mean"),
    new(29, "MeanVarianceNormalization", floats(2, 3), axes=[1], epsilon=0.5),
]
