"""Convolutions and pools."""

import numpy as np

from tests.gradient_builders.sample import Fixed, Sample, floats


def conv(op_type, x, w, bias=0, fixed=True, **attrs):
    weights = floats(*w, low=-1, high=1, salt=1)
    biases = [Fixed(floats(bias))] * bool(bias)
    return Sample(op_type, floats(*x), Fixed(weights) if fixed else weights, *biases, **attrs)


def pool(op_type, x, kernel, **attrs):
    return Sample(op_type, floats(*x), kernel_shape=kernel, **attrs)


SAMPLES = [
    conv("Conv", (2, 2, 4, 3), (3, 2, 3, 2), 3, pads=[1, 0, 1, 1], order=3),
    conv("Conv", (2, 4, 7), (2, 2, 2), group=2, strides=[3], dilations=[2], order=3),
    conv("Conv", (1, 2, 5, 4), (4, 1, 3, 3), 4, group=2, strides=[2, 2], pads=[1, 1, 1, 1]),
    conv("Conv", (2, 3, 3, 2), (2, 3, 1, 1)),
    conv("Conv", (2, 3, 3, 4), (2, 3, 1, 1), strides=[2, 2], auto_pad="SAME_UPPER"),
    conv("Conv", (1, 1, 4, 5), (2, 1, 3, 2), strides=[2, 2], auto_pad="SAME_LOWER"),
    conv("Conv", (1, 2, 6), (1, 2, 4), fixed=False, auto_pad="SAME_UPPER"),
    conv("Conv", (1, 1, 3, 3, 4), (2, 1, 2, 2, 2), strides=[1, 2, 2], pads=[0, 1, 0, 1, 0, 3]),
    conv("Conv", (2, 2, 2, 1), (2, 2, 2, 1), 2, strides=[3, 2], pads=[1, 1, 3, 0]),  # only padding
    conv("Conv", (1, 1, 4), (2, 1, 2), strides=[3], pads=[2, 0]),
    conv("ConvTranspose", (2, 2, 2, 3), (2, 3, 2, 2), 3, strides=[2, 2]),
    conv("ConvTranspose", (1, 4, 3), (4, 1, 3), 2, group=2, dilations=[2], pads=[2, 1]),
    conv("ConvTranspose", (1, 1, 2, 3), (1, 2, 3, 2), strides=[3, 2], output_padding=[2, 1]),
    conv("ConvTranspose", (1, 2, 3, 2), (2, 1, 3, 3), strides=[2, 2], output_shape=[4, 6]),
    conv("ConvTranspose", (1, 1, 3, 2), (1, 2, 3, 2), strides=[2, 3], auto_pad="SAME_UPPER"),
    conv("ConvTranspose", (1, 1, 2, 2, 2), (1, 1, 2, 2, 3), fixed=False, auto_pad="SAME_LOWER"),
    pool("MaxPool", (2, 2, 4, 5), [3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    pool("MaxPool", (1, 2, 8), [2], strides=[2], dilations=[2], ceil_mode=1, outputs=2),
    pool("MaxPool", (1, 2, 3, 4), [2, 2], auto_pad="SAME_LOWER", storage_order=1, outputs=2),
    pool("MaxPool", (1, 2, 5, 6), [2, 1], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
    pool("MaxPool", (1, 2, 2, 3, 3), [2, 2, 2]),
    pool("MaxPool", (1, 2, 2), [2], dilations=[3], pads=[1, 1], order=1),  # empty windows
    pool("AveragePool", (2, 2, 4, 5), [2, 2], strides=[2, 2]),
    pool("AveragePool", (1, 2, 5, 3), [2, 2], strides=[2, 2], ceil_mode=1),
    pool("AveragePool", (2, 3, 3, 4), [10**5, 3], strides=[10**5, 3], ceil_mode=1),
    pool("AveragePool", (1, 2, 4, 4), [3, 2], pads=[1, 0, 2, 1], strides=[2, 1]),
    pool("AveragePool", (2, 1, 6), [3], pads=[1, 1], strides=[2], ceil_mode=1, count_include_pad=1),
    pool("AveragePool", (1, 1, 7), [2], dilations=[3], pads=[0, 1]),
    pool("AveragePool", (1, 1, 3, 4, 3), [2, 3, 2], strides=[1, 2, 2], auto_pad="SAME_LOWER"),
    pool("LpPool", (1, 2, 4, 3), [2, 2], pads=[1, 0, 0, 0]),
    pool("LpPool", (2, 1, 8), [2], p=3, strides=[2], dilations=[2], ceil_mode=1),
    pool("LpPool", (1, 2, 4), [2], p=1, strides=[2]),
    Sample("GlobalAveragePool", floats(2, 3, 2, 3)),
    Sample("GlobalMaxPool", floats(2, 3, 2, 3)),
    Sample("GlobalLpPool", floats(2, 2, 5), p=3),
    Sample("MaxUnpool", floats(1, 2, 2), np.array([[[1, 1], [3, 5]]]), kernel_shape=[2]),
    Sample(
        "MaxUnpool",
        floats(1, 1, 2, 2),
        np.array([[[[5, 7], [13, 19]]]]),
        [1, 1, 5, 4],
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
]
