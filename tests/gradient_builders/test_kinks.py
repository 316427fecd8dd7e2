"""Kinks, ties, poles and extreme values, where finite differences cannot judge and PyTorch does."""

import numpy as np
import pytest

import ortgrad
from tests.gradient_builders.sample import Sample
from tests.oracle import is_float, random_seeds, session

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow


def f32(values):
    return np.array(values, np.float32)


def chain(nodes, **inputs):
    return Sample.text("chain", f"g () => (y) {{ {nodes} }}", **inputs)


KINKS = f32([-3, -1, -0.5, 0, 0.5, 1, 3])
HUGE = f32([-1e4, -300, -30, -9, 0, 9, 30, 300, 1e4])
TIES = f32([[1, 3, 3], [0, 0, 0], [2, -1, -1]])
LOGITS = f32([[1e4, 1e4 - 1, -1e4], [-3e4, -3e4, -3e4], [0, -np.inf, 1]])
INDEX = np.array([[0, 0, 1], [2, 2, 2], [0, 1, 1]])
TARGET = np.array([2, 0, 2])


def scatter(reduction):
    return lambda x, at, updates: x.scatter_reduce(1, at, updates, reduction)


CASES = {
    "Abs": (Sample("Abs", KINKS), torch.abs),
    "Relu": (Sample("Relu", KINKS), F.relu),
    "LeakyRelu": (Sample("LeakyRelu", KINKS), F.leaky_relu),
    "PRelu": (Sample("PRelu", KINKS, f32([0.3])), F.prelu),
    "Elu": (Sample("Elu", HUGE, alpha=0.5), lambda x: F.elu(x, 0.5)),
    "Selu": (Sample("Selu", HUGE), F.selu),
    "Celu": (Sample("Celu", HUGE, alpha=0.5), lambda x: F.celu(x, 0.5)),
    "HardSigmoid": (Sample("HardSigmoid", KINKS, alpha=1 / 6), F.hardsigmoid),
    "HardSwish": (Sample("HardSwish", KINKS), F.hardswish),
    "Shrink": (Sample("Shrink", KINKS, bias=0.5), F.softshrink),
    "ThresholdedRelu": (Sample("ThresholdedRelu", KINKS), lambda x: F.threshold(x, 1, 0)),
    "Softplus": (Sample("Softplus", HUGE), F.softplus),
    "Softsign": (Sample("Softsign", HUGE), F.softsign),
    "Sigmoid": (Sample("Sigmoid", HUGE), torch.sigmoid),
    "Tanh": (Sample("Tanh", HUGE), torch.tanh),
    "Mish": (Sample("Mish", HUGE), F.mish),
    "Gelu": (Sample("Gelu", HUGE), F.gelu),
    "Gelu-tanh": (
        Sample("Gelu", HUGE, approximate="tanh"),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    "Clip": (Sample("Clip", KINKS, f32(-1), f32(0.5)), torch.clamp),
    "Clip-crossed": (Sample("Clip", KINKS, f32(1), f32(-1)), torch.clamp),
    "Max": (Sample("Max", TIES, f32([1, 0, 3])), torch.maximum),
    "Min": (Sample("Min", TIES, f32(0)), torch.minimum),
    "ReduceMax": (Sample("ReduceMax", TIES, [1], keepdims=0), lambda x: x.amax(1)),
    "ReduceMin": (Sample("ReduceMin", TIES, keepdims=0), torch.min),
    "ReduceL1": (Sample("ReduceL1", TIES, [1], keepdims=0), lambda x: x.norm(1, 1)),
    "ReduceL2": (Sample("ReduceL2", TIES, [1], keepdims=0), lambda x: x.norm(2, 1)),
    "ReduceProd": (Sample("ReduceProd", TIES, [0], keepdims=0), lambda x: x.prod(0)),
    "ReduceLogSumExp": (
        Sample("ReduceLogSumExp", LOGITS, [1], keepdims=0),
        lambda x: x.logsumexp(1),
    ),
    "Softmax": (Sample("Softmax", LOGITS), lambda x: x.softmax(-1)),
    "LogSoftmax": (Sample("LogSoftmax", LOGITS), lambda x: x.log_softmax(-1)),
    "CrossEntropy": (Sample("SoftmaxCrossEntropyLoss", LOGITS, TARGET), F.cross_entropy),
    "CrossEntropy-all-ignored": (
        Sample("SoftmaxCrossEntropyLoss", TIES, np.full(3, -100), ignore_index=-100),
        F.cross_entropy,
    ),
    "Pow-at-zero": (Sample("Pow", f32([0, 0, 0, 2]), f32([0, 1, 2.5, 0])), torch.pow),
    "Mod": (Sample("Mod", f32([4, -4, 5]), f32([2, 2, -5]), fmod=1), torch.fmod),
    "ScatterMax": (
        Sample("ScatterElements", TIES, INDEX, TIES, axis=1, reduction="max"),
        scatter("amax"),
    ),
    "ScatterMul": (
        Sample("ScatterElements", TIES, INDEX, TIES.T.copy(), axis=1, reduction="mul"),
        scatter("prod"),
    ),
    "root-of-Relu": (chain("r = Relu (x) y = Sqrt (r)", x=KINKS), lambda x: x.relu().sqrt()),
    "norm-of-Relu": (
        chain("r = Relu (x) s = Mul (r, r) t = ReduceSum (s) y = Sqrt (t)", x=-abs(KINKS)),
        lambda x: x.relu().square().sum(0, keepdim=True).sqrt(),
    ),
    "root-of-moved-Relu": (
        chain("r = Relu (x) c = Concat <axis = 0> (r, r) y = Sqrt (c)", x=KINKS),
        lambda x: x.relu().repeat(2).sqrt(),
    ),
    "root-of-Clip": (
        chain("r = Clip (x, low) y = Sqrt (r)", x=f32([-1, 4]), low=f32(0)),
        lambda x, low: x.clamp(low).sqrt(),
    ),
    "root-of-Max": (
        chain("r = Max (x, low) y = Sqrt (r)", x=f32([-1, 4]), low=f32(0)),
        lambda x, low: x.maximum(low).sqrt(),
    ),
    "BatchNorm-off-centre": (
        chain(
            "y, m, v = BatchNormalization <training_mode = 1> (x, s, b, b, s)",
            x=TIES + 100,
            s=f32([1, 2, 3]),
            b=f32([0, 1, 0]),
        ),
        lambda x, s, b: F.batch_norm(x, None, None, s, b, training=True),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_is_pytorchs(name, device):
    sample, function = CASES[name]
    feed = sample.feed()
    wrt = [name for name, x in feed.items() if is_float(x)]
    tensors = {
        name: torch.tensor(x, dtype=torch.float64, requires_grad=True)
        if name in wrt
        else torch.tensor(x)
        for name, x in feed.items()
    }
    y = function(*tensors.values())
    built = ortgrad.gradient_graph(sample.model(dynamic=True), wrt=wrt, target=device)
    (seed_name,) = built.seeds.values()
    seed = random_seeds({seed_name: y.detach().float().numpy()}, np.random.default_rng(0))
    y.backward(torch.tensor(seed[seed_name]))
    results = session(built.model, device=device)(feed | seed)
    for name in wrt:
        expected = tensors[name].grad.numpy()
        np.testing.assert_allclose(results[built.grads[name]], expected, 1e-4, 2e-5, err_msg=name)
