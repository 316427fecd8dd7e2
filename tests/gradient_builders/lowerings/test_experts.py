"""Every option of MoE and QMoE, against all experts computed densely in NumPy.

Where the runtime has a CPU kernel for a node, that vouches for the dense formula too.
"""

import math

import ml_dtypes
import numpy as np
import pytest

import ortgrad
from tests.compiler.native import functions_run, watching
from tests.gradient_builders.sample import Fixed, Sample, Stored
from tests.oldest import needs_empty_kernels
from tests.oracle import ON_OLDEST_RUNTIME, assert_close, session

EXPERTS, TOKENS, HIDDEN, INNER = 5, 9, 128, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def normal(*shape, salt=0):
    return np.random.default_rng([*shape, salt]).standard_normal(shape).astype(np.float32)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape, np.uint8)


def softmax(x):
    exp = np.exp(x - x.max(-1, keepdims=True))
    return exp / exp.sum(-1, keepdims=True)


def shares_of(logits, separate, options):
    """[tokens, experts], with zeros for the experts that a token does not visit."""
    rank = np.argsort(np.argsort(-logits, 1), 1)
    if options.get("use_sparse_mixer"):
        shares = 0
        for i in (0, 1):
            top = logits[rank == i][:, None]
            is_near = ((top - logits) / np.maximum(abs(logits), top) <= 0.02) & (rank >= i)
            shares += softmax(np.where(is_near, logits, -np.inf)) * (rank == i)
        return shares
    shares = (softmax(logits) if separate is None else separate) * (rank < options["k"])
    normalize = options.get("normalize_routing_weights")
    return shares / shares.sum(1, keepdims=True) if normalize else shares


def activated(g, up, options):
    kind, limit = options["activation_type"], options.get("swiglu_limit", np.inf)
    if up is None and kind.endswith("glu"):
        is_split = options["swiglu_fusion"] == 2
        g, up = np.split(g, 2, -1) if is_split else (g[..., ::2], g[..., 1::2])
    if kind == "swiglu":
        g = g if options.get("swiglu_limit_after_activation") else np.minimum(g, limit)
        swish = np.minimum(g / (1 + np.exp(-options.get("activation_alpha", 1) * g)), limit)
        return swish * (np.clip(up, -limit, limit) + options.get("activation_beta", 0))
    gelu = g / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))
    relu, silu = np.maximum(g, 0), g / (1 + np.exp(-g))
    table = {"identity": g, "relu": relu, "relu2": relu**2, "silu": silu}
    return table.get(kind, gelu) * (1 if up is None else up)


def dense(x, logits, layers, separate, options):
    def linear(x, weights, bias):
        return x @ weights.swapaxes(1, 2) + bias[:, None]

    up = linear(x, *layers[2]) if len(layers) > 2 else None
    results = linear(activated(linear(x, *layers[0]), up, options), *layers[1])
    return np.einsum("te,eth->th", shares_of(logits, separate, options), results)


def assert_matches(sample, expected, *, tolerance=2e-4, runtime=False, dtype=np.float32):
    """`expected(feed)` is the output in float64, whose slopes are taken along random directions."""
    model, feed = sample.model(dtype=dtype), sample.feed(dtype)
    wide = {name: x.astype(float) for name, x in feed.items()}
    y = expected(wide)
    seed = normal(*y.shape, salt=7).astype(dtype)
    if runtime and not ON_OLDEST_RUNTIME:
        assert_close(session(model)(feed)["out0"], y, tolerance)
    slopes = {}
    for name, x in wide.items():
        step = normal(*x.shape, salt=8) * 1e-7
        ahead, behind = (expected(wide | {name: x + way * step}) for way in (1, -1))
        slopes[name] = step, ((ahead - behind) * seed).sum() / 2
    for kernels in ("native", "portable"):
        function = ortgrad.Function(model, list(feed), kernels=kernels, device="cpu", threads=2)
        outputs, backward = function.vjp(feed)
        assert_close(outputs["out0"], y, tolerance, kernels)
        for name, gradient in backward({"out0": seed}).items():
            step, slope = slopes[name]
            terms = gradient.astype(float) * step
            assert abs(terms.sum() - slope) <= 4 * tolerance * np.linalg.norm(terms), name
        if not ON_OLDEST_RUNTIME:  # with no gradient, the runtime's kernel may run
            assert_close(function(feed)["out0"], y, tolerance, kernels)


