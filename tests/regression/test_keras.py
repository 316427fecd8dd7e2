"""A Keras network through tf2onnx, against the gradients that TensorFlow gave for it."""

from pathlib import Path

import numpy as np
import pytest

import ortgrad
from tests.regression.compare import assert_same_gradients, plain_session, run_gradient_graph

FOLDER = Path(__file__).parents[2] / "models" / "keras"


@pytest.mark.parametrize("batch", [1, 3])
def test_gradients_match_tensorflow(batch):
    with np.load(FOLDER / f"batch{batch}.npz") as recorded:
        expected = dict(recorded)
    x, seed, logits = (expected.pop(name) for name in ("x", "seed", "logits"))

    built = ortgrad.gradient_graph(FOLDER / "model.onnx")

    output, gradients = run_gradient_graph(built, plain_session(built.model), {"x": x}, seed)
    np.testing.assert_allclose(output, logits, rtol=1e-3, atol=1e-4)
    assert_same_gradients(gradients, expected)
