"""The host stays out of the device's way, and nothing that overlaps shares memory."""

import ctypes
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ortgrad import optim
from ortgrad.callbacks import Callback, JsonLog, ProgressBar
from ortgrad.runtime import Buffer, Stream, cudart
from ortgrad.runtime.binding import RECORDINGS_SURVIVE_OTHER_RUNS
from ortgrad.trainer.callback import may_lag
from ortgrad.trainer.program import Program
from tests.cuda.observe import CUDA, faults, finding_races, is_busy, stand_ins, trace
from tests.cuda.test_stand_ins import launch
from tests.trainer.common import DATA, fixed_batch, rows, stateful, trainer

BATCHES = [rows(DATA, start, start + 8) for start in range(0, 40, 8)]
ONES = np.ones(4, np.float32)


def started(model=None, kernels="native", **options):
    optimizer = optim.AdamW(schedule=optim.Schedule("cosine", 2, 99))
    made = trainer(
        model or stateful(), optimizer=optimizer, device="cuda", kernels=kernels, **options
    )
    made._state.weight.copy_from(1.0)  # no kernel writes the report here
    made.fit(DATA, batch_size=8)
    return made


def watched(made):
    """Kernels are taken to write the state, and the memory that the step reads its batch from."""
    engine, state = made._engine, made._state
    inputs = [staging._flat for staging in engine._program(engine._usual)._staging.values()]
    held = [engine._hold] if engine._hold else []
    return finding_races(
        *state.flat.values(), state.report, *state.counters.values(), *inputs, *held
    )


def test_the_stand_ins_find_races(cuda):
    first, second, (_, (a, b)) = Stream(cuda), Stream(cuda), Buffer.joined([[4], [4]], "f", cuda)

    def read_after_write(wait):
        first.copy(a, ONES)
        wait()
        second.copy(b, a)

    def write_after_read(wait):
        first.copy(b, a)
        wait()
        a.copy_from(ONES)

    def read_during_a_kernel(wait):
        stand_ins().stand_in_kernels_write(ctypes.c_void_p(a.address), ctypes.c_size_t(a.nbytes))
        launch(stand_ins(), ctypes.c_void_p(first.handle))
        wait()
        a.numpy()

    def refill_pinned_memory(wait):
        first.copy(a, ONES)
        block = first._busy[-1]
        wait()
        ctypes.memset(block.address, 0, 4)

    for race in (read_after_write, write_after_read, read_during_a_kernel, refill_pinned_memory):
        for wait, is_found in ((first.synchronize, False), (lambda: None, True)):
            with finding_races():
                race(wait)
            assert bool(faults().value) == is_found, race.__name__
            faults().value = 0
            stand_ins().cudaGetLastError()


def test_a_download_arrives_only_when_it_is_waited_for(cuda):
    stream, source = Stream(cuda), Buffer.from_numpy(ONES, cuda)
    stream.download(source)()
    ((block,),) = stream._spare.values()
    with finding_races():
        result = stream.download(source)
        assert np.isnan(ctypes.c_float.from_address(block.address).value)
        assert result().tolist() == ONES.tolist() and not is_busy()


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("data", [DATA, BATCHES], ids=["arrays", "iterable"])
def test_fit_waits_for_a_step_only_when_the_next_is_queued(data, cuda_graph, tmp_path):
    made = started(cuda_graph=cuda_graph)
    with watched(made), trace() as seen:
        made.fit(data, batch_size=8, callbacks=[ProgressBar(), JsonLog(tmp_path / "log")])
        assert not is_busy()
    assert (made.steps, seen.allocate, seen.pin) == (10, [], [])
    step, uploads = made._engine._stream.handle, made._engine.uploader._stream.handle
    assert {call.stream for call in seen.of("launch", "library_call", "replay")} == {step}
    assert {call.stream for call in seen.of("upload") if call.bytes > 8} == {uploads}
    assert {call.name for call in seen.of("upload", "download")} == {"cudaMemcpyAsync"}
    if RECORDINGS_SURVIVE_OTHER_RUNS or not cuda_graph:  # older wheels wait in each replay
        order = [call.kind for call in seen.of("download", "wait") if call.stream != uploads]
        assert order == ["download", *["download", "wait"] * 4, "wait"]


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_the_next_batch_goes_up_during_the_step_and_each_step_gets_its_own(kernels, monkeypatch):
    made, arrived, found = started(kernels=kernels), threading.Semaphore(0), []
    uploader = made._engine.uploader
    upload = uploader._upload
    monkeypatch.setattr(uploader, "_upload", lambda x: (upload(x), arrived.release())[0])
    name = "queue" if kernels == "native" else "run"
    run = getattr(Program, name)

    def run_slowly(program, batch):
        for _ in range({0: 2, 4: 0}.get(len(found), 1)):  # until the following one is there
            assert arrived.acquire(timeout=60)
        results = run(program, batch)
        staged = program._plain[1]["x"]  # the stand-ins' memory is the host's
        found.append(ctypes.string_at(staged.address, staged.nbytes))
        return results

    monkeypatch.setattr(Program, name, run_slowly)
    with watched(made):
        made.fit(DATA, batch_size=8, shuffle=False)
    assert found == [batch["x"].tobytes() for batch in BATCHES]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "cuda_graph": True}])
