"""CUDA's convolutions and pools with the channels last: emulated, or with --device on a card."""

import numpy as np
import pytest

from gradient_builders.core import op
from ortgrad import OrtgradError
from tests.compiler import native
from tests.compiler.native import assert_close, floats, functions_run, traced, with_gradients
from tests.compiler.test_cuda_attention import BF16, FP16, TOLERANCES, in_half
from tests.compiler.test_cuda_kernels import cuda  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

CONVOLUTIONS = {
    "strided": ("Conv", (2, 3, 11, 8), (4, 3, 7, 3), {"strides": [2, 3], "pads": [3, 1, 3, 1]}),
    "pointwise": ("Conv", (2, 16, 5, 4), (8, 16, 1, 1), {}),
    "uneven pads": ("Conv", (2, 8, 6, 7), (8, 1, 3, 3), {"group": 8, "pads": [0, 2, 1, 1]}),
    "signal": ("Conv", (2, 6, 20), (9, 2, 4), {"group": 3, "dilations": [2], "strides": [3]}),
    "volume": ("Conv", (1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"strides": [1, 2, 1]}),
    "transposed": (
        "ConvTranspose",
        (2, 4, 3, 5),
        (4, 6, 3, 2),
        {"strides": [2, 2], "pads": [1, 0, 1, 0], "output_padding": [1, 0]},
    ),
}


def assert_with_gradients(function, arrays, kernel, half=None):
    """The batch and the last axis are open. Returns the function that runs the kernels."""
    (y,) = traced(function, *arrays)[0].outputs.values()
    shapes = [("b", *arrays[0].shape[1:-1], "open"), *(x.shape for x in arrays[1:])]
    arrays, shapes = [*arrays, floats(*y.shape)], [*shapes, ("b", *y.shape[1:-1], "shorter")]
    wrt = range(len(arrays) - 1)
    graph, feeds = traced(with_gradients(function, wrt), *arrays, shapes=shapes)
    plain, _ = traced(with_gradients(function, wrt, False), *arrays, shapes=shapes)
    run, kernels = in_half(graph, half)
    assert kernels - {"rotate_axes"} == kernel
    assert_close(run(feeds), native.loaded(plain, "portable")[0](feeds), TOLERANCES.get(half, 2e-5))
    return run, feeds


@pytest.mark.parametrize("half", [None, BF16])
@pytest.mark.parametrize(("operator", "x", "w", "attrs"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolutions(operator, x, w, attrs, half):
    bias = floats(w[0] if operator == "Conv" else w[1])
    arrays = [floats(*x), floats(*w), bias]
    assert_with_gradients(lambda *xs: op[operator](*xs, **attrs), arrays, {"convolution"}, half)


def test_sizes_that_are_empty_or_do_not_fit():
    arrays = [floats(2, 3, 5, 5), floats(4, 3, 3, 3)]
    run, feeds = assert_with_gradients(op.Conv, arrays, {"convolution"}, FP16)
    y, dx, dw = run(feeds | {"x0": floats(0, 3, 5, 5), "x2": floats(0, 4, 3, 3)})
    assert_close([y, dx, dw], [floats(0, 4, 3, 3), floats(0, 3, 5, 5), 0 * arrays[1]], 0)
    with pytest.raises(OrtgradError, match="do not fit"):
        run(feeds | {"x0": floats(2, 3, 5, 9)})


def test_an_operand_that_is_not_aligned_is_copied():
    """With one channel and one tap nothing is reordered, so cuDNN is given the caller's memory."""
    x, w = floats(1 + 12)[1:].reshape(1, 1, 3, 4), floats(1 + 4)[1:].reshape(4, 1, 1, 1)
    assert_with_gradients(op.Conv, [x, w], {"convolution"})


@pytest.mark.parametrize("half", [None, BF16])
@pytest.mark.parametrize(
    ("shape", "attrs"),
    [
        ((2, 16, 9, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 3, 7, 400), {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [0, 1, 1, 0]}),
        ((2, 5, 11), {"kernel_shape": [2], "strides": [3]}),
    ],
)
def test_max_pools(shape, attrs, half):
    """Small integers survive rounding, and tie often: the first of equals gets the gradient."""
    x = np.round(floats(*shape) * 2)
    kernels = {"max_pool", "max_pool_gradient"}
    assert_with_gradients(lambda x: op.MaxPool(x, **attrs), [x], kernels, half)


def test_a_pool_in_half_precision_gives_its_indices_too():
    x = np.round(floats(2, 3, 4, 4) * 9)
    graph, feeds = traced(lambda x: op.MaxPool(x, kernel_shape=[2, 2], outputs=2), x)
    assert_close(in_half(graph, BF16)[0](feeds), native.loaded(graph, "portable")[0](feeds), 0)


@pytest.mark.parametrize("shape", [(2, 3, 50, 47), (1, 70, 9, 5), (3, 600, 2, 2)])
def test_channels_move_to_the_end_and_back(shape):
    graph, feeds = traced(lambda x: op.MaxPool(x, kernel_shape=[1, 1]), floats(*shape))
    run, nodes = native.loaded(graph)
    assert "rotate_axes" in functions_run(nodes)
    assert_close(run(feeds), feeds.values(), 0)
