"""Every row of the table: `vmap`, forward mode and native kernels, against plain reverse mode."""

import numpy as np
import onnx
import pytest

import ortgrad
from tests.gradient_builders.samples import all_samples
from tests.gradient_builders.test_samples import declare_output_ranks
from tests.oldest import excused_if_the_forward_is_wrong
from tests.oracle import (
    assert_close,
    assert_function_agrees,
    assert_valid,
    is_float,
    random_seeds,
    reference_forward,
    session,
)

SAMPLES = all_samples()
EXAMPLES = 3

pytestmark = pytest.mark.slow


def prepared(name):
    """Static and dynamic shapes take turns, since either doubles the time."""
    sample = SAMPLES[name]
    feed, static = sample.feed(), sample.model()
    model = sample.model(dynamic=sum(map(ord, name)) % 2 == 1)
    outputs = (reference_forward(static) if sample.reference else session(static, False))(feed)
    declare_output_ranks([model], outputs)
    return model, feed, {name: y for name, y in outputs.items() if is_float(y)}


def assert_vmap_matches_loop(model, feed, examples, tolerance=1e-4):
    built = ortgrad.vmap(model, list(examples))
    assert_valid(built.model, feed | examples)
    actual, run = session(built.model)(feed | examples), session(model, False)
    count = len(next(iter(examples.values())))
    for i in range(count):
        for name, y in run(feed | {name: x[i, ...] for name, x in examples.items()}).items():
            if isinstance(y, np.ndarray):
                own = actual[name][i] if actual[name].ndim > y.ndim else actual[name]
                assert own.dtype == y.dtype
                if y.dtype == object:
                    np.testing.assert_array_equal(own, y, name)
                else:
                    assert_close(own.astype(float), y.astype(float), tolerance, name, noise=1e-6)


def variations(x):
    """Floats shrink a little, which keeps them in their domain. Integers stay valid indices."""
    scales = 1 - 0.03 * np.arange(EXAMPLES)
    return np.stack([(x * s).astype(x.dtype) if is_float(x) else x for s in scales])


@pytest.mark.parametrize("name", SAMPLES)
def test_vmap_of_the_operator_and_its_gradient_matches_a_loop(name):
    model, feed, outputs = prepared(name)
    wrt = [name for name, x in feed.items() if is_float(x)]
    built = ortgrad.gradient_graph(model, list(outputs), wrt)
    seeds = random_seeds(outputs, np.random.default_rng(0))
    feed |= {built.seeds[name]: seed for name, seed in seeds.items()}
    data = [name for name, x in feed.items() if is_float(x) or x.ndim > 1]
    # All of them; the first, as for a batch of data; the others, as for an ensemble.
    with excused_if_the_forward_is_wrong(model, SAMPLES[name].feed()):
        for names in dict.fromkeys(map(tuple, (data, data[:1], data[1:]))):
            assert_vmap_matches_loop(built.model, feed, {n: variations(feed[n]) for n in names})


def assert_dot_products_agree(model, feed, of, wrt, tangents, tolerance=1e-4):
    """<J t, s> = <t, Jᵀ s>, relative to the size of the terms."""
    forward, reverse = ortgrad.jvp(model, of, wrt), ortgrad.gradient_graph(model, of, wrt)
    onnx.checker.check_model(forward.model, full_check=True)
    pushed = session(forward.model)(feed | {forward.seeds[n]: t for n, t in tangents.items()})
    seeds = random_seeds({name: pushed[name] for name in of}, np.random.default_rng(2))
    pulled = session(reverse.model)(feed | {reverse.seeds[n]: s for n, s in seeds.items()})
    for name in of:
        assert_close(pushed[name], pulled[name], tolerance, name)
        assert pushed[forward.grads[name]].shape == pushed[name].shape
    left = [pushed[forward.grads[name]].astype(float) * seed for name, seed in seeds.items()]
    right = [pulled[reverse.grads[name]].astype(float) * t for name, t in tangents.items()]
    scale = np.sqrt(sum((terms**2).sum() for terms in (*left, *right)))
    assert abs(sum(map(np.sum, left)) - sum(map(np.sum, right))) <= tolerance * scale + 1e-6


@pytest.mark.parametrize("name", SAMPLES)
def test_forward_mode_is_the_transpose_of_reverse_mode(name):
    model, feed, outputs = prepared(name)
    tangents = random_seeds(feed, np.random.default_rng(1))
    names = list(tangents)
    with excused_if_the_forward_is_wrong(model, feed):
        for wrt in dict.fromkeys(map(tuple, (names, names[-1:]))):
            assert_dot_products_agree(
                model, feed, list(outputs), wrt, {n: tangents[n] for n in wrt}
            )


@pytest.mark.parametrize("name", SAMPLES)
def test_native_and_portable_kernels_give_the_same(name):
    model, feed, _ = prepared(name)
    with excused_if_the_forward_is_wrong(model, feed):
        assert_function_agrees(model, feed)
