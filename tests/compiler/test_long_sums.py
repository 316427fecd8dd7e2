"""Long sums on every target, of inputs that make float32 lose digits, against float64."""

import random
from contextlib import nullcontext

import numpy as np
import pytest

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import op
from ortgrad import Trainer, gradient_graph, optim
from ortgrad.autodiff.prepare import runnable
from tests.compiler.emulation import emulated_cuda
from tests.compiler.native import loaded, traced, with_gradients
from tests.graphs import gradients, parse

torch = pytest.importorskip("torch")
F = torch.nn.functional

TOLERANCE = 2e-6  # of a tensor's largest element, where PyTorch's float32 does better than that


def flat(rng, shape):
    """A page with some ink."""
    x = np.full(shape, 1.1, np.float32)
    ink = x.reshape(-1)[::41]
    ink[:] = rng.random(ink.size)
    return x


def offset(rng, shape):
    return rng.standard_normal(shape, np.float32) + 100


def by_pytorch(function, arrays, dy, dtype):
    inputs = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]
    y = function(*inputs)
    grads = torch.autograd.grad(y, inputs, torch.tensor(dy, dtype=dtype))
    return [t.detach().numpy() for t in (y, *grads)]


def error(found, exact):
    assert found.shape == exact.shape
    return np.abs(found - exact).max() / np.abs(exact).max()


def assert_as_exact_as_pytorch(ours, theirs, arrays, target, rng, shapes=None):
    """The output, with gradients and without, and each input's gradient."""
    dy = flat(rng, theirs(*map(torch.tensor, arrays)).shape)
    dy += np.float32(0.25) * rng.standard_normal(dy.shape, np.float32)
    exact, single = (by_pytorch(theirs, arrays, dy, t) for t in (torch.float64, torch.float32))
    shapes = shapes or [x.shape for x in arrays]
    both = with_gradients(ours, range(len(arrays)), target == "native")
    runs = [traced(both, *arrays, dy, shapes=[*shapes, dy.shape])]
    forward, feeds = traced(ours, *arrays, shapes=shapes)
    runs.append((runnable(forward, RuleBook()), feeds))
    with emulated_cuda() if target == "cuda" else nullcontext():
        for graph, feeds in runs:
            found = loaded(graph, "portable" if target == "portable" else "native")[0](feeds)
            errors = [error(*pair) for pair in zip(found, exact, strict=False)]
            bounds = [max(TOLERANCE, 3 * error(*pair)) for pair in zip(single, exact, strict=True)]
            assert all(e <= b for e, b in zip(errors, bounds, strict=False)), (errors, bounds)


def some_open(chance, shape):
    return [chance.choice([n, f"n{axis}"]) for axis, n in enumerate(shape)]


