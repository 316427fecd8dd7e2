"""Maxima and minima of infinities and NaN, against PyTorch."""

import numpy as np
import pytest

from gradient_builders.core import op
from tests.compiler.native import floats, loaded, traced, with_gradients

torch = pytest.importorskip("torch")
F = torch.nn.functional

LOWEST = np.finfo(np.float32).min


def images(*values):
    """Most windows hold nothing but one of `values`."""
    x = floats(2, len(values), 5, 6)
    x[:, :, :4, :5] = np.reshape(values, (-1, 1, 1))
    return x


@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize(
    ("kernels", "values"),
    [("native", [-np.inf, LOWEST, np.inf, np.nan]), ("portable", [-np.inf, LOWEST, np.inf])],
)
def test_max_pool(kernels, values, pad):
    x = torch.tensor(images(*values), requires_grad=True)
    y = F.max_pool2d(x, 3, 2, pad)
    y.backward(dy := torch.tensor(floats(*y.shape)))

    def pool(x):
        return op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[pad] * 4)

    graph, feeds = traced(with_gradients(pool, [0]), x.detach().numpy(), dy.numpy())
    found, dx = loaded(graph, kernels)[0](feeds)
    np.testing.assert_allclose(dx, x.grad, atol=1e-6)
    if kernels == "native":  # some of the runtime's kernels give the lowest finite number for -inf
        np.testing.assert_equal(found, y.detach().numpy())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (op.GlobalMaxPool, lambda x: F.adaptive_max_pool2d(x, 1)),
        (lambda x: x.max([2, 3], keepdims=True), lambda x: x.amax((2, 3), True)),
        (lambda x: (-x).min([2, 3], keepdims=True), lambda x: (-x).amin((2, 3), True)),
    ],
    ids=["GlobalMaxPool", "ReduceMax", "ReduceMin"],
)
def test_whole_images(ours, theirs):
    x = images(-np.inf, LOWEST, np.inf, np.nan)
    x[0] = x[0, :, :1, :1]
    graph, feeds = traced(ours, x)
    np.testing.assert_equal(loaded(graph)[0](feeds)[0], theirs(torch.tensor(x)).numpy())
