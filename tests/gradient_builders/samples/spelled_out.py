"""What exporters write for one layer, and near misses that must not be taken for it."""

import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, floats

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float root2 = {1.4142135}, float cubic = {0.044715}, float root = {0.7978846},
    float eps = {0.1}, float zero = {0}, int64[1] last = {-1}, int64[1] first = {0}>"""

GELU = "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
TANH_GELU = """h = Mul(x, half) a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(root, c)
    e = Tanh(d) f = Add(e, one) y = Mul(h, f)"""
SILU = "s = Sigmoid(x) y = Mul(x, s)"
RMS_NORM = """a = Pow(x, two) b = ReduceMean(a, last) c = Add(b, eps) d = Sqrt(c) e = Reciprocal(d)
    f = Mul(x, e) y = Mul(w, f)"""
LAYER_NORM = """m = ReduceMean(x, last) c = Sub(x, m) a = Pow(c, two) b = ReduceMean(a, last)
    v = Add(b, eps) d = Sqrt(v) e = Div(c, d) f = Mul(e, w) y = Add(f, bias)"""
SAFE_SOFTMAX = "s = Softmax(x) n = IsNaN(s) y = Where(n, zero, s)"
ATTENTION = "t = Transpose(q) p = MatMul(q, t) x = Add(p, mask) " + SAFE_SOFTMAX


def layer(name, body, **inputs):
    inputs = inputs or {"x": floats(2, 3)}
    inputs |= {
        n: Fixed(floats(3, salt=len(n)))
        for n in ("w", "bias")
        if f" {n})" in body or f"({n}," in body
    }
    return Sample.text(name, f"g () => (float[?, ?] y) {CONSTANTS} {{ {body} }}", **inputs)


def mask_with_a_dead_row():
    return np.array([[0, -np.inf, 1], [-np.inf] * 3, [0.5, 0, 0]], np.float32)


RELU_AND_POOL = """g () => (float[?, ?, ?] y) {
    r = Relu(x)  y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1]>(r) }"""

SAMPLES = [
    Sample.text("relu-and-pool", RELU_AND_POOL, x=floats(2, 3, 6)),
    layer("spelled-gelu", GELU),
    layer("spelled-gelu", GELU.replace("root2", "two")),
    layer("spelled-gelu", TANH_GELU),
    layer("spelled-silu", SILU),
    layer("spelled-rms-norm", RMS_NORM),
    layer("spelled-rms-norm", RMS_NORM.replace("last", "first")),
    layer("spelled-layer-norm", LAYER_NORM),
    layer("spelled-layer-norm", LAYER_NORM.replace("(x, last)", "(x, first)")),
    layer("safe-softmax", SAFE_SOFTMAX),
    layer("safe-softmax", ATTENTION, q=floats(3, 2), mask=floats(1, 3)),
    layer("safe-softmax", ATTENTION, q=floats(3, 2), mask=mask_with_a_dead_row()),
]
