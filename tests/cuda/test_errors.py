"""An error is reported as what it is."""

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.runtime import Buffer, Session
from tests.cuda.observe import CUDA, faulting
from tests.trainer.common import DATA, rows, trainer

BATCH = rows(DATA, 0, 8)
FAULT = r"illegal memory access.*The GPU faulted.*CUDA_LAUNCH_BLOCKING"


@pytest.mark.parametrize(
    ("call", "kernels", "cuda_graph"),
    [
        ("step", "portable", False),
        ("step", "portable", True),
        ("step", "native", True),
        ("fit", "native", False),
        ("fit", "native", True),
        ("evaluate", "portable", False),
    ],
)
def test_a_fault_is_not_blamed_on_the_next_node_or_the_capture(call, kernels, cuda_graph, caplog):
    made = trainer(device="cuda", kernels=kernels, cuda_graph=cuda_graph)
    with faulting(launch=3), pytest.raises(OrtgradError, match=FAULT) as raised:
        getattr(made, call)(BATCH)
    assert "node" not in str(raised.value).partition("The GPU")[0]
    assert made.steps == 0 and "CUDA graph" not in caplog.text


def test_a_fault_is_not_lack_of_memory(cuda):
    with faulting(launch=0), pytest.raises(OrtgradError, match=FAULT) as raised:
        Buffer.empty([1 << 30], np.uint8, cuda)
    assert "smaller batch" not in str(raised.value)


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_lack_of_memory_is_not_a_failed_capture(kernels, caplog):
    providers = [(CUDA, {"gpu_mem_limit": 1 << 22})]
    made = trainer(device="cuda", providers=providers, kernels=kernels, cuda_graph=True)
    large = {name: np.repeat(x, 20_000, axis=0) for name, x in BATCH.items()}
    with pytest.raises(OrtgradError, match="Try a smaller batch"):
        made.step(large)
    made.step(BATCH)
    assert made.steps == 1 and "capture failed" not in caplog.text


def test_a_session_that_fails_to_load_is_not_said_to_run_on_the_host(monkeypatch, caplog):
    load = Session._load

    def load_without_memory(session, *arguments):
        if session.cuda_graph:
            raise OrtgradError("out of memory")
        return load(session, *arguments)

    monkeypatch.setattr(Session, "_load", load_without_memory)
    with pytest.raises(OrtgradError, match="out of memory"):
        trainer(device="cuda", kernels="native", cuda_graph=True)
    assert "on the host" not in caplog.text
