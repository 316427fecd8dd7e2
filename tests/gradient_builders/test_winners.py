"""The largest element gets its gradient, however the runtime rounds the forward result."""

import numpy as np
import pytest

import ortgrad
from tests.graphs import gradients, normal, parse

X = normal(2, 4, dtype=np.float16)
SLOPE = 1 - np.tanh(X.astype(np.float64)) ** 2


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Max(t, x)", np.where(X < 0, SLOPE, 1)),
        ("Min(t, x)", np.where(X > 0, SLOPE, 1)),
        ("ReduceMax(t)", SLOPE * np.equal(X, X.max())),
    ],
)
def test_half_precision_that_the_cpu_partly_runs_in_single(node, expected):
    model = parse(f"g (float16[n, 4] x) => (float16[?, ?] y) {{ t = Tanh(x) y = {node} }}")
    built = ortgrad.gradient_graph(model, wrt="x", seed_with_ones=True)
    np.testing.assert_allclose(gradients(built, {"x": X})["x"], expected, atol=2e-3)
