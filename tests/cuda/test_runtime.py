"""Copies are real under the stand-ins, and kernels are not: no test reads a computed value."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import Buffer, Session, as_buffer, choose_device
from tests.cuda.observe import CUDA, kernels, placement, trace
from tests.runtime.graphs import ADD, NORMALIZED_SUM, parse

TAN = parse("(float[N] x) => (float[N] y) { [tan] t = Tan(x) [neg] y = Neg(t) }")  # Tan: CPU only


def test_auto_chooses_cuda_and_options_reach_the_provider(capfd):
    session = Session(ADD, choose_device("auto", tf32=False), threads=1)
    assert str(session.device) == "cuda:0"
    assert session.native.get_provider_options()[CUDA]["use_tf32"] == "0"
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "cause"), [("libcuda.so.1", "driver"), ("libcublasLt.so.13", "needs libcublasLt")]
)
def test_a_missing_library_is_named(library, cause, tmp_path):
    if library in subprocess.getoutput("/sbin/ldconfig --print-cache"):
        pytest.skip(f"this machine has a real {library}")
    shutil.copytree(os.environ["CUDA_STAND_INS"], tmp_path, dirs_exist_ok=True)
    (tmp_path / library).unlink()
    code = "from ortgrad.runtime import diagnose; print(diagnose().cuda_problem)"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert cause in result.stdout
    assert result.stderr == ""


def test_placement_names_the_nodes_around_a_copy():
    assert placement(ADD).copies == []
    placed = placement(TAN)
    assert (placed.cuda, placed.cpu) == ({"Neg": 1}, {"Tan": 1})
    assert placed.copies == ["Tan 'tan' -> MemcpyFromHost -> Neg 'neg'"]


def test_kernels_are_listed_with_their_types():
    found = kernels()
    assert "float16" in found["Add"]["T"]
    assert "Tan" not in found


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float16, ml_dtypes.bfloat16, np.float32])
def test_views_and_dlpack_copy_nothing_and_copies_move_only_their_bytes(dtype, cuda):
    flat, (a, b) = Buffer.joined([(2, 3), (2, 3)], dtype, cuda)
    with trace() as seen:
        shared = Buffer.from_dlpack(b)
        assert (shared.device, shared.native.data_ptr()) == (cuda, flat.address + 256)
        a.copy_from(np.ones((2, 3), dtype))
        shared.copy_from(a)
        b.numpy()
    assert seen.upload == seen.copy == seen.download == [a.nbytes]
    assert seen.allocate == []


def test_a_step_in_two_sessions_moves_only_the_batch_and_the_loss(cuda):
    text = """(float[N,8] x, float[8,8] w) => (float[8,8] g, float loss) {
        y = MatMul(x, w) g = Gemm<transA=1>(x, y) loss = ReduceSum<keepdims=0>(y) }"""
    update = parse("(float[8,8] w, float[8,8] g) => (float[8,8] next) { next = Sub(w, g) }")
    _, (x, w, g, loss) = Buffer.joined([(4, 8), (8, 8), (8, 8), ()], np.float32, cuda)
    first = Session(parse(text), cuda, threads=1).bind({"x": x, "w": w}, {"g": g, "loss": loss})
    second = Session(update, cuda, threads=1).bind({"w": w, "g": g}, {"next": w})
    for _ in range(2):
        with trace() as seen:
            x.copy_from(np.ones((4, 8)))
            first.run()
            second.run()
            loss.item()
    assert (seen.upload, seen.download) == ([x.nbytes], [4])
    assert seen.allocate == seen.copy == seen.other_copy == []
    assert seen.launch


def test_large_weights_are_uploaded_once_and_results_stay_on_the_device(cuda):
    w = np.ones((128, 128), np.float32)
    model = parse("(float[1,128] x) => (float[1,128] y) { y = MatMul(x, w) }", w=w)
    with trace() as seen:
        session = Session(model, cuda, threads=1)
        y = session.run_on_device({"x": w[:1]})["y"]
        session.run_on_device({"x": y})
    assert y.device == cuda
    assert (seen.upload, seen.download) == ([w.nbytes, 512], [])


def test_an_input_on_the_wrong_side_is_copied_at_every_run(cuda):
    ones = np.ones(5, np.float32)
    here, there = as_buffer(ones), Buffer.from_numpy(ones, cuda)
    feeds_the_cpu = Session(TAN, cuda, threads=1).bind({"x": there}, {"y": None})
    feeds_cuda = Session(ADD, cuda, threads=1).bind({"a": here, "b": there}, {"y": None})
    for _ in range(2):
        with trace() as seen:
            feeds_the_cpu.run()
        assert seen.download == [20]
        with trace() as seen:
            feeds_cuda.run()
        assert seen.upload == [20]


def test_a_cpu_session_refuses_buffers_on_the_device(cuda):
    x = Buffer.zeros([2], np.float32, cuda)
    session = Session(ADD, "cpu", threads=1)
    with pytest.raises(OrtgradError, match='"a" is on cuda:0, but the model is on cpu'):
        session.run({"a": x, "b": x})
    with pytest.raises(OrtgradError, match='"y" is on cuda:0'):
        session.bind({}, {"y": x})


def test_a_run_in_place_is_not_recorded_since_that_would_repeat_it(cuda):
    # Identity is a copy, which the stand-ins make: each execution shifts the state by one.
    shift = parse("(float[3] s) => (float[3] next) { next = Identity(s) }")
    state = Buffer.from_numpy(np.arange(4, dtype=np.float32), cuda)
    session = Session(shift, cuda, threads=1, cuda_graph=True)
    binding = session.bind({"s": state.view([3], 1)}, {"next": state.view([3])})
    with trace() as seen:
        binding.run()
    assert state.numpy().tolist() == [1, 2, 3, 3]  # shifted once
    assert seen.capture == [] and "in place" in binding.obstacle


def test_a_cuda_graph_is_captured_once_for_each_binding(cuda):
    copying = parse("(float[3] s) => (float[3] next) { next = Identity(s) }")
    state = Buffer.from_numpy(np.arange(6, dtype=np.float32), cuda)
    session = Session(copying, cuda, threads=1, cuda_graph=True)
    binding = session.bind({"s": state.view([3], 3)}, {"next": state.view([3])})
    with trace() as seen:
        binding.run()
    assert len(seen.copy) > 1  # the runtime's repeats
    assert state.numpy().tolist() == [3, 4, 5] * 2
    assert (len(seen.capture), len(seen.replay), seen.download) == (1, 2, [])

    with trace() as seen:
        binding.run()
    assert (seen.capture, seen.copy, seen.download, seen.replay) == ([], [], [], [0])

    with trace() as seen:
        session.run_on_device({"s": state.view([3])})
    assert seen.capture == seen.replay == []

    with trace() as seen:
        binding.bind_inputs({"s": Buffer.zeros([3], np.float32, cuda)})
        binding.run()
    assert len(seen.capture) == 1

    binding.bind_inputs({"s": np.full(3, 7, np.float32)})
    with trace() as seen:
        binding.run()
    assert binding.obstacle == '"s" is copied between host and device'
    assert (seen.replay, state.numpy().tolist()) == ([], [7, 7, 7, 3, 4, 5])


def test_layer_normalization_keeps_the_statistics_that_its_gradient_reads(cuda):
    inputs = dict.fromkeys("xr", np.ones((2, 3, 8), np.float32))
    stock = ort.InferenceSession(NORMALIZED_SUM.SerializeToString(), providers=[CUDA])
    with pytest.raises(Exception, match="Missing Input: mean"):
        stock.run(None, inputs)
    assert Session(NORMALIZED_SUM, cuda, threads=1).run(inputs)["out"].shape == (2, 3, 8)
