"""Fused loop nests against the same graphs on standard operators, and against NumPy."""

import math

import numpy as np
import pytest

from gradient_builders.core import DataType, op, scan
from ortgrad import OrtgradError
from ortgrad.compiler.pipeline import compile
from ortgrad.runtime import Buffer, session_options
from ortgrad.sessions import compile_options, open_session
from tests.compiler.native import RNG, assert_equals_portable, count_kernels, floats, loaded, traced

ODD = np.array([0, -0.0, 1e-40, -1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan], np.float32)


def feeds_for(shapes, **sizes):
    return {f"x{i}": floats(*(sizes.get(n, n) for n in shape)) for i, shape in enumerate(shapes)}


def layer_norm_backward(x, dy, scale):
    centred = x - x.mean(-1, keepdims=True)
    rstd = 1 / op.Sqrt((centred * centred).mean(-1, keepdims=True) + 0.1)
    direct = dy * rstd * scale
    tilt = (direct * centred).mean(-1, keepdims=True)
    dx = direct - direct.mean(-1, keepdims=True) - centred * (tilt * rstd * rstd)
    return dx, (dy * rstd * centred).sum([0, 1]), dy.sum([0, 1]), rstd


def gates(x, c):
    a, b, new = op.Split(x, [3, 3, 3], axis=1, outputs=3)
    c = op.Sigmoid(a) * c + op.Sigmoid(b) * op.Tanh(new)
    return c, op.Tanh(c) * x.slice(1, -4, -1)


def recurrence(state, xs):
    return scan(lambda h, x: [h := op.Tanh(h * 0.5 + x), h * h], [state], [xs])


B, T, C = "btc"
# A function, the shapes of its inputs, and how many kernels it should take.
CASES = {
    "chain": (lambda x, y: op.Tanh(x * y + 1) - x, [(B, T, C), (B, T, C)], 1),
    "scalars": (lambda x, y: (x * y + 1, x - y), [(), ()], 1),
    "broadcasts": (lambda x, a, b: x * a + b, [(B, T, C), (B, 1, C), (T, 1)], 1),
    "outer product": (lambda a, b: op.Relu(a * b) + 1, [(T, 1), (C,)], 1),
    "masks": (lambda x, y: op.Where((x > 0) & ~(y <= x), x, y), [(B, C), (B, C)], 1),
    "boolean output": (lambda x, y: (x * 2 > y, (x < y).cast(DataType.FLOAT)), [(B, C), (C,)], 1),
    "clip": (lambda x, a: op.Clip(x * 2, a, 1.0) + op.Clip(x, None, a), [(B, C), ()], 1),
    "softmax": (lambda x: op.Softmax(x * 3), [(B, T, C)], 1),
    "log softmax": (lambda x: op.LogSoftmax(x), [(B, C)], 1),
    "layer norm": (lambda *x: op.LayerNormalization(*x, outputs=3), [(B, T, C), (C,), (C,)], 1),
    "its backward pass": (layer_norm_backward, [(B, T, C), (B, T, C), (C,)], 1),
    "rows of two axes": (lambda x: x - (x * x).mean([1, 2], keepdims=True), [(B, T, C)], 1),
    "uneven rows": (lambda x, a: x * a - x.mean([1, 2], keepdims=True), [(B, T, C), (C,)], None),
    "channel sums": (lambda x, y: ((x * y).sum([0, 2]), x.sum([0, 2])), [(B, T, C)] * 2, 1),
    "middle sum": (lambda x: op.Exp(x).sum(1, keepdims=True), [(B, T, C)], 1),
    "whole mean": (lambda x: op.Exp(x).mean(), [(B, T, C)], 1),
    "sum that is read again": (lambda x: x * 2 - (x * x).sum(0), [(B, C)], 2),
    "row maximum": (lambda x: (x * 2).max(-1), [(B, C)], 1),
    "transposed": (lambda x, y: x.transpose(1, 0, 2) * y + 1, [(B, T, C), (T, B, C)], 1),
    "last axis moved": (lambda x, y: x.mT * y + 1, [(B, C), (C, B)], 1),
    "expanded": (lambda x, a: op.Where(x > 0, a.expand_like(x), 0) * 2, [(B, C), (C,)], 1),
    "only expanded": (lambda x, a: op.Exp(a.expand_like(x)) * 2, [(B, C), (C,)], 1),
    "split": (gates, [(B, 9), (B, 3)], 1),
    "in a scan": (recurrence, [(B, C), (3, B, C)], 1),
}
SIZES = [(2, 3, 5), (1, 1, 1), (3, 1, 16), (9, 7, 37), (2, 3, 9001), (130, 40, 33), (1, 70, 1)]


@pytest.mark.parametrize("case", CASES)
def test_one_kernel_serves_every_size(case):
    function, shapes, kernels = CASES[case]
    all_feeds = [feeds_for(shapes, b=b, t=t, c=c) for b, t, c in SIZES]
    graph, _ = traced(function, *all_feeds[0].values(), shapes=shapes)
    nodes = assert_equals_portable(graph, *all_feeds)
    assert kernels in (None, count_kernels(nodes))


