"""A bucket of gradients is handed over during the backward pass, once the device has made it.

tests/trainer/two_ranks.py checks the values, with real ranks on the CPU.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.trainer import buckets
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.process_group import Distribution, ProcessGroup
from tests.cuda.observe import faulting, trace
from tests.runtime.graphs import parse
from tests.trainer.common import trainer

LAYERS = parse(
    """(float[N,8] x) => (float[N,32] y) {
        a = MatMul(x, first) b = Tanh(a) c = MatMul(b, second)
        d = Tanh(c) y = MatMul(d, third) }""",
    # In another order than they are used in.
    second=np.ones((16, 24), np.float32),
    third=np.ones((24, 32), np.float32),
    first=np.ones((8, 16), np.float32),
)
BATCH = {"x": np.ones((2, 8), np.float32), "target": np.ones((2, 32), np.float32)}


class Downloading(Distribution):
    """One of two ranks, which downloads each bucket where a real one would send it."""

    def __init__(self):
        self.group = ProcessGroup()
        self.group.size = 2

    def plan(self, state, backend):
        self._state, self.buckets = state, buckets.Buckets(state, backend)

    def combined(self, batch, passes):
        return self.buckets.overlap(passes, self._consume)

    def _consume(self, loss, weight, arriving):
        for bucket in arriving:
            self._state.dense.view([bucket.size], bucket.start).numpy()


@pytest.fixture
def engine_with(monkeypatch):
    def engine(**options):
        made = trainer(LAYERS, "mse", device="cuda", **options)
        return Engine(made._state, made._engine.backend, Downloading())

    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1)
    return engine


SIZES = [8, 24 * 32 * 4, 16 * 24 * 4, 8 * 16 * 4]  # the loss and its weight, then each layer's


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "recompute": "auto"}])
def test_each_bucket_is_read_after_its_own_event_and_before_the_pass_ends(options, engine_with):
    engine = engine_with(kernels="native", **options)
    engine.compute(BATCH)
    with trace() as seen:
        engine.compute(BATCH)
    (stream,) = {call.stream for call in seen.of("launch", "library_call", "event")}
    queued = [call.name for call in seen.calls if call.stream == stream]
    events = [i for i, name in enumerate(queued) if name == "cudaEventRecord"]
    assert [queued[i - 1] for i in events] == ["flatten"] * 4
    for start, stop in pairwise(events):  # more of the pass is to come
        assert any("emm" in name or "Matmul" in name for name in queued[start:stop])
    assert not {*SIZES[1:]} & {*seen.copy}  # the event would not cover a later copy

    waits = [call for call in seen.of("wait", "download") if "Device" not in call.name]
    assert [(call.name, call.bytes) for call in waits] == [
        pair for size in SIZES for pair in [("cudaEventSynchronize", 0), ("cudaMemcpy", size)]
    ]
    recorded = 0  # a wait for an event that is not yet recorded would return at once
    for call in seen.calls:
        recorded += (call.kind == "event") - (call.name == "cudaEventSynchronize")
        assert recorded >= 0


@pytest.mark.parametrize(
    "options", [{"kernels": "portable"}, {"kernels": "native", "cuda_graph": True}]
)
def test_a_run_that_cannot_signal_gives_the_same_buckets_at_its_end(options, engine_with):
    engine = engine_with(**options)
    with trace() as seen:
        engine.compute(BATCH)
    assert seen.download == SIZES
    assert [call.kind for call in seen.calls if call.kind != "set_device"][-5:] == [
        "wait",
        *["download"] * 4,
    ]


def test_without_the_kernel_that_orders_writes_nothing_overlaps(monkeypatch):
    made = trainer(LAYERS, "mse", device="cuda", kernels="native")
    backend, gpu = made._engine.backend, made._engine.backend.target.gpu
    backend.target = replace(backend.target, gpu=replace(gpu, allows="flatten".__ne__))
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 1)
    assert not buckets.Buckets(made._state, backend).signals
    assert Engine(made._state, backend, Distribution())._usual == "gradients"


def test_a_fault_in_the_backward_pass_leaves_no_signal_behind(engine_with):
    engine = engine_with(kernels="native")
    with trace() as seen:
        engine.compute(BATCH)
    launches = len(seen.of("launch", "library_call"))
    with faulting(launches - 2), pytest.raises(OrtgradError, match="GPU faulted"):
        engine.compute(BATCH)
    with trace() as seen:
        engine.compute(BATCH)
    assert [call.name for call in seen.of("wait")].count("cudaEventSynchronize") == 4
