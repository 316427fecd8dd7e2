"""Forms of what ONNX allows, and the runtime or ONNX's own inference gets wrong."""

import numpy as np
import pytest

import ortgrad
from gradient_builders.core import DataType, Spec, op, placeholder
from tests.gradient_builders.sample import Sample, Stored, floats
from tests.oracle import finite_differences, session


def cropping(roi):
    attrs = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    return Sample("Resize", floats(1, 1, 4, 4), roi, None, [1, 1, 3, 5], **attrs)


@pytest.mark.parametrize("given", [Stored, np.asarray])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_resize_takes_a_region_of_any_float_type(dtype, given):
    roi = np.float32([0, 0, 0.25, 0.125, 1, 1, 0.75, 0.875])
    sample, plain, seed = cropping(given(roi.astype(dtype))), cropping(roi), floats(1, 1, 3, 5)
    built = ortgrad.gradient_graph(sample.model(), wrt="in0")
    found = session(built.model)(sample.feed() | {built.seeds["out0"]: seed})
    expected = finite_differences(session(plain.model()), plain.feed(), {"out0": seed}, "in0")
    np.testing.assert_allclose(found[built.grads["in0"]], expected, atol=1e-3)


def test_a_reduction_over_an_empty_list_of_axes_is_a_scalar_on_cuda():
    sample = Sample("ReduceMean", floats(2, 3), np.zeros(0, np.int64), keepdims=0)
    mean, _ = ortgrad.gradient_graph(sample.model(), wrt="in0", target="cuda").to_ir().graph.outputs
    assert mean.shape == []


def test_a_spectrogram_is_one_sided_by_default():
    signal = placeholder(Spec(DataType.FLOAT, (2, 9, 1)))
    assert op.STFT(signal, 2, None, 4).shape == (2, 3, 3, 2)
