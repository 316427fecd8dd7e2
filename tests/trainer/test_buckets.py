"""What a consumer of buckets gets during the backward pass. two_ranks.py has the real one."""

import numpy as np
import pytest

from ortgrad.trainer import buckets
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.process_group import Distribution
from tests.graphs import normal, parse
from tests.trainer.common import trainer


class Overwriting(Distribution):
    """Takes each bucket and leaves NaN in its place, as a sum over ranks may."""

    def plan(self, state, backend):
        self._state, self.buckets = state, buckets.Buckets(state, backend)
        self.taken = np.zeros(state.dense.shape, np.float32)

    def combined(self, batch, passes):
        return self.buckets.overlap(passes, self._consume)

    def _consume(self, loss, weight, arriving):
        self.loss, dense = loss, self._state.dense.numpy(copy=False)
        for bucket in arriving:
            span = slice(bucket.start, bucket.start + bucket.size)
            self.taken[span], dense[span] = dense[span], np.nan


@pytest.mark.slow
def test_a_gradient_that_is_shared_or_read_again_is_not_spoilt(monkeypatch):
    """`a` and `b` have one gradient, which the rest of the pass goes on from."""
    size = 256
    x, target, w, a, b = (normal(size, size, seed=i).astype(np.float32) / 16 for i in range(5))
    text = f"""g (float[{size},{size}] x) => (float[{size},{size}] y) {{
        h = MatMul(x, w) s = Add(h, a) y = Add(s, b) }}"""
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1)
    made = trainer(parse(text, w=w, a=a, b=b), "mse", kernels="native")
    engine = Engine(made._state, made._engine.backend, consumer := Overwriting())
    assert consumer.buckets.signals
    assert [[*bucket.padded_sizes] for bucket in consumer.buckets.order] == [["b"], ["a"], ["w"]]
    error = x.astype(float) @ w + a + b - target
    dy = 2 * error / error.size
    for _ in range(5):
        engine.compute({"x": x, "target": target})
        assert consumer.loss == pytest.approx(np.mean(error**2), rel=1e-5)
        np.testing.assert_allclose(consumer.taken, np.ravel([x.T @ dy, dy, dy]), atol=1e-9)
        assert np.isnan(made._state.dense.numpy()).all()
