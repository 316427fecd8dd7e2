"""Functions whose gradient PyTorch guards as a whole, and that its exporters decompose."""

import warnings
from functools import cache

import numpy as np
import pytest

import ortgrad
from tests.graphs import gradients, parse
from tests.oracle import assert_gradients, session

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow

ZEROS = [[1, 2, -3], [0, 0, 0], [2, 2, 2], [0, 1, 0]]
FAR = [[-200, -90, -30], [-20, -18, -3], [0, 3, 18], [30, 90, 200]]
AXES = [[1, -2, 1, 0, 0, 0], [0, 0, 1, 1, -1, 0]]
SHARES = torch.tensor(ZEROS).abs() / 3
BY_MATMUL = "use_mm_for_euclid_dist"

BOTH = {
    "norm_3": (lambda x: x.norm(3, 1), ZEROS),
    "norm_half": (lambda x: x.norm(0.5, 1), ZEROS),
    "norm_negative": (lambda x: torch.linalg.vector_norm(x, -2, 1), ZEROS),
    "frobenius": (lambda x: torch.linalg.matrix_norm(x[1:2]), ZEROS),
    "normalize_3": (lambda x: F.normalize(x, 3, eps=0.1), ZEROS),
    "cdist_by_matmul": (lambda x: torch.cdist(x, x, compute_mode=BY_MATMUL), ZEROS),
    "pairwise_distance": (lambda x: F.pairwise_distance(x, 2 * x, eps=0), ZEROS),
    "std": (lambda x: x.std(1), ZEROS),
    "lp_pool": (lambda x: F.lp_pool1d(x[None], 2, 3), ZEROS),
    "generalised_mean": (lambda x: x.relu().pow(3).mean(1).pow(1 / 3), ZEROS),
    "atan2": (lambda x: torch.atan2(x[0], x[1]), AXES),
    "logsigmoid": (F.logsigmoid, FAR),
    "bce_with_logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, SHARES, reduction="none"),
        FAR,
    ),
}
CASES = {
    "torchscript": BOTH | {"cdist": (lambda x: torch.cdist(x, x), ZEROS)},
    "dynamo": BOTH
    | {
        "logaddexp": (lambda x: torch.logaddexp(x, x.flip(0)), FAR),
        "logaddexp2": (lambda x: torch.logaddexp2(x, x.flip(0)), FAR),
        "sinc": (torch.sinc, ZEROS),
        "xlogy": (lambda x: torch.xlogy(x.abs(), x.abs().ceil()), ZEROS),
    },
}


class AllCases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.functions = [function for function, _ in cases.values()]

    def forward(self, *inputs):
        return tuple(function(x) for function, x in zip(self.functions, inputs, strict=True))


@pytest.fixture(scope="module")
def differentiated(tmp_path_factory):
    """Each exporter runs once, on all its cases side by side."""

    @cache
    def run(exporter):
        cases, path = CASES[exporter], tmp_path_factory.mktemp(exporter) / "model.onnx"
        inputs = {name: torch.tensor(x, dtype=torch.float32) for name, (_, x) in cases.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                AllCases(cases).eval(),
                tuple(inputs.values()),
                path,
                dynamo=exporter == "dynamo",
                opset_version=18,
                input_names=[f"{name}_x" for name in cases],
                output_names=[f"{name}_y" for name in cases],
            )
        built = ortgrad.gradient_graph(path, wrt="*_x")
        rng, feed, expected = np.random.default_rng(0), {}, {}
        for name, x in inputs.items():
            y = cases[name][0](x.requires_grad_())
            seed = np.asarray(rng.uniform(0.5, 1.5, y.shape), np.float32)
            feed |= {f"{name}_x": x.detach().numpy(), built.seeds[f"{name}_y"]: seed}
            expected[name] = torch.autograd.grad(y, x, torch.tensor(seed))[0].numpy()
        results = session(built.model)(feed)
        return {name: (results[built.grads[f"{name}_x"]], expected[name]) for name in cases}

    return run


@pytest.mark.parametrize(("exporter", "name"), [(e, name) for e in CASES for name in CASES[e]])
def test_gradient_is_pytorchs(exporter, name, differentiated):
    found, expected = differentiated(exporter)[name]
    np.testing.assert_allclose(found, expected, 1e-3, 1e-5, equal_nan=False)


