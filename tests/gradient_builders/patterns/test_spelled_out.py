"""Fusions happen where they should. The table of samples checks their values."""

from collections import Counter

import numpy as np
import pytest

import ortgrad
from tests.gradient_builders.sample import floats
from tests.gradient_builders.samples import spelled_out as layers
from tests.graphs import gradients, parse
from tests.oracle import assert_close, assert_gradients, session


def operators(body, wrt="x", **options):
    model = layers.layer("layer", body).model()
    built = ortgrad.gradient_graph(model, wrt=wrt, **options)
    return Counter(node.op_type for node in built.model.graph.node)


@pytest.mark.parametrize(
    ("body", "fused"), [(layers.TANH_GELU, "Gelu"), (layers.LAYER_NORM, "LayerNormalization")]
)
def test_a_spelled_out_layer_becomes_its_operator(body, fused):
    assert operators(body, target="cuda")[fused] == 1  # for the CPU, a norm is spelled out again


@pytest.mark.parametrize("body", [layers.GELU, layers.SILU, layers.RMS_NORM])
def test_the_short_derivative_has_fewer_nodes(body):
    inner = "s" if body == layers.SILU else "d"
    assert operators(body).total() < operators(body, wrt=["x", inner]).total()


@pytest.mark.parametrize(
    "options",
    [{"stop": "b"}, {"wrt": "b"}, {"wrt": "half"}, {"rules": {"Tanh": lambda ctx, dy: dy}}],
)
def test_what_the_user_singles_out_is_not_fused_away(options):
    assert "Gelu" not in operators(layers.TANH_GELU, **options)


def test_an_inner_tensor_with_another_reader_gets_both_gradients():
    body = layers.GELU.replace("y = Mul(d, half)", "g = Mul(d, half) y = Mul(g, b)")
    sample = layers.layer("layer", body)
    assert_gradients(sample.model(), sample.feed())


def test_a_row_of_minus_infinity_has_a_zero_gradient():
    x = np.array([[-np.inf, -np.inf], [0, np.log(3)]], np.float32)
    model = layers.layer("layer", layers.SAFE_SOFTMAX, x=x).model()
    seed = floats(2, 2)
    results = session(ortgrad.gradient_graph(model, wrt="x").model)({"x": x, "y_grad": seed})
    slope = 0.25 * 0.75 * (seed[1, 0] - seed[1, 1])
    assert_close(results["x_grad"], np.array([[0, 0], [slope, -slope]]), 1e-6)


class TestALearnedExponentThatStartsWhole:
    """As in generalised mean pooling. It is not in `wrt`, yet must not be taken for a constant."""

    x = np.float32([0.5, 2])
    model = parse("m (float[n] x) => (float[n] y) { y = Pow(x, w) }", w=np.float32([3]))
    mixed_derivative = (x**2 * (1 + 3 * np.log(x))).sum(keepdims=True)

    def test_it_can_be_fed(self):
        built = ortgrad.gradient_graph(self.model, wrt="x", weights_as_inputs=True)
        found = gradients(built, {"x": self.x, "w": np.float32([4])}, y=np.ones(2, np.float32))
        assert_close(found["x"], 4 * self.x**3, 1e-6)

    def test_it_can_be_differentiated_later(self):
        first = ortgrad.gradient_graph(self.model, wrt="x", seed_with_ones=True)
        second = ortgrad.gradient_graph(first, "x_grad", seed_with_ones=True)
        assert_close(gradients(second, {"x": self.x})["w"], self.mixed_derivative, 1e-6)

    def test_it_learns_from_a_loss_that_holds_a_gradient(self):
        with ortgrad.Trainer(self.model, lambda y, x: ortgrad.grad(y, x).sum()) as trainer:
            assert_close(trainer.gradients({"x": self.x})["w"], self.mixed_derivative, 1e-6)


@pytest.mark.parametrize(("wrt", "first"), [("x", "MaxPool"), (["x", "r"], "Relu")])
def test_a_relu_moves_behind_a_pool_unless_it_is_asked_for(wrt, first):
    model = parse(layers.RELU_AND_POOL.replace("()", "(float[1, 1, 6] x)", 1))
    built = ortgrad.gradient_graph(model, wrt=wrt)
    assert next(n.op_type for n in built.model.graph.node if n.input[:1] == ["x"]) == first
    x = np.array([[[-1, 0, -2, 3, 3, 5]]], np.float32)
    found = gradients(built, {"x": x}, y=np.array([[[1, 2, 3, 4]]], np.float32))
    assert found["x"].ravel().tolist() == [0, 0, 0, 3, 0, 4]
