"""The native matmul, against NumPy's."""

import itertools

import numpy as np
import pytest

from gradient_builders.core import op
from ortgrad import OrtgradError
from tests.compiler.native import assert_close, floats, functions_run, loaded, traced

SIZES = [(1, 1, 1), (7, 300, 65), (1100, 33, 17), (130, 700, 530), (0, 3, 4), (3, 0, 4), (3, 4, 0)]


@pytest.mark.parametrize(("turn_a", "turn_b"), list(itertools.product([0, 1], repeat=2)))
def test_gemm(turn_a, turn_b):
    shapes = [("m", "k")[:: 1 - 2 * turn_a], ("k", "n")[:: 1 - 2 * turn_b], ("n",)]
    graph, _ = traced(
        lambda a, b, c: op.Gemm(a, b, c, transA=turn_a, transB=turn_b),
        *[floats()] * 3,
        shapes=shapes,
    )
    (run, nodes), (alone, _) = loaded(graph, threads=5), loaded(graph, threads=1)
    assert functions_run(nodes, but=()) == {"matmul"}
    for m, k, n in SIZES:
        a, b, bias = floats(m, k), floats(k, n), floats(n)
        if k > 1 and m:
            a[-1, 1] = np.inf
        feeds = {"x0": a.T.copy() if turn_a else a, "x1": b.T.copy() if turn_b else b, "x2": bias}
        with np.errstate(invalid="ignore"):
            assert_close(run(feeds), [a @ b + bias], 1e-5)
        assert_close(run(feeds), alone(feeds), 0)


def test_a_batch_times_a_matrix():
    a, b = floats(2, 3, 5, 40), floats(40, 50)
    graph, feeds = traced(lambda a, b: a @ b, a, b, shapes=[(2, "n", 5, "k"), b.shape])
    run, nodes = loaded(graph)
    assert functions_run(nodes, but=()) == {"matmul"}
    assert_close(run(feeds), [a @ b], 1e-5)
    with pytest.raises(OrtgradError, match="do not fit"):
        run(feeds | {"x0": floats(2, 3, 5, 41)})
