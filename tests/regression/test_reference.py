"""The comparison itself: PyTorch's gradients belong to the file's weights, and errors are seen."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from models.zoo import ARCHITECTURES
from tests.regression.compare import assert_same_gradients, plain_session, random_seed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "lstm_tagger", "unet"])  # tied, reordered, and as it is
def test_the_twins_gradients_match_a_finite_difference_of_the_file(name):
    from models.twin import Twin

    architecture = ARCHITECTURES[name]
    model = onnx.load(architecture.export())
    twin = Twin(architecture.module(), model)
    inputs = architecture.inputs()
    output = twin.run(inputs)
    seed = random_seed(output.shape)
    gradients = twin.gradients(output, seed)
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
    uphill = twin.spread({name: gradient / norm for name, gradient in gradients.items()})

    def value_after(step):
        moved = onnx.load(architecture.export())
        for tensor in moved.graph.initializer:
            weight = numpy_helper.to_array(tensor) + step * uphill[tensor.name]
            tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
        return np.sum(plain_session(moved).run(None, inputs)[0] * seed, dtype=np.float64)

    assert (value_after(1e-3) - value_after(-1e-3)) / 2e-3 == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize("factor", [1.002, 0.0, np.nan])
def test_a_small_gradient_that_is_wrong_is_caught_beside_a_large_one(factor):
    expected = {"large": np.full(4, 100.0), "small": np.ones(4)}
    with pytest.raises(AssertionError, match="small is off"):
        assert_same_gradients({**expected, "small": factor * expected["small"]}, expected)
