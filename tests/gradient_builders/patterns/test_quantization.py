"""Straight-through gradients, against closed forms and the float models that were quantized."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ortgrad
from tests.gradient_builders.sample import Sample, Stored, floats
from tests.oracle import assert_close, random_seeds, session

RNG = np.random.default_rng


def gradients(model, feed, wrt=("x",), **options):
    """The seed of `y` and the gradients. The forward pass must be the quantized one, exactly."""
    y = session(model, optimize=False)(feed)["y"]
    seed = random_seeds({"y": y}, RNG(0))["y"]
    built = ortgrad.gradient_graph(model, "y", list(wrt), **options)
    onnx.checker.check_model(built.model, full_check=True)
    plain, optimized = (session(built.model, o)(feed | {"y_grad": seed}) for o in (False, True))
    np.testing.assert_array_equal(plain["y"], y)
    for name in built.grads.values():
        assert_close(optimized[name], plain[name], 1e-5)
    return seed, *(plain[name] for name in built.grads.values())


def model_of(body, x, **stored):
    shape = ", ".join("?" * x.ndim)
    stored = {name: Stored(np.asarray(array)) for name, array in stored.items()}
    return Sample.text("", f"g () => (float[{shape}] y) {{ {body} }}", x=x, **stored).model()


def f32(value):
    return np.array(value, np.float32)


def u8(value):
    return np.array(value, np.uint8)


X = floats(2, 4)


@pytest.mark.parametrize(
    ("attrs", "scale", "zero", "spread"),
    [
        ("", 0.01, u8(100), lambda p: p),
        ("", 0.01, np.int8(-20), lambda p: p),
        ("<axis = 0>", [0.01, 0.02], u8([100, 30]), lambda p: p[:, None]),
        (
            "<axis = 1, block_size = 3>",
            [[0.01, 0.02], [0.004, 0.1]],
            u8([[100, 30], [128, 0]]),
            lambda p: p[:, [0, 0, 0, 1]],
        ),
    ],
)
def test_quantize_and_dequantize(attrs, scale, zero, spread):
    body = f"q = QuantizeLinear{attrs}(x, s, z) y = DequantizeLinear{attrs}(q, s, z)"
    scale = f32(scale)
    seed, dx, ds = gradients(model_of(body, X, s=scale, z=zero), {"x": X}, ["x", "s"])
    steps, limits = X / spread(scale), np.iinfo(zero.dtype)
    level = np.round(steps) + spread(zero)
    fits = (limits.min <= level) & (level <= limits.max)
    assert fits.any() and not fits.all()
    assert_close(dx, seed * fits, 1e-6)
    # The scale's is that of learned step size quantization.
    slopes = seed * (level.clip(limits.min, limits.max) - spread(zero) - steps * fits)
    owner = np.broadcast_to(spread(np.arange(scale.size).reshape(scale.shape)), X.shape)
    assert_close(ds.ravel(), np.bincount(owner.ravel(), slopes.ravel()), 1e-4)


@pytest.mark.parametrize(("dtype", "low", "high"), [("INT4", -8, 7), ("FLOAT8E4M3FN", -448, 448)])
def test_narrow_types(dtype, low, high):
    scale = f32(1 / high)
    model = model_of("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", X, s=scale)
    model.graph.initializer.append(helper.make_tensor("z", getattr(TensorProto, dtype), [], [0]))
    seed, dx = gradients(model, {"x": X})
    assert_close(dx, seed * ((low <= np.round(X / scale)) & (np.round(X / scale) <= high)), 1e-6)


def test_cast_to_float8_and_back():
    seed, dx = gradients(model_of("q = Cast<to = 17>(x) y = Cast<to = 1>(q)", X), {"x": X})
    assert_close(dx, seed, 0)


def test_integers_that_are_moved_on_the_way():
    body = "q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, s, z)"
    seed, dx = gradients(model_of(body, X, s=f32(0.1), z=u8(128)), {"x": X})
    assert_close(dx, seed.T, 1e-6)


@pytest.mark.parametrize("between", ["i = Identity(q)", "i = Transpose<perm = [0, 1]>(q)", None])
def test_signed_activations_that_are_moved_after_the_way_back(between):
    """At opset 21 the runtime cannot optimize the model itself."""
    dequantize = f"{between or ''} d = DequantizeLinear({'i' if between else 'q'}, s, z)"
    body = f"q = QuantizeLinear(x, s, z) {dequantize} t = Transpose(d) y = Neg(t)"
    seed, dx = gradients(model_of(body, X, s=f32(0.01), z=np.int8(-20)), {"x": X})
    level = np.round(X / f32(0.01)) - 20
    assert_close(dx, -seed.T * ((level >= -128) & (level <= 127)), 1e-6)


def test_a_network_that_is_quantized_per_tensor_trains():
    def pair(x):
        return f"{x}_q = QuantizeLinear({x}, s, z) {x}_d = DequantizeLinear({x}_q, s, z)"

    body = f"{pair('x')} {pair('k')} h = Conv(x_d, k_d) {pair('h')} y = Conv(h_d, last)"
    x, k, last, target = (
        floats(2, 2, 3, 3),
        floats(4, 2, 1, 1),
        floats(3, 4, 1, 1),
        floats(2, 3, 3, 3),
    )
    model = model_of(body, x, k=k, last=last, s=f32(0.125), z=np.int8(3))

    with ortgrad.Trainer(model, "mse", train=["k", "last"]) as trainer:
        found = trainer.gradients({"x": x, "target": target})

    def rounded(a):
        return np.round(a * 8) / 8

    h = rounded(np.einsum("nchw,oc->nohw", rounded(x), rounded(k)[..., 0, 0]))
    dy = 2 * (np.einsum("nchw,oc->nohw", h, last[..., 0, 0]) - target) / target.size
    dh = np.einsum("nohw,oc->nchw", dy, last[..., 0, 0])
    assert_close(found["last"][..., 0, 0], np.einsum("nohw,nchw->oc", dy, h), 1e-5)
    assert_close(found["k"][..., 0, 0], np.einsum("nohw,nchw->oc", dh, rounded(x)), 1e-5)


W = RNG(0).integers(-60, 60, (4, 3)).astype(np.int8)
W_SCALE, W_ZERO = f32([0.01, 0.02, 0.03]), np.array([1, -2, 0], np.int8)
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x) "


@pytest.mark.parametrize(
    "body",
    [
        DYNAMIC + "i = MatMulInteger(q, w, z, wz) f = Cast<to = 1>(i) t = Mul(s, ws) y = Mul(f, t)",
        DYNAMIC + "y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, ws)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, ws)",
        """q = QuantizeLinear(x, step, mid)
        i = QLinearMatMul(q, step, mid, w, ws, wz, step, mid)
        y = DequantizeLinear(i, step, mid)""",
    ],
)
def test_integer_products(body):
    model = model_of(body, X, w=W, ws=W_SCALE, wz=W_ZERO, step=f32(0.1), mid=u8(128))
    y = session(model, optimize=False)({"x": X})["y"]
    built = ortgrad.gradient_graph(model, "y", "x")
    seed = floats(2, 3)
    results = session(built.model)({"x": X, "y_grad": seed})
    assert_close(results["y"], y, 1e-6)
    assert_close(results["x_grad"], seed @ ((W - W_ZERO) * W_SCALE).T, 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        DYNAMIC + "i = ConvInteger(q, w, z, wz) f = Cast<to = 1>(i) t = Mul(s, ws) y = Mul(f, t)",
        """q = QuantizeLinear(x, step, mid)
        i = QLinearConv(q, step, mid, w, ws, wz, step, mid, bias)
        y = DequantizeLinear(i, step, mid)""",
    ],
)
def test_integer_convolutions(body):
    x, w = floats(1, 4, 2, 2), (W.T + 64).astype(np.uint8).reshape(3, 4, 1, 1)
    stored = {"ws": f32(0.01), "wz": u8(64), "bias": np.array([5, 0, -9], np.int32)}
    seed, dx = gradients(model_of(body, x, w=w, step=f32(0.1), mid=u8(128), **stored), {"x": x})
    assert_close(dx, np.einsum("nfhw,cf->nchw", seed, W * 0.01), 1e-5)


def test_product_of_two_quantized_activations():
    body = """q, s, z = DynamicQuantizeLinear(x) t = Transpose(q) i = MatMulInteger(q, t, z, z)
        f = Cast<to = 1>(i) area = Mul(s, s) y = Mul(f, area)"""
    rounded = session(model_of(DYNAMIC + "y = DequantizeLinear(q, s, z)", X))({"x": X})["y"]
    seed, dx = gradients(model_of(body, X), {"x": X})
    assert_close(dx, (seed + seed.T) @ rounded, 1e-5)


@pytest.mark.parametrize(
    ("bits", "zeros", "width"),
    [(4, None, 32), (4, "packed", 40), (4, "float", 32), (8, "packed", 40), (2, None, 32)],
)
def test_packed_weights(bits, zeros, width):
    rng, blocks = RNG(0), -(-width // 16)
    stored = {
        "w": rng.integers(0, 256, (3, blocks, 2 * bits), np.uint8),
        "s": floats(3, blocks, low=0.01, high=0.1),
        "z": floats(3, blocks)
        if zeros == "float"
        else rng.integers(0, 256, (3, -(-blocks * bits // 8)), np.uint8),
    }
    attrs = f"K = {width}, N = 3, bits = {bits}, block_size = 16"
    body = f"t = com.microsoft.MatMulNBits<{attrs}>(x, w, s{', z' * bool(zeros)}) y = Softsign(t)"
    x = floats(2, width) / 50
    linear = model_of(
        body.replace("Softsign", "Identity"), np.eye(width, dtype=np.float32), **stored
    )
    weights = session(linear)({"x": np.eye(width, dtype=np.float32)})["y"]
    seed, dx = gradients(model_of(body, x, **stored), {"x": x})
    assert_close(dx, (seed / (1 + abs(x @ weights)) ** 2) @ weights.T, 1e-4)


def test_a_packed_embedding_has_a_shape_and_no_parameters():
    body = """e = com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, s)
        t = com.microsoft.MatMulNBits<K = 16, N = 3, block_size = 16>(e, packed, s2)
        y = MatMul(t, w)"""
    table = RNG(0).integers(0, 256, (3, 8), np.uint8)
    scales = {name: floats(3, 1, salt=i) for i, name in enumerate(("s", "s2"))}
    model = model_of(
        body, X, table=table, packed=table[:, None], ids=[2, 0], w=floats(3, 4), **scales
    )
    built = ortgrad.gradient_graph(model, seed_with_ones=True)
    assert list(built.grads) == ["w"]
    y = session(model)({"x": X})["y"]
    results = session(built.model)({"x": X})
    assert np.vdot(results["w_grad"], floats(3, 4)) == pytest.approx(y.sum(), rel=1e-4)
    assert [d.dim_value for d in built.model.graph.output[0].type.tensor_type.shape.dim] == [2, 4]


def test_the_surrogate_is_not_computed():
    body = "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws)"
    sample = Sample.text(
        "", f"g () => (float y) {{ {body} }}", x=floats(2, 2, 4), w=Stored(W), ws=Stored(W_SCALE)
    )
    nodes = ortgrad.gradient_graph(sample.model(dynamic=True), wrt="x").model.graph.node
    assert sum(node.op_type in ("MatMul", "Gemm") for node in nodes) == 1


UNKNOWN = """q = QuantizeLinear(x, s, z)
    doubled = com.microsoft.QLinearAdd(q, s, z, q, s, z, s, z)
    back = DequantizeLinear(doubled, s, z)
    y = Add(back, x)"""


@pytest.mark.parametrize(
    "body",
    [
        UNKNOWN,
        "q = QuantizeLinear(x, s, z) t = Max(q, z) y = DequantizeLinear(t, s, z)",
        "q = QuantizeLinear(x, s, z) t = Cast<to = 7>(q) y = Cast<to = 1>(t)",
        DYNAMIC.replace("s, z", "a, b") + "y = CastLike(q, x)",
        """q = QuantizeLinear(x, s, z) top = ReduceMax<keepdims = 0>(x) flag = Greater(top, s)
        y = If(flag) <
            then_branch = a () => (float[2, 4] u) { u = DequantizeLinear(q, s, z) },
            else_branch = b () => (float[2, 4] v) { v = Neg(x) }>""",
        """top = ReduceMax<keepdims = 0>(x) flag = Greater(top, s) q = If(flag) <
            then_branch = a () => (uint8[2, 4] u) { u = QuantizeLinear(x, s, z) },
            else_branch = b () => (uint8[2, 4] v) { v = QuantizeLinear(x, s) }>
        y = DequantizeLinear(q, s, z)""",
    ],
)
def test_an_unknown_way_back_to_floats_is_never_a_silent_zero(body):
    model = model_of(body, X, s=f32(0.1), z=u8(128))
    with pytest.raises(ortgrad.OrtgradError, match=r"depends on what .* quantizes"):
        ortgrad.gradient_graph(model, "y", "x")


def test_an_unknown_way_does_no_harm_off_the_path():
    model = model_of(UNKNOWN, X, s=f32(0.1), z=u8(128))
    seed, dx = gradients(model, {"x": X}, stop="back")
    assert_close(dx, seed, 0)
