"""Every row of the table, against finite differences of its forward model."""

import numpy as np
import onnx
import pytest

from tests.gradient_builders.samples import all_samples
from tests.oracle import assert_gradients, reference_forward, session

SAMPLES = all_samples()


def declare_output_ranks(models, results):
    """A valid model does, and where axes come at run time nothing else can tell them."""
    for output in (output for model in models for output in model.graph.output):
        if isinstance(y := results[output.name], np.ndarray) and not output.HasField("type"):
            kind = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * y.ndim))


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, device):
    sample = SAMPLES[name]
    models = [sample.model(), sample.model(dynamic=True)]
    forward = reference_forward(models[0]) if sample.reference else session(models[0], False)
    declare_output_ranks(models, forward(sample.feed()))
    assert_gradients(models, sample.feed(), order=sample.order, forward=forward, device=device)
