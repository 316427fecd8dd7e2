"""The GPU check's operator tests on the real provider, for the samples that it has refused."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from ortgrad.runtime import Session
from scripts.gpu_check import sanitizer
from tests.cuda.observe import trace
from tests.gpu.rehearsal import Unjudged
from tests.gradient_builders import test_precisions as precisions
from tests.gradient_builders import test_samples as samples
from tests.graphs import parse
from tests.oracle import session


@pytest.mark.filterwarnings("ignore::tests.gpu.rehearsal.Unjudged")
@pytest.mark.parametrize("name", ["Optional-2", "Loop-7", "ReduceMean-4", "ReduceMax-3"])
def test_a_sample_runs_to_its_second_derivative(name):
    samples.test_sample(name, "cuda")


def test_resize_with_a_region_in_float16():
    precisions.test_float16_matches_float32("Resize-11", "cuda")


def test_a_size_that_no_kernel_has_computed_is_no_error():
    body = "i = ArgMax(x) n = Add(i, i) y = Reshape<allowzero=1>(x, n)"
    model = parse(f"g (float[N] x) => (float[M] y) {{ {body} }}")
    with pytest.warns(Unjudged, match="cannot be reshaped"):
        found = session(model, False, "cuda")({"x": np.float32([1, 2])})
    assert found["y"].tolist() == [1, 2]


def test_any_other_failure_is_one():
    source = "g (float[N, 2] x) => (float[2] y) { y = ReduceSum<keepdims=0>(x, axes) }"
    model = parse(source, axes=np.array([0]))
    feed = {"x": np.zeros((0, 2), np.float32)}
    assert session(model)(feed)["y"].tolist() == [0, 0]
    with pytest.raises(Exception, match="ReduceSum"):
        session(model, False, "cuda")(feed)


def test_under_memcheck_each_tensor_has_an_allocation_of_its_own(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)
    sanitizer.allocate_each_tensor_apart()
    model = parse("g (float[N] x) => (float[N] y) { a = Sin(x) b = Cos(a) y = Exp(b) }")
    loaded = Session(ir.from_proto(model), "cuda", threads=1)
    for _ in range(2):  # in a second run, the runtime would lay all out in one block
        with trace() as seen:
            loaded.run({"x": np.ones(7, np.float32)})
    assert seen.allocate.count(7 * 4) >= 3


def test_a_rehearsal_passes_without_judging_values(tmp_path):
    choice = "steps", "-k", "contrastive and launched", "--workers", "1", "--seconds", "6000"
    command = [sys.executable, "-m", "scripts.gpu_check", *choice, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 unjudged" in done.stdout
