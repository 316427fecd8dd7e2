"""Random convolutional networks with their channels last, against the runtime's operators."""

import random

import numpy as np
import pytest

from gradient_builders.core import DataType, constant, op
from tests.compiler.native import assert_close, loaded, traced, with_gradients
from tests.oracle import ON_OLDEST_RUNTIME

LAYERS = 4
POOL_SIZE = 1 << 14  # of the weights, from which each layer takes what it needs


class Network:
    """Each public method is a layer, which keeps every size above 0."""

    def __init__(self, seed, weights):
        self._random, self._weights = random.Random(seed), weights

    def convolution(self, x):
        channels, spatial = x.shape[1], x.rank - 2
        group = self._pick(1, 1, channels, *[2] * (channels % 2 == 0))
        outputs = channels if group == channels else group * self._pick(1, 5, 17, 33)
        kernel, dilations = self._each(x, 1, 2, 3, 3), self._each(x, 1, 1, 2)
        reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
        # The first window starts at a pixel or ends at one, so that the input has a gradient.
        before = [self._pick(0, r) for r in reach]
        after = [max(r - b, self._pick(0, 2)) for r, b in zip(reach, before, strict=True)]
        attrs = {"strides": self._each(x, 1, 1, 2, 3), "dilations": dilations, "group": group}
        w = self._weight(outputs, channels // group, *kernel) / (channels // group * spatial) ** 0.5
        return op.Conv(x, w, self._weight(outputs), pads=before + after, **attrs)

    def winograd(self, x):
        wide = op.Conv(x, self._weight(32, x.shape[1], *[1] * (x.rank - 2)))
        w = self._weight(35, 32, *[3] * (x.rank - 2)) / 16
        return op.Conv(wide, w, pads=self._each(x, 1, 2, 4) + self._each(x, 1, 3))

    def transposed(self, x):
        group, strides = self._pick(1, x.shape[1]), self._each(x, 1, 2)
        w = self._weight(x.shape[1], self._pick(1, 3) if group == 1 else 1, *self._each(x, 2, 3))
        attrs = {"dilations": self._each(x, 1, 2), "output_padding": [s - 1 for s in strides]}
        pads = self._each(x, 0, 1) + self._each(x, 0)
        return op.ConvTranspose(x, w, strides=strides, group=group, pads=pads, **attrs)

    def same_size(self, x):
        w = self._weight(7, x.shape[1], *self._each(x, 2, 3)) / x.shape[1]
        auto_pad = self._pick("SAME_UPPER", "SAME_LOWER")
        return op.Conv(x, w, strides=self._each(x, 1, 2), auto_pad=auto_pad)

    def resized(self, x):
        return op.Resize(x, None, [1.0, 1.0, *self._each(x, 1.0, 2.0)])

    def pool(self, x):
        padded = {"pads": self._each(x, 1) * 2, "ceil_mode": self._pick(0, 1)}
        attrs = self._pick(padded, padded, {"auto_pad": "SAME_UPPER"})
        attrs["strides"] = self._each(x, 1, 2)
        if (kind := self._pick("MaxPool", "AveragePool")) == "AveragePool":
            attrs["count_include_pad"] = self._pick(0, 1)
        # That runtime's forward pass fails where a last window holds nothing but padding.
        sides = (3, 3) if attrs.get("ceil_mode") and ON_OLDEST_RUNTIME else (2, 3)
        return op[kind](x, kernel_shape=self._each(x, *sides), **attrs)

    def norm(self, x):
        scale, bias = self._weight(x.shape[1]), self._weight(x.shape[1])
        mean, variance = (constant(np.full(x.shape[1], n, np.float32)) for n in (0.1, 2))
        return op.BatchNormalization(x, scale, bias, mean, variance)

    def group_norm(self, x):
        groups = self._pick(*(n for n in (1, 2, 3, x.shape[1]) if x.shape[1] % n == 0))
        scale, bias = self._weight(groups), self._weight(groups)
        rows = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), scale, bias, epsilon=0.1)
        return x + rows.reshape_like(x)

    def tokens(self, x):
        rows = op.Reshape(x, [0, 0, -1]).transpose(0, 2, 1)
        return op.Softmax(rows, axis=1).transpose(0, 2, 1).reshape_like(x) + x

    def gate(self, x):
        axes = self._random.sample(range(x.rank), self._pick(1, 2))
        return x * op.Sigmoid(op[self._pick("ReduceMean", "ReduceL2")](x, axes) / 4)

    def slope(self, x):
        return op.PRelu(op.Sin(x) + 0.1, self._weight(x.shape[1], *[1] * (x.rank - 2)))

    def in_other_types(self, x):
        return op.Where(x.cast(DataType.DOUBLE) < 30, x, 0)

    def joined(self, x):
        axis = self._pick(1, -1)
        return op.Concat(op.Tanh(x), x.slice(axis, 0, 1), axis=axis)

    def padded(self, x):
        pads = [0, self._pick(0, 1), *self._each(x, 0, 1), 0, 0, *self._each(x, 0, 2)]
        return op.Pad(x, pads, mode=self._pick("constant", "edge"))

    def turned(self, x):
        last = x.transpose(0, *range(2, x.rank), 1)
        y = op.Tanh(last @ self._weight(x.shape[1], 6) / x.shape[1])
        return y.transpose(0, x.rank - 1, *range(1, x.rank - 1))

    def averaged(self, x):
        return op.GlobalAveragePool(x)

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _each(self, x, *choices):
        return [self._pick(*choices) for _ in range(x.rank - 2)]

    def _weight(self, *shape):
        count = int(np.prod(shape))
        picks = (np.arange(count) + self._random.randrange(POOL_SIZE)) % POOL_SIZE
        return op.Gather(self._weights, constant(picks.reshape(shape)))


KINDS = [name for name in vars(Network) if not name.startswith("_")] + ["convolution"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_network(seed):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    sizes = [chance.choice([1, 2, 5, 9, 14]) for _ in range(chance.choice([1, 2, 2]))]
    shape = (chance.choice([1, 3]), chance.choice([1, 3, 8, 18]), *sizes)
    declared = [n if i == 1 else chance.choice([n, f"n{i}"]) for i, n in enumerate(shape)]
    kinds = ["convolution", *chance.choices(KINDS, k=LAYERS)]

    def network(x, weights):
        layers = Network(seed, weights)
        for kind in kinds:
            x = getattr(layers, kind)(x)
        return x

    def run(graph_and_feeds, kernels):
        graph, feeds = graph_and_feeds
        return loaded(graph, kernels)[0](feeds)

    arrays = [rng.standard_normal(s, np.float32) for s in (shape, POOL_SIZE)]
    (y,) = run(traced(network, *arrays), "portable")
    arrays.append(rng.standard_normal(y.shape, np.float32))
    shapes = [declared, (POOL_SIZE,), y.shape]
    both = traced(with_gradients(network, [0, 1]), *arrays, shapes=shapes)
    expected = run(both, "portable")
    assert all(np.abs(result).max() > 1e-12 for result in expected)
    assert_close(run(both, "native"), expected, 1e-4)