def model(nodes):
    constants = """<float zero = {0}, float one = {1}, float floor = {-100}, float third = {0.3333},
        int64[1] first = {0}>"""
    return parse(f"m (float[n] x, float[n] z) => (float[?] y) {constants} {{ {nodes} }}")


def slope(nodes, x):
    feed = {"x": np.float32(x), "z": np.zeros(len(x), np.float32)}
    return gradients(ortgrad.gradient_graph(model(nodes), wrt="x", seed_with_ones=True), feed)["x"]


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("p = Sigmoid(x) q = Sub(one, p) y = Log(q)", [-200, 0, 200], [0, -0.5, -1]),
        ("p = Sigmoid(x) n = Neg(p) q = Add(n, one) y = Log(q)", [0, 200], [-0.5, -1]),
        ("p = Sigmoid(x) q = Gather(p, first) y = Log(q)", [-200, 0], [1, 0]),
        ("p = Softmax(x) q = Gather(p, first) y = Log(q)", [-200, 0], [1, -1]),
        ("e = Exp(x) s = Add(one, e) y = Log(s)", [-200, 0, 200], [0, 0.5, 1]),
        ("a = Exp(x) b = Exp(z) s = Add(a, b) y = Log(s)", [-np.inf, 0, 200], [0, 0.5, 1]),
        ("l = Log(x) y = Max(l, floor)", [0, 0.5], [0, 2]),
        ("l = Log(x) y = Clip(l, floor)", [0, 0.5], [0, 2]),
        ("c = Greater(x, zero) r = Sqrt(x) y = Where(c, r, zero)", [-1, 0, 4], [0, 0, 0.25]),
        ("s = ReduceSum(x) y = Sqrt(s)", [0, 0], [0, 0]),
        ("a = Mul(x, x) b = Mul(z, z) s = Add(a, b) y = Sqrt(s)", [0, -3], [0, -1]),
        # These poles are real, and stay.
        ("y = Sqrt(x)", [0, 4], [np.inf, 0.25]),
        ("a = Mul(x, x) d = Sub(one, a) y = Sqrt(d)", [1, 0], [-np.inf, 0]),
    ],
)
def test_closed_forms(nodes, x, expected):
    np.testing.assert_allclose(slope(nodes, x), expected, atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Div(x, z) y = Atan(r)",
        "a = Exp(x) b = Exp(z) s = Add(a, b) y = Log(s)",
        "p = Sigmoid(x) q = Sub(one, p) l = Log(q) y = Mul(l, z)",
        "l = Log(z) m = Max(l, floor) y = Mul(m, x)",
        "c = Less(x, zero) r = Div(x, z) y = Where(c, z, r)",
        "a = Mul(x, x) s = ReduceSum(a) r = Sqrt(s) y = Mul(r, z)",
        "a = Abs(x) p = Pow(a, z) s = ReduceSum(p) y = Pow(s, third)",
    ],
)
def test_higher_derivatives(nodes):
    """The first elements are equal, which is a kink of Max but not of logaddexp."""
    feed = {"x": np.float32([0.8, -0.7, 1.2]), "z": np.float32([0.8, 1.5, 0.9])}
    assert_gradients(model(nodes), feed, order=3)


def test_second_derivatives_of_an_angle_on_an_axis():
    built = ortgrad.hvp(model("r = Div(x, z) y = Atan(r)"), wrt=["x", "z"])
    feed = {"x": np.float32([2]), "z": np.float32([0])}
    feed |= {built.seeds["x"]: np.float32([3]), built.seeds["z"]: np.float32([5])}
    results = session(built.model)(feed)
    mixed = 1 / 2**2  # the other two are 0 here
    np.testing.assert_allclose([results[built.grads[n]][0] for n in "xz"], [5 * mixed, 3 * mixed])


def test_the_curvature_of_a_distance_is_finite_at_zero():
    built = ortgrad.hvp(model("a = Mul(x, x) s = ReduceSum(a) y = Sqrt(s)"), wrt="x")
    feed = dict.fromkeys("xz", np.zeros(2, np.float32)) | {built.seeds["x"]: np.float32([1, 2])}
    assert session(built.model)(feed)[built.grads["x"]].tolist() == [0, 0]
