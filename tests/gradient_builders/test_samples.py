"""Every row of the table, against finite differences of its forward model."""

import numpy as np
import onnx.reference
import pytest

from tests.gradient_builders.samples import all_samples
from tests.oracle import assert_gradients

SAMPLES = all_samples()


def reference_forward(model):
    evaluator = onnx.reference.ReferenceEvaluator(model)
    names = evaluator.output_names
    return lambda feed: dict(zip(names, map(np.asarray, evaluator.run(None, feed)), strict=True))


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name, device):
    sample = SAMPLES[name]
    models = [sample.model(), sample.model(dynamic=True)]
    forward = reference_forward(models[0]) if sample.reference else None
    assert_gradients(models, sample.feed(), order=sample.order, forward=forward, device=device)