def routed(tokens=TOKENS, hidden=HIDDEN):
    """Of the last two experts, one gets a single token and the other none."""
    logits = normal(tokens, EXPERTS) - np.float32([0, 0, 0, 6, 9])
    logits[:1, 3] += 12
    return normal(tokens, hidden), logits


def float_case(options, *, fc3=False, tokens=TOKENS, hidden=11, inner=7, logits=None):
    options = {"k": 2} | options
    fused = options["activation_type"].endswith("glu") and not fc3
    sizes = [(inner * (1 + fused), hidden), (hidden, inner), (inner, hidden)][: 2 + fc3]
    weights = [
        Fixed(w)
        for i, (n, k) in enumerate(sizes)
        for w in (normal(EXPERTS, n, k, salt=i) / k**0.5, normal(EXPERTS, n, salt=i))
    ]

    def expected(feed):
        x, logits, *rest = feed.values()
        return dense(x, logits, list(zip(rest[::2], rest[1::2], strict=True)), None, options)

    x, usual = routed(tokens, hidden)
    inputs = x, usual if logits is None else logits, *weights
    return Sample("MoE", *inputs, domain="com.microsoft", **options), expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fc3", "runtime"),
    [
        ({"activation_type": "relu", "k": 5}, False, True),
        ({"activation_type": "identity", "k": 1}, False, True),
        ({"activation_type": "relu2"}, False, False),
        ({"activation_type": "silu", "normalize_routing_weights": 1}, True, False),
        ({"activation_type": "geglu", "swiglu_fusion": 2}, False, False),
        ({"activation_type": "swiglu", "swiglu_limit": 0.8, "activation_beta": 1.0}, True, False),
        (SWIGLU | {"swiglu_limit": 0.8, "swiglu_limit_after_activation": 1}, False, False),
    ],
)
def test_activations(options, fc3, runtime):
    assert_matches(*float_case(options, fc3=fc3), runtime=runtime)


def test_sparse_mixer():
    logits = 5 + normal(TOKENS, EXPERTS) / 10  # some are within 2 % of each other
    options = {"activation_type": "silu", "use_sparse_mixer": 1}
    assert_matches(*float_case(options, fc3=True, logits=logits))


@pytest.mark.slow
def test_sizes_beyond_the_kernels_blocks():
    with watching() as nodes:
        assert_matches(*float_case(SWIGLU, tokens=1100, hidden=523, inner=9), runtime=True)
    assert functions_run(nodes) >= {"grouped_matmul", "grouped_outer"}


def packed(codes, bits):
    """Along the last axis, lowest bits first."""
    digits = np.unpackbits(codes[..., None], -1, bits, "little")
    return np.packbits(digits.reshape(*codes.shape[:-1], -1), -1, "little")


def spread(per_block, size, length, axis=-1):
    return np.repeat(per_block.astype(float), size, axis).take(range(length), axis)


def as_integers(bits, block=0, zeros=False, layout=packed):
    def quantized(n, k):
        size, codes = block or k, integers(2**bits, EXPERTS, n, k)
        shape = (EXPERTS, n, math.ceil(k / size))
        scales = (normal(*shape) / 2**bits / 4).astype(np.float16).astype(np.float32)
        points = integers(2**bits, *shape) if zeros else np.full(shape, 2 ** (bits - 1), np.uint8)
        matrices = (codes - spread(points, size, k)) * spread(scales, size, k)
        scales, points = (x if block else x[..., 0] for x in (scales, points))
        return matrices, layout(codes, bits), scales, packed(points, bits) if zeros else None, None

    return quantized


