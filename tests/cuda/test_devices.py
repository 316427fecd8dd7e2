"""Other libraries' streams, other GPUs, other ranks and other processes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import ortgrad
from models import mlp
from ortgrad import OrtgradError
from ortgrad.runtime import CPU, Buffer, choose_device, cudart, diagnose, diagnosis
from ortgrad.trainer.updater import Updater
from tests.cuda.observe import stand_ins, trace
from tests.forks import in_a_fork

pytestmark = pytest.mark.slow

DATA = mlp.data(8)


def current_device():
    index = c_int()
    stand_ins().cudaGetDevice(byref(index))
    return index.value


def in_a_new_thread(function):
    """Its current device is 0, and it has no context yet."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Pending:
    """A framework's tensor whose numbers are there only for a consumer that asks it to wait."""

    def __init__(self, array, device):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self._buffer = Buffer.zeros(array.shape, array.dtype, device)
        self.__dlpack_device__ = self._buffer.__dlpack_device__

    def __dlpack__(self, *, stream=-1):  # PyTorch's default, which does not wait
        if current_device() != self._buffer.device.index:
            raise BufferError("It is not on the current device.")
        if stream == 1:
            self._buffer.copy_from(self._array)
        return self._buffer.__dlpack__()


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_a_tensor_is_copied_after_its_producer_on_the_stream_that_waits(device):
    device = choose_device(device)
    x, target = Pending(DATA["x"], device), Buffer.empty(DATA["x"].shape, np.float32, device)
    with trace() as seen:
        in_a_new_thread(lambda: target.copy_from(x))
    np.testing.assert_array_equal(target.numpy(), DATA["x"])
    *_, copy, wait = seen.of("copy", "wait")
    assert (copy.kind, copy.stream, wait.kind, wait.stream) == ("copy", 0, "wait", 0)


def test_a_trainer_and_a_function_ask_every_producer_to_wait(cuda):
    trainer, function = ortgrad.Trainer(mlp.build()), ortgrad.Function(mlp.build())
    seed = np.ones((8, 10), np.float32)
    for call, arrays in [
        (trainer.step, DATA),
        (trainer.predict, {"x": DATA["x"]}),
        (function, {"x": DATA["x"]}),
        (function.vjp, {"x": DATA["x"]}),
        (function.vjp({"x": DATA["x"]})[1], {"logits": seed}),
    ]:
        tensors = {name: Pending(array, cuda) for name, array in arrays.items()}
        with trace() as seen:
            call(tensors)
        for name, array in arrays.items():
            np.testing.assert_array_equal(tensors[name]._buffer.numpy(), array)
        # The session's stream waits for no other, so the host does.
        names = [c.name if c.kind == "wait" else c.kind for c in seen.calls]
        first = min(names.index(kind) for kind in ("launch", "library_call") if kind in names)
        assert "cudaDeviceSynchronize" in names[:first]


def test_memory_that_was_handed_out_is_written_again_only_after_a_wait(cuda):
    """Its consumer may have dropped it with kernels still queued that read it."""
    function = ortgrad.Function(mlp.build())
    function({"x": DATA["x"]})
    Buffer.from_numpy(DATA["x"], cuda)
    for write in (lambda: function({"x": DATA["x"]}), lambda: Buffer.from_numpy(DATA["x"], cuda)):
        with trace() as seen:
            write()
        assert seen.of("wait", "upload")[0].name == "cudaDeviceSynchronize"
        # The upload may be asynchronous, so it is waited for in turn.
        kinds = [call.kind for call in seen.of("wait", "upload", "launch", "library_call")]
        assert kinds[:3] == ["wait", "upload", "wait"]


def use_the_second_gpu():
    with trace() as seen:
        device = choose_device("cuda:1")
        batch = {name: Pending(array, device) for name, array in DATA.items()}
        for options in ({"accumulate": 2, "precision": "fp16"}, {"cuda_graph": True}):
            trainer = in_a_new_thread(
                lambda options=options: ortgrad.Trainer(mlp.build(), device="cuda:1", **options)
            )
            for call in (trainer.step, trainer.gradients, trainer.fit, trainer.evaluate):
                in_a_new_thread(lambda call=call: call(DATA))
            in_a_new_thread(lambda trainer=trainer: trainer.step(batch))
            in_a_new_thread(trainer.close)
        function = ortgrad.Function(mlp.build(), device="cuda:1")
        outputs, backward = in_a_new_thread(lambda: function.vjp({"x": batch["x"]}))
        in_a_new_thread(lambda: backward(outputs))
    assert seen.launch and seen.free
    assert [call for call in seen.calls if call.device == 0] == []


def test_the_second_gpu_never_touches_the_first():
    """In a new process, so that starting the provider counts too."""
    code = f"from {__name__} import use_the_second_gpu; use_the_second_gpu()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_a_thread_that_uses_another_gpu_keeps_it():
    def step():
        stand_ins().cudaSetDevice(0)
        trainer = ortgrad.Trainer(mlp.build(), device="cuda:1")
        trainer.step(DATA)
        trainer.evaluate(DATA)
        return current_device()

    assert in_a_new_thread(step) == 0


def test_the_update_goes_on_with_the_norm_that_the_ranks_agree_on():
    trainer = ortgrad.Trainer(mlp.build(), optimizer=ortgrad.optim.SGD(0.1, clip_norm=1.0))
    updater = Updater(trainer._state, trainer._engine.backend, lambda own: 6.25)
    with trace() as seen:
        updater.run({}, computed=False)
    assert updater._norm.item() == 6.25
    kinds = [call.kind for call in seen.of("launch", "library_call", "upload")]
    assert 0 < kinds.index("upload") < len(kinds) - 1  # after the sum, and before the factor


def test_a_forked_child_is_told_to_spawn():
    trainer = ortgrad.Trainer(mlp.build())
    trainer.step(DATA)

    def child():
        for call in (lambda: trainer.step(DATA), lambda: choose_device("cuda")):
            with pytest.raises(OrtgradError, match=r"forked.*spawn"):
                call()
        trainer.close()
        return choose_device("auto")

    assert in_a_fork(child) == CPU
    trainer.step(DATA)


@pytest.fixture
def fresh_diagnosis():
    diagnosis.cuda_problem.cache_clear()
    yield
    diagnosis.cuda_problem.cache_clear()


def test_an_old_wheel_is_refused_at_once_and_by_the_doctor(fresh_diagnosis, monkeypatch, capsys):
    from ortgrad.cli import main

    monkeypatch.setattr(ort, "__version__", "1.25.1")
    with trace() as seen, pytest.raises(OrtgradError, match=r"too old.*==1\.26"):
        ortgrad.Trainer(mlp.build(), device="cuda")
    assert not seen.calls
    assert main(["doctor"]) == 1
    assert "Problem: ONNX Runtime 1.25.1 is too old" in capsys.readouterr().out


def test_a_driver_that_is_too_old_for_the_wheel_is_named(fresh_diagnosis, monkeypatch):
    needed = cudart.wheel_version()
    monkeypatch.setattr(cudart, "driver_version", lambda: needed - 1)
    problem = str(diagnose().cuda_problem)
    assert f"needs CUDA {needed}, and the NVIDIA driver runs CUDA {needed - 1}" in problem
    assert ("==1.26" in problem) == (needed > 12)
