"""Each path of CUDA's generated loops against NumPy: emulated, or with --device on a card."""

import numpy as np
import pytest

from gradient_builders import traits
from gradient_builders.core import DataType, op
from ortgrad.compiler.forms.flatten import flatten
from tests.compiler.native import (
    assert_close,
    assert_equals_portable,
    count_kernels,
    floats,
    loaded,
    traced,
)
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)
from tests.compiler.test_fusion import feeds_for, layer_norm_backward

pytestmark = pytest.mark.slow

FLOAT, HALF, BFLOAT = DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16


def rounded(x, dtype):
    return x.astype(dtype.numpy())


def unaligned(x):
    """The same numbers, one element past an aligned address."""
    memory = np.empty(x.size + 16, x.dtype)
    start = -memory.ctypes.data % 16 // x.itemsize + 1
    memory[start : start + x.size] = x.ravel()
    return memory[start : start + x.size].reshape(x.shape)


def kernels_of(nodes):
    return [node for node in nodes if node.domain == traits.KERNELS]


@pytest.mark.parametrize("dtype", [FLOAT, HALF, BFLOAT])
def test_vectors_and_single_elements_give_the_same_bits(dtype):
    def scaled(x, gain, row):
        y = op.Relu(x.cast(FLOAT) * gain + row)
        return y.cast(dtype), y > 1

    shapes = [("a", "b"), ("c",), ("a", 1)]
    x = rounded(floats(2, 8), dtype)
    run = loaded(traced(scaled, x, floats(8), floats(2, 1), shapes=shapes)[0])[0]
    for a, b, c in [(301, 72, 72), (301, 72, 1), (37, 13, 13), (1, 4104, 4104), (0, 8, 8)]:
        x, gain, row = rounded(floats(a, b), dtype), floats(c), floats(a, 1)
        x[:1, 3] = np.nan
        y = np.maximum(x.astype(np.float32) * gain + row, 0)
        for placed in (x, unaligned(x)):
            found, is_large = run({"x0": placed, "x1": gain, "x2": row})
            np.testing.assert_array_equal(found.astype(float), rounded(y, dtype).astype(float))
            np.testing.assert_array_equal(is_large, y > 1)


def test_a_thread_walks_along_a_flat_buffer():
    graph, _ = traced(lambda x, y: x * y + 1, floats(1), floats(1), shapes=[("n",), ("n",)])
    run = loaded(graph)[0]
    for size in (4 * 2**19 + 404, 2**19 + 3):
        x, y = floats(2, size)
        np.testing.assert_array_equal(run({"x0": x, "x1": y})[0], x * y + 1)


@pytest.mark.parametrize("length", [24, 768, 4096, 4104, "c"])
def test_rows_in_part_of_a_warp_in_several_warps_and_in_passes(length):
    """The last two are too long for the registers, and of open length."""
    shapes = [("a", "b", length), ("a", "b", length), (length,)]
    all_feeds = [feeds_for(shapes, a=a, b=b, c=72) for a, b in [(3, 23), (1, 1), (0, 2)]]
    all_feeds.append({**all_feeds[0], "x1": unaligned(all_feeds[0]["x1"])})

    def both(x, dy, scale):
        return *layer_norm_backward(x, dy, scale), op.Softmax(x - 9)

    graph, _ = traced(both, *all_feeds[0].values(), shapes=shapes)
    assert count_kernels(assert_equals_portable(graph, *all_feeds)) == 2


@pytest.mark.parametrize("length", [40, "c"])
def test_a_total_beside_reduced_rows(length):
    shapes = [("a", length)]
    all_feeds = [feeds_for(shapes, a=a, c=1000) for a in (1, 700)]
    graph, _ = traced(
        lambda x: op.Exp(x - x.max(1, keepdims=True)).sum(), floats(1, 1), shapes=shapes
    )
    assert count_kernels(assert_equals_portable(graph, *all_feeds)) == 1