REDUCTIONS = {
    "ReduceSum": torch.sum,
    "ReduceMean": torch.mean,
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: (x * x).sum(*how).sqrt(),
    "ReduceSumSquare": lambda x, *how: (x * x).sum(*how),
    "ReduceLogSum": lambda x, *how: x.sum(*how).log(),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("seed", range(24))
def test_random_reductions(seed, target):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    kind, keepdims = [*REDUCTIONS][seed % len(REDUCTIONS)], chance.choice([True, False])
    long = chance.choice([[1 << 16], [65_537], [250, 251], [3, 20_000]])
    sizes = [(n, True) for n in long]
    sizes += [(chance.choice([1, 2, 3]), chance.choice([True, False])) for _ in range(2)]
    chance.shuffle(sizes)
    shape, axes = (
        [n for n, _ in sizes],
        [axis for axis, (_, is_summed) in enumerate(sizes) if is_summed],
    )
    assert_as_exact_as_pytorch(
        lambda x: op[kind](x, axes, keepdims=int(keepdims)),
        lambda x: REDUCTIONS[kind](x, axes, keepdims),
        [chance.choice([flat, flat, offset])(rng, shape)],
        target,
        rng,
        [some_open(chance, shape)],
    )


def batch_norm(x, scale, bias):
    return op.BatchNormalization(x, scale, bias, bias, scale, training_mode=1, outputs=3)[0]


MEAN, VARIANCE = np.full(4, 100, np.float32), np.ones(4, np.float32)
IMAGES, CHANNELS = (2, 4, 192, 256), [(4,), (4,)]
# Ours, PyTorch's, and the shapes of the weights.
LAYERS = {
    "instance norm": (
        op.InstanceNormalization,
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        CHANNELS,
    ),
    "group norm": (
        lambda *inputs: op.GroupNormalization(*inputs, num_groups=2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        CHANNELS,
    ),
    "batch norm": (batch_norm, lambda x, w, b: F.batch_norm(x, None, None, w, b, True), CHANNELS),
    "frozen batch norm": (
        lambda *inputs: op.BatchNormalization(*inputs, MEAN, VARIANCE),
        lambda x, w, b: F.batch_norm(x, x.new_tensor(MEAN), x.new_tensor(VARIANCE), w, b),
        CHANNELS,
    ),
    "layer norm": (
        lambda *inputs: op.LayerNormalization(*inputs, axis=2),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [IMAGES[2:]] * 2,
    ),
    "layer norm of rows": (
        op.LayerNormalization,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        [IMAGES[3:]] * 2,
    ),
    "rms norm": (
        lambda x, w: x / op.Sqrt((x * x).mean([2, 3], keepdims=True) + 1e-5) * w,
        lambda x, w: x / ((x * x).mean((2, 3), True) + 1e-5).sqrt() * w,
        [IMAGES[3:]],
    ),
    "bias": (lambda x, b: x + b, torch.add, [(4, 1, 1)]),
    "global average": (op.GlobalAveragePool, lambda x: x.mean((2, 3), True), []),
    "running sum": (lambda x: x.flatten().cumsum(), lambda x: x.flatten().cumsum(0), []),
    "softmax": (
        lambda x: op.LogSoftmax(x.reshape([2, -1])),
        lambda x: x.reshape(2, -1).log_softmax(1),
        [],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "channels last", "portable"])
@pytest.mark.parametrize("values", [flat, offset])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, values, target):
    (ours, theirs, weights), rng = LAYERS[name], np.random.default_rng(0)
    arrays = [values(rng, IMAGES), *(1 + rng.random(shape, np.float32) for shape in weights)]
    shapes = [("batch", *IMAGES[1:]), *weights]

    def after_pool(x, *weights):
        return ours(op.MaxPool(x, kernel_shape=[1, 1]), *weights)

    if target == "channels last":
        assert_as_exact_as_pytorch(after_pool, theirs, arrays, "native", rng, shapes)
    else:
        assert_as_exact_as_pytorch(ours, theirs, arrays, target, rng, shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 1 << 18), [1]), ((1 << 13, 2), [0]), ((600, 2, 40), [0, 2])]
)
def test_sums_on_cuda(shape, axes):
    """Of rows that a kernel goes on to use, of columns, and of channels."""
    x = np.full(shape, 1.1, np.float32)
    graph, feeds = traced(lambda x: x / x.sum(axes, keepdims=True), x)
    with emulated_cuda():
        (found,) = loaded(graph)[0](feeds)
    assert error(found, x / x.sum(tuple(axes), np.float64, keepdims=True)) < 5e-7


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "portable", "cuda"])
def test_a_sum_keeps_infinities_and_nan(target):
    x = np.ones((4, 640), np.float32)
    x[0, 3], x[1, 9], x[2, 5], x[3, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    graph, feeds = traced(lambda x, y: (x.sum(1), y.sum(0), x - x.mean(1, keepdims=True)), x, x.T)
    with emulated_cuda() if target == "cuda" else nullcontext():
        *sums, centred = loaded(graph, "portable" if target == "portable" else "native")[0](feeds)
    np.testing.assert_equal(sums, [[np.inf, -np.inf, np.nan, np.nan]] * 2)
    np.testing.assert_equal(centred[:, -1], [-np.inf, np.inf, np.nan, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("groups", [1, 16])
def test_weight_gradients_of_convolutions(groups, target):
    rng = np.random.default_rng(0)
    x = torch.tensor(flat(rng, (4, 16, 96, 96)))
    assert_as_exact_as_pytorch(
        lambda w: op.Conv(x.numpy(), w, pads=[1] * 4, group=groups),
        lambda w: F.conv2d(x.to(w.dtype), w, padding=1, groups=groups),
        [rng.standard_normal((16, 16 // groups, 3, 3), np.float32)],
        target,
        rng,
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_a_loss_and_the_norm_that_clips_its_gradient(kernels):
    """Each element of the gradient is the same, so clipping makes it 1 over the root of `size`."""
    size = 1 << 20
    model = parse(
        f"g (float[b, {size}] x) => (float[b, {size}] y) {{ y = Add(x, w) }}",
        w=np.zeros(size, np.float32),
    )
    x, optimizer = np.full((2, size), 1100, np.float32), optim.SGD(lr=1, clip_norm=1)
    with Trainer(model, "mse", optimizer=optimizer, train=["w"], kernels=kernels) as trainer:
        assert trainer.step((x, 0 * x)) == pytest.approx(1100**2, rel=1e-6)
        np.testing.assert_allclose(trainer.parameters["w"], -(size**-0.5), rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("values", [flat, offset])
def test_a_written_graph_in_a_plain_session(values):
    rng, (_, theirs, weights) = np.random.default_rng(0), LAYERS["group norm"]
    arrays = [values(rng, IMAGES), *(1 + rng.random(shape, np.float32) for shape in weights)]
    model = parse(
        """g (float[n, 4, h, w] x, float[4] scale, float[4] bias) => (float[n, 4, h, w] y) {
            y = GroupNormalization<num_groups = 2>(x, scale, bias) }"""
    )
    feed, dy = dict(zip(["x", "scale", "bias"], arrays, strict=True)), offset(rng, IMAGES) / 100
    found = gradients(gradient_graph(model, wrt=[*feed]), feed, y=dy).values()
    exact, single = (by_pytorch(theirs, arrays, dy, t)[1:] for t in (torch.float64, torch.float32))
    for ours, wide, narrow in zip(found, exact, single, strict=True):
        assert error(ours, wide) <= max(TOLERANCE, 3 * error(narrow, wide))


HIDDEN_SUMS = {
    "MeanVarianceNormalization": (
        op.MeanVarianceNormalization,
        lambda x: (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True),
    ),
    "LpNormalization": (
        lambda x: op.LpNormalization(x.flatten()),
        lambda x: x.ravel() / np.linalg.norm(x.ravel()),
    ),
    "GlobalLpPool": (op.GlobalLpPool, lambda x: np.sqrt((x * x).sum((2, 3), keepdims=True))),
    "ReduceLogSumExp": (
        lambda x: op.ReduceLogSumExp(x, keepdims=0),
        lambda x: np.log(np.exp(x).sum()),
    ),
    "NegativeLogLikelihoodLoss": (
        lambda x: op.NegativeLogLikelihoodLoss(x, np.zeros((2, *IMAGES[2:]), np.int64)),
        lambda x: -x[:, 0].mean(),
    ),
}


@pytest.mark.parametrize("name", HIDDEN_SUMS)
def test_operators_that_no_gradient_passes(name):
    (ours, exactly), x = HIDDEN_SUMS[name], flat(np.random.default_rng(0), IMAGES)
    graph, feeds = traced(ours, x)
    assert error(loaded(graph, "portable")[0](feeds)[0], exactly(x.astype(np.float64))) < TOLERANCE
