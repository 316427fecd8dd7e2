"""Asking the current runtime about a forward model, while tests run on the oldest, or on a GPU."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.oracle import (
    HALF_TOLERANCE,
    ON_OLDEST_RUNTIME,
    TOLERANCE,
    assert_close,
    is_float,
    session,
)

RUN = """
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession("model.onnx", options)
numpy.savez("outputs.npz", *session.run(None, dict(numpy.load("feed.npz"))))
"""


def forward_was_corrected_later(model, feed):
    """Whether this is the oldest runtime, and the current one gives other outputs."""
    if not ON_OLDEST_RUNTIME:
        return False
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        np.savez(Path(folder, "feed.npz"), **feed)
        without_the_old_wheel = os.environ | {"PYTHONPATH": ""}
        subprocess.check_call([sys.executable, "-c", RUN], cwd=folder, env=without_the_old_wheel)
        with np.load(Path(folder, "outputs.npz")) as current:
            pairs = zip(session(model, False)(feed).values(), current.values(), strict=True)
            return not all(a.shape == b.shape and np.allclose(a, b, atol=1e-3) for a, b in pairs)


def needs_empty_kernels():
    """For a test that would hang or end the process, so that it cannot be tried first."""
    if ON_OLDEST_RUNTIME:
        pytest.xfail("This runtime's Conv, Einsum, Gemm and TopK do not take empty tensors.")


def forward_differs_on(device, model, feed):
    """Whether a plain session there runs the forward model, and gets other values than the CPU."""
    expected = session(model, False)(feed)
    try:
        found = session(model, False, device)(feed)
    except Exception:  # no excuse: a form could avoid what the provider refuses
        return False
    try:
        for name in filter(lambda name: is_float(expected[name]), expected):
            tolerance = TOLERANCE.get(expected[name].dtype.type, HALF_TOLERANCE)
            assert_close(found[name], expected[name], tolerance)
    except AssertionError:
        return True
    return False


@contextmanager
def excused_if_the_forward_is_wrong(model, feed, device="cpu"):
    try:
        yield
    except Exception:
        if forward_was_corrected_later(model, feed):
            pytest.xfail("This runtime gets the forward model wrong, so it is no oracle.")
        if device != "cpu" and forward_differs_on(device, model, feed):
            pytest.xfail("The runtime's own forward pass on CUDA differs from that on the CPU.")
        raise
