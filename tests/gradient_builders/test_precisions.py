"""The table of samples in float64 and float16, wherever the runtime runs the forward model."""

import re

import numpy as np
import pytest

import ortgrad
from tests.gradient_builders.sample import Sample
from tests.gradient_builders.samples import all_samples
from tests.oldest import excused_if_the_forward_is_wrong
from tests.oracle import (
    HALF_TOLERANCE,
    TOLERANCE,
    assert_close,
    finite_differences,
    is_float,
    random_seeds,
    rounding_noise,
    session,
)

SAMPLES = {name: sample for name, sample in all_samples().items() if not sample.reference}
REFUSES_THE_TYPE = "NOT_IMPLEMENTED|Type Error|TypeInferenceError|not support double|MLFloat16"


def forward_or_skip(sample, dtype):
    try:
        forward = session(sample.model(dtype=dtype), optimize=False)
        return forward, forward(sample.feed(dtype))
    except Exception as error:
        if re.search(REFUSES_THE_TYPE, str(error)):
            pytest.skip("the runtime cannot run the forward model in this type")
        raise


def gradients(model, feed, seeds, device):
    wrt = [name for name, x in feed.items() if is_float(x)]
    built = ortgrad.gradient_graph(model, list(seeds), wrt, target=device)
    given = feed | {built.seeds[name]: seed for name, seed in seeds.items()}
    results = session(built.model, device=device)(given)
    assert all(results[built.grads[name]].dtype == feed[name].dtype for name in wrt)
    return {name: results[built.grads[name]] for name in wrt}


def converted(arrays, source, target):
    return {name: x.astype(target) if x.dtype == source else x for name, x in arrays.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_float64_matches_finite_differences(name, device):
    model, feed = SAMPLES[name].model(True, np.float64), SAMPLES[name].feed(np.float64)
    forward, outputs = forward_or_skip(SAMPLES[name], np.float64)
    seeds = random_seeds(outputs, np.random.default_rng(0))
    tolerance = max(TOLERANCE[seed.dtype.type] for seed in seeds.values())  # some stay float32
    with excused_if_the_forward_is_wrong(model, feed, device):
        for x, actual in gradients(model, feed, seeds, device).items():
            expected = finite_differences(forward, feed, seeds, x)
            assert_close(actual, expected, tolerance, x, rounding_noise(outputs, seeds, actual))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_float16_matches_float32(name, device):
    """Half precision is too coarse for finite differences, which vouch for the float32 graph."""
    model, feed = SAMPLES[name].model(True, np.float16), SAMPLES[name].feed(np.float16)
    seeds = random_seeds(forward_or_skip(SAMPLES[name], np.float16)[1], np.random.default_rng(0))
    single = (converted(arrays, np.float16, np.float32) for arrays in (feed, seeds))
    with excused_if_the_forward_is_wrong(model, feed, device):
        expected = gradients(SAMPLES[name].model(True), *single, device)
        for x, actual in gradients(model, feed, seeds, device).items():
            assert_close(actual.astype(np.float32), expected[x], HALF_TOLERANCE, x)


@pytest.mark.parametrize("op_type", ["ReduceMean", "ReduceMax"])
def test_float16_counts_do_not_overflow(op_type, device):
    sample = Sample(op_type, np.ones(100_000, np.float32), keepdims=0)
    seeds = {"out0": np.array(1000, np.float16)}
    found = gradients(sample.model(True, np.float16), sample.feed(np.float16), seeds, device)
    np.testing.assert_allclose(found["in0"], 0.01, 1e-3)
