import gc
import os

import pytest
from numpy.testing import assert_allclose

import ortgrad
from tests.forks import in_a_fork
from tests.graphs import normal, parse
from tests.trainer.common import trainer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")]

# Large enough for the runtime's threads and for those of the update.
W, X, TARGET = normal(600, 600) / 25, normal(16, 600), normal(16, 600, seed=1)
LINEAR = parse("g (float[N, 600] x) => (float[N, 600] y) { y = MatMul(x, w) }", w=W)
BATCH = {"x": X, "target": TARGET}


def descended(w, steps):
    for _ in range(steps):
        w = w - 0.5 * X.T @ (2 * (X @ w - TARGET) / TARGET.size)
    return w


def test_a_trainer_goes_on_in_a_child_and_in_its_parent():
    made = trainer(LINEAR, "mse", ortgrad.optim.SGD(0.5), threads=2)
    made.step(BATCH), made.evaluate(BATCH), made.predict(X)

    def go_on():
        made.step(BATCH)
        made.fit([BATCH])
        results = made.evaluate(BATCH)["loss"], made.predict(X)["y"]
        made.close()
        gc.collect()
        return results

    loss, y = in_a_fork(go_on)
    assert_allclose(y, X @ descended(W, 3), atol=1e-4)
    assert loss == pytest.approx(((y - TARGET) ** 2).mean(), rel=1e-4)
    made.step(BATCH)
    assert_allclose(made.parameters["w"], descended(W, 2), atol=1e-5)


def test_a_function_runs_in_a_child_and_can_be_dropped_there():
    functions = [ortgrad.Function(LINEAR, device="cpu", threads=2)]

    def gradient():
        return functions[0].vjp({"x": X})[1]({"y": TARGET})["w"]

    def gradient_and_drop():
        result = gradient()
        functions.clear()
        gc.collect()
        return result

    gradient()
    assert_allclose(in_a_fork(gradient_and_drop), X.T @ TARGET, atol=1e-4)
