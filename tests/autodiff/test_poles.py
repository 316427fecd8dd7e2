"""A mask removes an infinite gradient however far that has come, and otherwise only multiplies."""

import numpy as np
import pytest

import ortgrad
from tests.graphs import gradients, normal, parse

X = np.float32([[-1, -2], [0.5, 0.5]])
WEIGHTS = {"w": np.eye(2, dtype=np.float32) + 1, "v": normal(2, 2)}


def model(nodes):
    constants = "<float one = {1}, float eps = {0.001}, int64 once = {1}, bool yes = {1}>"
    return parse(f"m (float[n, 2] x) => (float[n, 2] y) {constants} {{ {nodes} }}", **WEIGHTS)


def inside_loop(nodes, result):
    header = "(int64 i, bool c, float[n, 2] s) => (bool k, float[n, 2] t)"
    return f"{result} <body = b {header} {{ k = Identity(c) {nodes} }}>"


LONG_WAY = " ".join(f"r{i + 1} = Neg(r{i})" for i in range(40))
ROOT = 0.5 / np.sqrt(0.5)


@pytest.mark.parametrize(
    ("nodes", "slope"),
    [
        (f"r0 = Relu(x) {LONG_WAY} y = Sqrt(r40)", ROOT),
        ("r = Relu(x) a = Add(r, one) b = Sub(a, one) c = Mul(b, one) y = Sqrt(c)", ROOT),
        ("r = Relu(x) a = Gemm(r, w) y = Sqrt(a)", 3 * 0.5 / np.sqrt(1.5)),
        ("r = Relu(x) a = Sub(one, r) b = Relu(a) y = Acos(b)", 1 / np.sqrt(0.75)),
        ("r = Relu(x) " + inside_loop("t = Sqrt(s)", "y = Loop(once, yes, r)"), ROOT),
        (inside_loop("t = Relu(s)", "r = Loop(once, yes, x)") + " y = Sqrt(r)", ROOT),
    ],
    ids=["far", "arithmetic", "matmul", "two-masks", "out-of-a-loop", "into-a-loop"],
)
def test_a_dead_unit_has_no_gradient(nodes, slope):
    built = ortgrad.gradient_graph(model(nodes), wrt="x", seed_with_ones=True)
    np.testing.assert_allclose(gradients(built, {"x": X})["x"], [[0, 0], [slope, slope]], 1e-5)


def test_an_infinite_output_gradient_is_masked():
    built = ortgrad.gradient_graph(model("y = Relu(x)"), wrt="x")
    seed = np.float32([[np.inf, np.nan], [2, 3]])
    assert gradients(built, {"x": X}, y=seed)["x"].tolist() == [[0, 0], [2, 3]]


@pytest.mark.parametrize(
    ("head", "wrt"),
    [
        ("y = Log(h)", ["w", "v"]),  # an infinity would spoil the gradient of v anyway
        ("y = Div(h, eps)", "x"),
        ("s = Mul(h, h) t = Add(s, eps) u = Sqrt(t) y = Div(h, u)", "x"),
        ("n = ReduceL2(h) m = Clip(n, eps) y = Div(h, m)", "x"),
    ],
)
def test_masks_multiply_where_that_is_safe(head, wrt):
    nodes = f"a = Gemm(x, w) r = Relu(a) h = Gemm(r, v) {head}"
    graph = ortgrad.gradient_graph(model(nodes), wrt=wrt).model.graph
    (mask,) = (node.output[0] for node in graph.node if node.op_type == "Greater")
    assert [node.op_type for node in graph.node if mask in node.input] == ["Cast"]
