"""Linear attention in chunks, native and portable, against its recurrence in float64."""

import numpy as np
import pytest

from gradient_builders.core import DataType, op, scan
from gradient_builders.rules.linear_attention import linear_attention
from tests.compiler.native import (
    assert_close,
    floats,
    functions_run,
    loaded,
    traced,
    with_gradients,
)

KERNELS = {"linear_attention", "linear_attention_gradient"}
HEADS, KEY, VALUE = 2, 19, 133  # past the widest run of vectors


def joined(y, state):
    return op.Concat(y, state.swapaxes(1, 2), axis=1)


def in_chunks(q, k, v, state, decay, beta=None):
    return joined(*linear_attention(q, k, v, state, decay, beta))


def token_by_token(*inputs):
    q, k, v, state, *gates = (x.cast(DataType.DOUBLE) for x in inputs)

    def step(s, q, k, v, decay, beta=None):
        s = s * op.Exp(decay).unsqueeze(3)
        u = v if beta is None else beta * (v - (s * k.unsqueeze(3)).sum(2))
        s = s + k.unsqueeze(3) * u.unsqueeze(2)
        return [s, (s * q.unsqueeze(3)).sum(2)]

    state, y = scan(step, [state], [x.swapaxes(0, 1) for x in (q, k, v, *gates)])
    return joined(y.swapaxes(0, 1), state).cast(DataType.FLOAT)


def arrays(length, decays=1, batch=2, kind="usual"):
    q, k, v, decay, beta = (floats(batch, length, HEADS, n) for n in (KEY, KEY, VALUE, decays, 1))
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    decay, beta = -abs(decay) / 20, 1 / (1 + np.exp(-beta))
    if kind == "strong decays":  # weak ones must keep their digits beside them
        decay[:, 3::23], decay[:, 40:44], decay[:, 50] = -1e6, -30, -np.inf
    if kind == "one token repeats":
        k[:], decay[:], beta[:] = k[:, :1], 0, 0.99
    dy = floats(batch, length + KEY, HEADS, VALUE)
    return [q, k, v, floats(batch, HEADS, KEY, VALUE), decay, beta, dy]


def runner(function, example, kernels):
    """Of any batch and length."""
    shapes = [("batch", "length", *x.shape[2:]) for x in example]
    shapes[3], shapes[-1] = ("batch", HEADS, KEY, VALUE), ("batch", "both", HEADS, VALUE)
    both = with_gradients(function, range(len(example) - 1), kernels == "native")
    graph, feeds = traced(both, *example, shapes=shapes)
    run, nodes = loaded(graph, kernels)
    return lambda given: run(dict(zip(feeds, given, strict=True))), functions_run(nodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "decays", "has_beta", "expected_kernels"),
    [
        ("native", 1, True, KERNELS),
        ("portable", 1, True, set()),
        ("native", KEY, True, set()),
        ("native", 1, False, set()),
    ],
)
def test_both_passes(kernels, decays, has_beta, expected_kernels):
    cases = [arrays(length, decays) for length in (1, 5, 32, 33)]
    cases += [arrays(75, decays, kind=kind) for kind in ("strong decays", "one token repeats")]
    cases += [arrays(2000, decays, batch=1)]
    cases = cases if has_beta else [[*case[:5], case[6]] for case in cases]
    run, functions = runner(in_chunks, cases[0], kernels)
    oracle, _ = runner(token_by_token, cases[0], "portable")
    assert functions == expected_kernels
    for case in cases:
        assert_close(run(case), oracle(case), 2e-5)


@pytest.mark.slow
def test_no_tokens_leave_the_state_as_it_is():
    case = arrays(0)
    y, *gradients = runner(in_chunks, case, "native")[0](case)
    assert_close([y, gradients[3]], [case[3].swapaxes(1, 2), case[-1].swapaxes(1, 2)], 0)