def as_fp4(size, scale_type, by_rows=False):
    def quantized(n, k):
        codes, factors = integers(16, EXPERTS, n, k), abs(normal(EXPERTS)) / 4
        scales = np.exp2(normal(EXPERTS, n, k // size) / 2 - 3).astype(scale_type)
        matrices = FP4[codes] * spread(scales, size, k) * factors[:, None, None]
        stored = packed(codes if by_rows else codes.swapaxes(1, 2), 4).reshape(EXPERTS, k, -1)
        return matrices, stored, scales, None, factors

    return quantized


def as_fp8(size):
    def quantized(n, k):
        levels = normal(EXPERTS, n, k).astype(ml_dtypes.float8_e4m3fn)
        if not size:
            factors = abs(normal(EXPERTS)) / 8
            return levels.astype(float) * factors[:, None, None], levels, None, None, factors
        scales = normal(EXPERTS, math.ceil(n / size), math.ceil(k / size)) / 8
        return levels * spread(spread(scales, size, k), size, n, 1), levels, scales, None, None

    return quantized


def quantized_case(up, down=None, *, separate=False, hidden=HIDDEN, inner=INNER, **options):
    options = SWIGLU | {"k": 2} | options
    fc1, fc2 = up(2 * inner, hidden), (down or up)(hidden, inner)
    biases = normal(EXPERTS, 2 * inner), normal(EXPERTS, hidden)
    stored1, stored2 = ([None if x is None else Stored(x) for x in fc[1:]] for fc in (fc1, fc2))
    mixing = abs(normal(TOKENS, EXPERTS, salt=1)) if separate else None
    inputs = [*routed(hidden=hidden), *stored1[:2], biases[0], *stored2[:2], biases[1]]
    inputs += [None, None, None, stored1[2], stored2[2], None, mixing, stored1[3], stored2[3]]

    def expected(feed):
        layers = [(fc1[0], feed["in4"]), (fc2[0], feed["in7"])]
        return dense(feed["in0"], feed["in1"], layers, feed.get("in14"), options)

    return Sample("QMoE", *inputs, domain="com.microsoft", **options), expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "more"),
    [
        (4, 32, True, {"hidden": 544, "inner": 288}),
        (8, 0, False, {"separate": True, "normalize_routing_weights": 0}),
        (2, 16, True, {}),
        (4, 0, True, {}),
        (4, 32, False, {"inner": 40}),
    ],
)
def test_integers(bits, block, zeros, more):
    options = more | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    assert_matches(*quantized_case(as_integers(bits, block, zeros), **options), runtime=True)


@pytest.mark.slow
def test_three_bits_beside_eight():
    options = {"expert_weight_bits": 3, "fc2_expert_weight_bits": 8, "weights_prepacked": 0}
    case = quantized_case(as_integers(3, 32), as_integers(8, 32), block_size=32, **options)
    assert_matches(*case)


@pytest.mark.slow
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="its onnx does not know these types")
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (as_fp4(32, ml_dtypes.float8_e8m0fnu), {"quant_type": "fp4"}),
        (as_fp4(16, ml_dtypes.float8_e4m3fn), {"quant_type": "nvfp4"}),
        (
            as_fp4(16, ml_dtypes.float8_e4m3fn, True),
            {"quant_type": "nvfp4", "weights_prepacked": 1},
        ),
        (as_fp8(48), {"quant_type": "fp8", "block_size": 48}),
        (as_fp8(0), {"quant_type": "fp8"}),
    ],
)
def test_small_floats(stored, options):
    assert_matches(*quantized_case(stored, **options))


@pytest.mark.slow
@pytest.mark.skipif(ON_OLDEST_RUNTIME, reason="onnxruntime-genai needs a later runtime")
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_that_the_builder_prepacks_for_cuda(bits):
    from onnxruntime_genai.models.quantization import cuda_quantizer as quantizer

    def layout(codes, bits):
        _, n, k = codes.shape
        pack = quantizer._pack_weights_for_cuda_mixed_gemm
        experts = [pack(expert, n, k, bits) for expert in packed(codes, bits)]
        return np.stack(experts).view(np.uint8).reshape(EXPERTS, k, -1)

    stored = as_integers(bits, 64, layout=layout)
    case = quantized_case(stored, expert_weight_bits=bits, block_size=64)
    assert_matches(*case, tolerance=5e-3, dtype=np.float16)


