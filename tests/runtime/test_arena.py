import mmap
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from ortgrad.runtime import Session, choose_device, release_memory
from tests.runtime.graphs import parse

STATM = Path("/proc/self/statm")
OTHER = "AzureExecutionProvider"  # the CPU wheel has it, and it takes none of these nodes


def taken_and_given_back():
    """By three sessions, in units of what one of them needs."""
    size = 64 << 20
    text = "(float x, int64[1] n) => (float y) { e = Expand(x, n) y = ReduceMax<keepdims=0>(e) }"
    sessions = [Session(parse(text), threads=1) for _ in range(3)]

    def resident():
        return int(STATM.read_text().split()[1]) * mmap.PAGESIZE / size

    release_memory()
    start = resident()
    for session in sessions * 3:
        session.run({"x": np.float32(1), "n": np.array([size // 4])})
    peak = resident()
    release_memory()
    return peak - start, peak - resident()


@pytest.mark.slow
@pytest.mark.skipif(not STATM.exists(), reason="reads resident memory as Linux reports it")
def test_sessions_share_one_peak_and_give_it_back():
    # In this process, other tests' sessions have grown the arena and may still hold parts of it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        taken, given_back = fresh.submit(taken_and_given_back).result()
    assert taken < 1.5
    assert given_back > 0.5


@pytest.mark.skipif(OTHER not in onnxruntime.get_available_providers(), reason="needs a provider")
def test_only_the_providers_that_are_known_to_be_right_with_it_get_the_shared_arena():
    """With it, WebGPU gives wrong values and no error."""
    model = parse("(float x) => (float y) { y = Neg(x) }")
    own, other = (Session(model, choose_device(providers=p)) for p in (None, [OTHER]))
    key = "session.use_env_allocators"
    assert own.native.get_session_options().get_session_config_entry(key) == "1"
    with pytest.raises(RuntimeError, match=key):
        other.native.get_session_options().get_session_config_entry(key)