def test_whatever_reads_the_state_waits_for_the_queued_steps(options, tmp_path):
    made = started(fixed_batch(8), **options)
    saving = {"checkpoint": tmp_path / "state", "checkpoint_every": 3, "keep_best": True}
    with watched(made):
        made.fit(rows(DATA, 0, 37), 3, validation=DATA, validate_every=2, max_steps=11, **saving)
        assert made.steps == 11 and not is_busy()
        made.step(BATCHES[0])


@pytest.mark.parametrize("lags", [False, True])
def test_only_a_callback_that_may_lag_finds_the_device_at_work(lags):
    class Looking(Callback):
        def on_step(self, trainer, report):
            busy.append(is_busy())

    if lags:
        may_lag(Looking.on_step)
    made, busy = started(), []
    with watched(made):
        made.fit(BATCHES, callbacks=[Looking()])
    assert busy == [lags] * 4 + [False]


def test_batches_of_changing_size_allocate_and_wait_no_more_than_others():
    made = started()
    with watched(made), trace() as seen:
        made.fit([rows(DATA, 0, size) for size in (8, 3, 7, 2, 8, 5)])
    assert seen.allocate == seen.pin == []
    assert "cudaDeviceSynchronize" not in {call.name for call in seen.of("wait")}


def test_batches_that_are_on_the_device_are_not_uploaded(cuda):
    made, batch = started(), {n: Buffer.from_numpy(x, cuda) for n, x in BATCHES[0].items()}
    with watched(made), trace() as seen:
        made.fit([batch] * 5)
    assert max(seen.upload) == 8  # counters


def test_copies_work_where_no_memory_can_be_pinned(cuda):
    limit, stream = ctypes.c_ssize_t.in_dll(stand_ins(), "stand_in_most_pinned_bytes"), Stream(cuda)
    limit.value = 0
    try:
        stream.copy(target := Buffer.zeros([4], np.float32, cuda), ONES)
        assert stream.download(target)().tolist() == ONES.tolist()
    finally:
        limit.value = -1


def test_a_stream_that_the_user_gave_is_kept(cuda):
    theirs = Stream(cuda)
    made = started(providers=[(CUDA, {"user_compute_stream": str(theirs.handle)})])
    with watched(made), trace() as seen:
        made.fit(DATA, batch_size=8)
    assert {call.stream for call in seen.of("launch")} == {theirs.handle}


def test_close_gives_back_the_pinned_memory():
    cudart.empty_cache()
    with trace() as seen:
        started().close()
    assert sum(seen.unpin) == sum(seen.pin) > 0


@pytest.mark.parametrize("kernels", ["portable", "native"])
def test_a_recording_copies_no_state(kernels):
    made = trainer(device="cuda", kernels=kernels, cuda_graph=True)
    with trace() as seen:
        made.step(BATCHES[0])
    assert seen.capture
    assert max(seen.download) == 16 and len(seen.download) <= 2
    assert [size for size in seen.upload if size > 4] == [x.nbytes for x in BATCHES[0].values()]
    assert made._state.dense.nbytes not in seen.copy


def test_the_runs_of_a_recording_are_held_and_the_step_itself_is_not():
    made = trainer(device="cuda", kernels="native", cuda_graph=True)
    made.step(BATCHES[0])
    ((binding, _),) = made._engine._program("whole step")._replayed.values()
    execute, holds = binding._execute, []
    binding._execute = lambda *x: (holds.append(made._engine._hold.item()), execute(*x))
    binding._forget_recording()
    made.step(BATCHES[0])
    np.testing.assert_array_equal(holds, [np.nan, 0])


@pytest.fixture
def slow_captures():
    duration = ctypes.c_int.in_dll(stand_ins(), "stand_in_capture_microseconds")
    duration.value = 30_000
    yield
    duration.value = 0


def test_no_other_thread_allocates_or_waits_during_a_capture(cuda, slow_captures, caplog):
    """The prefetcher's memory grows with each batch, and another thread never stops allocating."""
    made, done = trainer(device="cuda", kernels="native", cuda_graph=True), threading.Event()

    def allocate():
        while not done.is_set():
            Buffer.empty([300 << 20], np.uint8, cuda)  # too large to be kept for reuse

    growing = [rows(DATA, 0, size) for size in range(2, 40, 5)]
    dataset = made._feeder.open(growing)
    dataset.can_prefetch = True
    with ThreadPoolExecutor(1) as pool, trace() as seen:
        other = pool.submit(allocate)
        try:
            made.fit(dataset)
        finally:
            done.set()
        other.result()
    assert len(seen.capture) == (len(growing) if RECORDINGS_SURVIVE_OTHER_RUNS else 1)
    assert "capture failed" not in caplog.text
    kinds = [
        call.kind for call in seen.of("capture", "end_capture", "allocate", "free", "pin", "wait")
    ]
    assert all(b == "end_capture" for a, b in itertools.pairwise(kinds) if a == "capture")


def test_two_threads_record_at_once(slow_captures):
    def train():
        made = trainer(device="cuda", kernels="native", cuda_graph=True)
        together.wait(60)
        return made, [made.step(rows(DATA, 0, size)) for size in range(2, 8)]

    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        results = [future.result() for future in [pool.submit(train), pool.submit(train)]]
    assert [made.steps for made, _ in results] == [6, 6]
