"""The stand-ins refuse what the driver does. Otherwise the other tests would prove nothing."""

from ctypes import Structure, byref, c_size_t, c_uint, c_void_p, create_string_buffer

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.runtime import Buffer, Session
from tests.cuda.observe import faults, stand_ins, trace
from tests.runtime.graphs import parse

UPLOAD, DOWNLOAD, WITHIN = 1, 2, 3
FOUR = c_size_t(4)


class Sizes(Structure):
    _fields_ = [(axis, c_uint) for axis in "xyz"]


@pytest.fixture
def api():
    yield (api := stand_ins())
    api.cudaGetLastError()
    faults().value = 0


def made_by(function):
    handle = c_void_p()
    assert function(byref(handle)) == 0
    return handle


def launch(api, stream, grid=(1, 1, 1), block=(32, 1, 1)):
    return api.cudaLaunchKernel(None, Sizes(*grid), Sizes(*block), None, c_size_t(0), stream)


def test_a_bad_grid_fails(api):
    assert launch(api, None, grid=(70_000, 65_535, 1)) == 0
    assert launch(api, None, grid=(1, 65_536, 1)) == launch(api, None, grid=(0, 1, 1)) == 9
    assert launch(api, None, block=(64, 32, 1)) == api.cudaGetLastError() == 9


def test_a_stream_belongs_to_one_device(api):
    stream = made_by(api.cudaStreamCreate)
    with trace() as seen:
        api.cudaSetDevice(1)
        results = launch(api, stream), launch(api, None)
        api.cudaSetDevice(0)
    assert results == (400, 0)
    assert [(call.kind, call.device) for call in seen.of("launch")] == [("launch", 1)]


FORBIDDEN = {
    "allocation": lambda api, s, x: api.cudaMalloc(byref(c_void_p()), FOUR),
    "free": lambda api, s, x: api.cudaFree(x),
    "wait for the device": lambda api, s, x: api.cudaDeviceSynchronize(),
    "wait for the stream": lambda api, s, x: api.cudaStreamSynchronize(s),
    "wait for an event": lambda api, s, x: (
        api.cudaEventRecord(event := made_by(api.cudaEventCreate), s)
        or api.cudaEventSynchronize(event)
    ),
    "blocking copy": lambda api, s, x: api.cudaMemcpy(x, x, FOUR, WITHIN),
    "download": lambda api, s, x: api.cudaMemcpyAsync(
        create_string_buffer(4), x, FOUR, DOWNLOAD, s
    ),
    "other stream": lambda api, s, x: launch(api, None),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_capture_is_broken_by(name, api, cuda):
    stream, x = made_by(api.cudaStreamCreate), Buffer.zeros([1], np.float32, cuda)
    api.cudaStreamBeginCapture(stream, 0)
    result = FORBIDDEN[name](api, stream, c_void_p(x.address))
    assert api.cudaStreamEndCapture(stream, byref(c_void_p())) == 901
    assert result


def test_a_replay_copies_but_not_from_memory_that_was_reused(api, cuda):
    stream, x = made_by(api.cudaStreamCreate), Buffer.zeros([4], np.uint8, cuda)
    source = create_string_buffer(b"\1\2\3\4")
    api.cudaStreamBeginCapture(stream, 0)
    api.cudaMemcpyAsync(c_void_p(x.address), source, FOUR, UPLOAD, stream)
    graph = made_by(lambda result: api.cudaStreamEndCapture(stream, result))
    ready = made_by(lambda result: api.cudaGraphInstantiate(result, graph, 0))
    assert x.numpy().tolist() == [0, 0, 0, 0]
    assert api.cudaGraphLaunch(ready, stream) == 0
    assert x.numpy().tolist() == [1, 2, 3, 4]
    source[0] = 9
    assert api.cudaGraphLaunch(ready, stream) == 700


def test_batch_norm_has_cudnns_limit(api, cuda):
    model = parse("(float[N,2] x, float[2] s) => (y) { y = BatchNormalization(x, s, s, s, s) }")
    inputs = {"x": np.ones((65_536, 2), np.float32), "s": np.ones(2, np.float32)}
    with pytest.raises(OrtgradError, match="65,535 rows"):
        Session(model, cuda, threads=1).run(inputs)
