import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import ortgrad
from ortgrad import OrtgradError
from tests.graphs import gradients, normal, parse

W, X, DW, DX = normal(4, 3), normal(2, 4), normal(4, 3, seed=1), normal(2, 4, seed=1)
MODEL = parse(
    "m (float[n, 4] x, float[2] idle) => (float[n, 3] y) { z = MatMul(x, w)  y = Sin(z) }", w=W
)
FEED, WRT = {"x": X, "idle": normal(2)}, ["x", "w", "idle"]
Z, DZ = X @ W, DX @ W + X @ DW


def run(built, feed=FEED, **seeds):
    onnx.checker.check_model(built.model, full_check=True)
    return gradients(built, feed, **seeds)


def test_jvp():
    tangents = run(ortgrad.jvp(MODEL, ["y", "z"], WRT), x=DX, w=DW, idle=normal(2))
    assert_allclose(tangents["z"], DZ, atol=1e-5)
    assert_allclose(tangents["y"], np.cos(Z) * DZ, atol=1e-5)


def test_hvp():
    products = run(ortgrad.hvp(MODEL, wrt=WRT), x=DX, w=DW, idle=normal(2))
    assert_allclose(products["x"], -np.sin(Z) * DZ @ W.T + np.cos(Z) @ DW.T, atol=1e-5)
    assert_allclose(products["w"], -X.T @ (np.sin(Z) * DZ) + DX.T @ np.cos(Z), atol=1e-5)
    assert_allclose(products["idle"], [0, 0])


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_jacobian(rows):
    x = X[:rows]
    jacobians = run(ortgrad.jacobian(MODEL, wrt=WRT), FEED | {"x": x})
    by_x = np.einsum("nj,nm,ij->njmi", np.cos(x @ W), np.eye(rows), W)
    assert_allclose(jacobians["x"], by_x, atol=1e-5)
    assert_allclose(
        jacobians["w"], np.einsum("nj,ni,jk->njik", np.cos(x @ W), x, np.eye(3)), atol=1e-5
    )
    assert jacobians["idle"].shape == (rows, 3, 2)


def test_the_jacobian_of_a_gradient_graph_is_the_hessian():
    gradient = ortgrad.gradient_graph(MODEL, wrt="x", seed_with_ones=True)
    hessian = run(ortgrad.jacobian(gradient, "x_grad", "x"))["x"]
    assert_allclose(hessian, np.einsum("nj,ij,kj,nm->nimk", -np.sin(Z), W, W, np.eye(2)), atol=1e-5)


def test_a_jacobian_is_of_one_tensor():
    with pytest.raises(OrtgradError, match="Choose among"):
        ortgrad.jacobian(MODEL, ["y", "z"])


def test_rules_and_stop_apply():
    built = ortgrad.jvp(MODEL, wrt="x", rules={"Sin": lambda ctx, dy: 2 * dy})
    assert_allclose(run(built, x=DX)["y"], 2 * DX @ W, atol=1e-5)
    assert not run(ortgrad.jvp(MODEL, wrt="x", stop="z"), x=DX)["y"].any()


def test_jvp_through_fused_and_lowered_operators():
    model = parse("m (float[n, 4] x) => (y) { s = Sigmoid(x)  h = Mul(x, s)  y = Mish(h) }")

    def forward(x):
        h = x / (1 + np.exp(-x))
        return h * np.tanh(np.log1p(np.exp(h)))

    expected = forward(X + 1e-20j * DX.astype(float)).imag * 1e20
    assert_allclose(
        gradients(ortgrad.jvp(model, wrt="x"), {"x": X}, x=DX)["y"], expected, atol=1e-5
    )