def statistics(axes):
    def moments(x):
        centred = x - (mean := x.mean(axes, keepdims=True))
        return mean, (centred * centred).mean(axes, keepdims=True)

    return moments


@pytest.mark.parametrize(
    ("shape", "axes"), [(("a", "b", 64), (0, 1)), (("a", 3, "b"), (0, 2))], ids=["NHWC", "NCHW"]
)
def test_statistics_take_one_pass_and_keep_their_digits(shape, axes):
    """The mean square less the squared mean would have no digit left."""
    run, nodes = loaded(traced(statistics(axes), floats(1, 1, 1), shapes=[shape])[0])
    assert count_kernels(nodes) == 1
    for a, b in [(50, 400), (9, 49), (1, 1)]:
        x = feeds_for([shape], a=a, b=b)["x0"] + 3000
        x[0, 0, 0] += 40  # so the first term is no guess at the mean
        mean, variance = run({"x0": x})
        np.testing.assert_allclose(mean, x.mean(axes, float, keepdims=True), 3e-7)
        np.testing.assert_allclose(variance, x.var(axes, float, keepdims=True), 1e-4)


def test_a_variance_about_another_mean_is_left_alone():
    def spreads(x):
        differences = x - x.mean(1), x - x.mean(0).unsqueeze(1), x - (x * 2).mean(0)
        return [(d * d).mean(0) for d in differences]

    assert_equals_portable(*traced(spreads, floats(8, 8)))


@pytest.mark.parametrize("shape", [(1_500_000, 4), (3, 2_000_000)])
def test_long_sums_keep_their_digits_and_repeat(shape):
    x, axis = np.full(shape, 0.1, np.float32), int(np.argmax(shape))
    run = loaded(traced(lambda x: op.Abs(x).sum(axis), x)[0])[0]
    np.testing.assert_allclose(run({"x0": x})[0], x.sum(axis, float), 1e-6)
    x = floats(*shape)
    np.testing.assert_array_equal(run({"x0": x}), run({"x0": x}))


def test_rows_may_lie_over_four_gigabytes_apart():
    x = np.zeros((3, 2**31 + 8), np.float16)  # only the pages that are written take memory
    x[:, :65] = floats(3, 65)

    def parts(x):
        return [x.slice(1, start, start + 64).cast(FLOAT).sum(0) for start in (0, 1)]

    expected = [x[:, start : start + 64].sum(0, np.float32) for start in (0, 1)]
    graph, feeds = traced(parts, x)
    assert_close(loaded(graph)[0](feeds), expected, 1e-6)


def test_a_gradient_is_masked_again_and_not_stored():
    """As between the two kernels of BatchNorm's gradient."""

    def backward(x, dy, gain):
        x, dy = (t.reshape([-1, 16]).cast(FLOAT) for t in (x, dy))
        kept = op.Where(x * gain > 0, dy, 0)
        return kept - x * (kept * x).mean(0)

    x, dy = rounded(floats(2, 30, 2, 8), HALF)
    nodes = assert_equals_portable(*traced(backward, x, dy, floats(16)))
    assert [[y.rank for y in node.outputs[:-1]] for node in kernels_of(nodes)] == [[1], [2]]


@pytest.mark.parametrize("dtype", [FLOAT, HALF, BFLOAT])
def test_flattening_takes_vectors_where_they_are_aligned(dtype):
    arrays, sizes = [rounded(floats(n), dtype) for n in (8203, 17000, 5)], [16404, 17001, 8]
    graph, feeds = traced(lambda *x: flatten([t.cast(FLOAT) for t in x], sizes), *arrays)
    padded = (np.pad(x.astype(float), (0, n - x.size)) for x, n in zip(arrays, sizes, strict=True))
    expected = np.concatenate([*padded])
    for given in (feeds, {name: unaligned(x) for name, x in feeds.items()}):
        flat, squared_norm = loaded(graph)[0](given)
        np.testing.assert_array_equal(flat, expected)
        np.testing.assert_allclose(squared_norm, expected @ expected, 1e-6)
