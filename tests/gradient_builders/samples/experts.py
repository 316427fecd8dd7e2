import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, Stored, floats, positive

# Three experts, of which the second gets no token.
LOGITS = np.array([[0.9, -2.0, 0.2], [-0.3, -1.8, 0.6], [0.1, -1.5, 0.8]], np.float32)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}


def small(*shape, salt=0):
    return Fixed(floats(*shape, low=-1, high=1, salt=salt))


def moe(x, *, gated=False, bias=True, **options):
    rows = 4 if gated else 2
    biases = (small(3, rows, salt=1), small(3, 3)) if bias else (None, None)
    inputs = small(3, rows, 3), biases[0], small(3, 3, 2), biases[1]
    return Sample("MoE", x, LOGITS, *inputs, domain="com.microsoft", **{"k": 2} | options)


def qmoe(bits, block, *, zeros=False, router_weights=None, **options):
    def codes(*shape):
        return Stored(np.random.default_rng(shape).integers(0, 256, shape, np.uint8))

    def projection(rows):
        blocks = [32 // block] if block else []
        scales = Stored(positive(3, rows, *blocks) / 2 ** (bits + 2))
        points = codes(3, rows, -(-blocks[0] * bits // 8)) if block else codes(3, rows * bits // 8)
        return (codes(3, rows, 4 * bits), scales, Stored(floats(3, rows))), points

    (up, up_zeros), (down, down_zeros) = projection(64), projection(32)
    more = [up_zeros, down_zeros] if zeros else [None, None]
    inputs = floats(3, 32), LOGITS, *up, *down, None, None, None, *more, None, router_weights
    options = SWIGLU | {"expert_weight_bits": bits} | options
    options |= {"block_size": block} if block else {}
    return Sample("QMoE", *inputs, domain="com.microsoft", k=2, order=1, **options)


X = floats(3, 3)
SAMPLES = [
    moe(
        X[None],
        gated=True,
        activation_alpha=1.702,
        activation_beta=1.0,
        swiglu_limit=0.7,
        order=1,
        **SWIGLU,
    ),
    moe(X, bias=False, activation_type="gelu", k=1),
    qmoe(4, 16, zeros=True, router_weights=positive(3, 3)),
]
