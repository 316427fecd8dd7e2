import numpy as np
import pytest

import ortgrad
from tests.gradient_builders.sample import Sample, Stored, positive
from tests.oracle import session


@pytest.mark.parametrize("ratio", [None, 0.25])
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_gradient_uses_the_mask_of_the_same_run(ratio, outputs, device):
    x, seed = positive(400), positive(400, salt=1)
    stored = ratio and Stored(np.array(ratio, np.float32))
    sample = Sample("Dropout", x, stored, Stored(np.array(True)), outputs=outputs, seed=1)
    built = ortgrad.gradient_graph(sample.model(), wrt="in0", target=device)
    run = session(built.model, device=device)
    for _ in range(2):
        results = run({"in0": x, built.seeds["out0"]: seed})
        assert np.mean(results["out0"] == 0) == pytest.approx(ratio or 0.5, abs=0.1)
        np.testing.assert_allclose(results[built.grads["in0"]], seed * results["out0"] / x, 1e-6)
