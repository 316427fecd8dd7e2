"""Files that hold ONNX's own Gradient operator, against closed forms."""

import numpy as np
import pytest

import ortgrad
from tests.graphs import gradients, normal, parse
from tests.oracle import session

A, B, W = normal(3), normal(3, seed=1), normal(3, seed=2)


def model(body):
    body = body.replace("Gradient", "ai.onnx.preview.training.Gradient")
    forward = "h = Mul(a, w) s = Sin(h) c = Mul(s, b)"
    found = parse(f"g (float[3] a, float[3] b) => (float[3] y) {{ {forward} {body} }}", w=W)
    found.opset_import.add(domain="ai.onnx.preview.training", version=1)
    return found


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('y = Gradient<xs = ["a"], zs = ["w", "b"], y = "c">(a, w, b)', np.cos(A * W) * W * B),
        ('"", y = Gradient<xs = ["h", "b"], y = "c">(h, b)', np.sin(A * W)),
        ('y, z = Gradient<xs = ["h", "b"], y = "c">(a, a)', np.cos(A) * A),
        (
            'd = Gradient<xs = ["h"], zs = ["b"], y = "c">(h, b) '
            'y = Gradient<xs = ["h"], zs = ["b"], y = "d">(h, b)',
            -np.sin(A * W) * B,
        ),
    ],
    ids=["inputs", "inner", "other_values", "twice"],
)
def test_the_node_is_computed_in_standard_operators(body, expected):
    built = ortgrad.gradient_graph(model(body), wrt="a", seed_with_ones=True)
    np.testing.assert_allclose(session(built.model)({"a": A, "b": B})["y"], expected, rtol=1e-5)


def test_a_gradient_passes_through_the_node():
    source = model('y = Gradient<xs = ["h"], zs = ["b"], y = "c">(h, b)')
    found = gradients(ortgrad.gradient_graph(source), {"a": A, "b": B}, y=W)
    np.testing.assert_allclose(found["w"], -W * np.sin(A * W) * A * B, rtol=1e-5)


def test_a_trainer_fits_what_the_node_gives():
    source = model('y = Gradient<xs = ["h"], zs = ["b"], y = "c">(h, b)')
    with ortgrad.Trainer(source, "mse") as trainer:
        found = trainer.gradients({"a": A, "b": B, "target": W})["w"]
    dy = 2 * (np.cos(A * W) * B - W) / 3
    np.testing.assert_allclose(found, -dy * np.sin(A * W) * A * B, rtol=1e-5)


def test_a_name_that_the_model_lacks_is_refused():
    with pytest.raises(ortgrad.OrtgradError, match='names "loss"'):
        ortgrad.gradient_graph(model('y = Gradient<xs = ["a"], y = "loss">(a)'))