@pytest.mark.parametrize(
    "case", ["chain", "broadcasts", "channel sums", "middle sum", "transposed"]
)
@pytest.mark.parametrize("empty", "btc")
def test_empty_tensors(case, empty):
    function, shapes, _ = CASES[case]
    feeds = feeds_for(shapes, **{"b": 2, "t": 3, "c": 5, empty: 0})
    assert_equals_portable(traced(function, *feeds.values(), shapes=shapes)[0], feeds)


@pytest.mark.parametrize("case", ["chain", "masks", "clip", "its backward pass", "channel sums"])
def test_what_is_not_finite_stays_so(case):
    function, shapes, _ = CASES[case]
    all_feeds = [feeds_for(shapes, b=3, t=4, c=19) for _ in range(3)]
    for feeds, odd in zip(all_feeds, [np.nan, np.inf, -np.inf], strict=True):
        feeds["x0"].flat[17] = odd
    assert_equals_portable(traced(function, *feeds.values(), shapes=shapes)[0], *all_feeds)


def test_sizes_that_may_or_may_not_be_broadcast():
    shapes = [("a", "b"), ("c", "d")]
    all_feeds = [
        feeds_for(shapes, **dict(zip("abcd", sizes, strict=True)))
        for sizes in [(3, 20, 3, 20), (1, 20, 3, 1), (3, 1, 1, 20), (1, 1, 3, 20), (0, 1, 1, 5)]
    ]
    graph, _ = traced(lambda x, y: op.Exp(x * y) + y, *all_feeds[0].values(), shapes=shapes)
    assert_equals_portable(graph, *all_feeds)
    with pytest.raises(OrtgradError, match="do not fit together"):
        loaded(graph)[0](feeds_for(shapes, a=3, b=20, c=3, d=19))


def test_sizes_that_were_declared_equal_are_checked():
    graph, _ = traced(lambda x, y: x * y + 1, floats(3), floats(3), shapes=[("n",), ("n",)])
    with pytest.raises(OrtgradError, match="do not fit together"):
        loaded(graph)[0]({"x0": floats(300), "x1": floats(1)})


def test_integers_wrap_around():
    a, b = RNG.integers(-(2**31), 2**31, (2, 5, 21), np.int32)
    graph, feeds = traced(lambda a, b: (a * b - a, a * b > 7), a, b)
    product, is_larger = loaded(graph)[0](feeds)
    np.testing.assert_array_equal(product, a * b - a)
    np.testing.assert_array_equal(is_larger, a * b > 7)


FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf),
    "Sqrt": np.sqrt,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "Relu": lambda x: np.maximum(x, 0),
}


def test_elementary_functions_are_within_four_ulp():
    spread = np.exp(RNG.uniform(-100, 88, 20_000))
    x = np.concatenate([ODD, np.linspace(-110, 90, 20_001), 2 * floats(20_000), spread, -spread])
    x = x.astype(np.float32)
    graph, feeds = traced(lambda x: [-op[name](x) for name in FUNCTIONS], x)
    for (name, function), found in zip(FUNCTIONS.items(), loaded(graph)[0](feeds), strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(-found, expected, 4 * 2.0**-23, 4 * 2.0**-149, err_msg=name)


def test_sums_do_not_depend_on_the_threads():
    shapes = CASES["its backward pass"][1]
    feeds = feeds_for(shapes, b=7, t=300, c=130)
    graph, _ = traced(layer_norm_backward, *feeds.values(), shapes=shapes)
    one, many = (loaded(graph, threads=threads)[0](feeds) for threads in (1, 3))
    for a, b in zip(one, many, strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_long_sum_keeps_its_digits():
    x = floats(10_000_000)
    graph, feeds = traced(lambda x: op.ReduceSumSquare(x, keepdims=0), x)
    assert loaded(graph)[0](feeds)[0] == pytest.approx(np.square(x, dtype=float).sum(), rel=1e-6)


def test_what_is_cheap_is_computed_again_and_not_stored():
    def function(x, w):
        gate = op.Sigmoid(x @ w)
        return ((gate * gate) @ w) * gate

    graph, feeds = traced(function, floats(70, 80), floats(80, 80))
    assert [len(n.outputs) for n in assert_equals_portable(graph, feeds)] == [1] * 4


def test_a_kernel_never_writes_to_a_bound_output_of_another_size():
    """Kernels leave that check to the runtime, also after a run that succeeded."""
    graph, feeds = traced(lambda x: [op.Exp(x) * x], floats(4), shapes=[("n",)])
    options = session_options("cpu", kernels="native")
    session = open_session(compile(graph, compile_options(options)), options)
    bound = session.bind(feeds, dict.fromkeys(graph.outputs, Buffer.zeros([4], np.float32)))
    bound.run()
    bound.bind_inputs(dict.fromkeys(feeds, floats(4000)))
    with pytest.raises(OrtgradError, match=r"[Ss]hape"):
        bound.run()
