import numpy as np
import pytest
from numpy.testing import assert_allclose

import ortgrad
from gradient_builders.core import DataType, Spec, placeholder
from ortgrad import OrtgradError, op
from tests.graphs import normal, parse

X, W = normal(3, 2), normal(2)


def penalty(y, x):
    slope = ortgrad.grad(y, x)
    return (slope * slope).sum()


def weight_gradient(body, loss=penalty, **options):
    model = parse(f"m (float[n, 2] x) => (float[n, 2] y) {{ {body} }}", w=W)
    optimizer = ortgrad.optim.SGD(lr=1.0)
    with ortgrad.Trainer(model, loss, optimizer, train="w", threads=1, **options) as trainer:
        trainer.step({"x": X})
        return W - trainer.parameters["w"]


def slope_by_w(function):
    """By a complex step, which is exact."""
    return function(W + 1e-20j * np.ones(2)).sum(axis=0).imag * 1e20


def test_a_gradient_penalty():
    expected = slope_by_w(lambda w: (w * np.cos(X * w)) ** 2)
    assert_allclose(weight_gradient("z = Mul(x, w)  y = Sin(z)"), expected, rtol=1e-4)


def test_it_uses_the_rules_of_the_enclosing_call():
    rules = {"Round": lambda ctx, dy: 3 * dy}
    assert_allclose(weight_gradient("z = Mul(x, w)  y = Round(z)", rules=rules), 54 * W, rtol=1e-5)


def test_stop_holds_in_both_differentiations_after_a_fused_layer():
    body = "z = Mul(x, w)  g = Sigmoid(z)  h = Mul(z, g)  s = Sin(h)  y = Mul(s, z)"
    s = np.sin(X * W / (1 + np.exp(-X * W)))
    assert_allclose(weight_gradient(body, stop="s"), (2 * W * s * s).sum(axis=0), rtol=1e-4)


def test_several_tensors_a_seed_and_zeros():
    def loss(y, x, z, idle):
        by_x, by_z, by_idle = ortgrad.grad(y, [x, z, idle], seed=x)
        return (by_x + by_z + by_idle).sum()

    expected = slope_by_w(lambda w: X * np.cos(X * w) * (w + 1))
    body = "z = Mul(x, w)  y = Sin(z)  idle = Cos(z)"
    assert_allclose(weight_gradient(body, loss), expected, rtol=1e-4)


def test_it_refuses_arrays_and_integers():
    x = placeholder(Spec(DataType.FLOAT, (2,)), "x")
    for other in (X, op.Shape(x)):
        with pytest.raises(OrtgradError, match="symbolic float tensors"):
            ortgrad.grad(x, other)