def test_an_unknown_prepacked_layout_is_refused():
    stored = as_integers(4, 32, layout=lambda codes, bits: packed(codes.swapaxes(1, 2), bits))
    sample, _ = quantized_case(stored, inner=32, block_size=32)
    with pytest.raises(ortgrad.OrtgradError, match="qmoe_weights_prepacked=0"):
        ortgrad.gradient_graph(sample.model(dtype=np.float16), wrt="in0")


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"activation_type": "mish"}, 'activation_type="mish"'),
        ({"quant_type": "wfp4afp8"}, 'quant_type="wfp4afp8"'),
        ({"capacity": 3}, "capacity=3"),
        ({"k": 6}, "k=6 with 5 experts"),
        ({"expert_weight_bits": 8}, "have the shapes"),
    ],
)
def test_what_cannot_be_computed_is_named(option, named):
    sample, _ = quantized_case(as_integers(4), **option)
    with pytest.raises(ortgrad.OrtgradError, match=named):
        ortgrad.gradient_graph(sample.model(), wrt="in0")


@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_no_tokens(kernels):
    needs_empty_kernels()
    sample, _ = float_case(SWIGLU, tokens=0)
    feed = sample.feed()
    function = ortgrad.Function(sample.model(dynamic=True), list(feed), kernels=kernels)
    outputs, backward = function.vjp(feed)
    for name, gradient in backward(outputs).items():
        np.testing.assert_array_equal(gradient, np.zeros_like(feed[name]), strict=True)


def test_the_graph_does_not_grow_with_the_experts():
    def nodes(count):
        weights = (Fixed(normal(count, *size)) for size in ((8, 4), (4, 4)))
        inputs = normal(3, 4), normal(3, count), next(weights), None, next(weights)
        model = Sample("MoE", *inputs, domain="com.microsoft", k=2, **SWIGLU).model(dynamic=True)
        return len(ortgrad.gradient_graph(model, wrt="in*").model.graph.node)

    assert nodes(400) < nodes(4) + 10  # a long sum is split


@pytest.mark.slow
def test_scales_can_be_differentiated():
    """Each of the last layer's scales multiplies one column of one expert's results."""
    sample, expected = quantized_case(as_integers(4))
    feed, model, seed = sample.feed(), sample.model(), normal(TOKENS, HIDDEN, salt=7)
    feed["in7"] = 0 * feed["in7"]
    gradient = ortgrad.Function(model, "in6").vjp(feed)[1]({"out0": seed})["in6"]
    scales = as_integers(4)(HIDDEN, INNER)[2]
    assert_close((gradient * scales).sum(0), (expected(feed) * seed).sum(0), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"recompute": "auto"}])
def test_a_step_moves_float_experts_by_their_gradient(options):
    sample, expected = float_case(SWIGLU, hidden=48, inner=40)
    feed, target = sample.feed(), normal(TOKENS, 48, salt=9)
    weights = {name: x for name, x in feed.items() if name not in ("in0", "in1")}
    inputs = feed["in0"], feed["in1"], *map(Stored, weights.values())
    model = Sample("MoE", *inputs, domain="com.microsoft", k=2, **SWIGLU).model()
    with ortgrad.Trainer(model, "mse", ortgrad.optim.SGD(1.0), device="cpu", **options) as trainer:
        trainer.step({"in0": feed["in0"], "in1": feed["in1"], "target": target})
        moves = {name: weights[name] - x for name, x in dict(trainer.parameters).items()}
    assert moves.keys() == weights.keys()
    for name, move in moves.items():
        ends = (
            expected(feed | {name: feed[name] + way * move.astype(float)}) for way in (1e-4, -1e-4)
        )
        ahead, behind = (np.mean((y - target) ** 2) for y in ends)
        tolerance = 2e-2 if "precision" in options else 1e-3
        np.testing.assert_allclose((move**2).sum(), (ahead - behind) / 2e-4, tolerance)
        assert not move[-1].any()
