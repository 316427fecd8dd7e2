import gc
import weakref

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_array_equal

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import Buffer, Session, as_buffer
from tests.runtime.graphs import parse

DTYPES = [bool, np.uint8, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_survives_copies_dlpack_and_a_session(dtype, shape, place):
    array = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    buffer = Buffer.from_dlpack(Buffer.from_numpy(array, place))
    assert_array_equal(buffer.numpy(), array, strict=True)
    assert_array_equal(Buffer.zeros(shape, dtype, place).numpy(), np.zeros_like(array), strict=True)

    kind = ir.DataType.from_numpy(array.dtype).name.lower() + ("[A,B]" if shape else "")
    session = Session(parse(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}"), place, threads=1)
    for x in (array, buffer):
        assert_array_equal(session.run({"x": x})["y"], array, strict=True)
        assert_array_equal(session.run_on_device({"x": x})["y"].numpy(), array, strict=True)


def test_from_numpy_and_numpy_copy(place):
    array = np.ones(3, np.float32)
    buffer = Buffer.from_numpy(array, place)
    before = buffer.numpy()
    buffer.copy_from(np.zeros(3))
    assert array.tolist() == before.tolist() == [1, 1, 1]
    assert buffer.numpy().tolist() == [0, 0, 0]


@pytest.mark.parametrize("make", [as_buffer, Buffer.from_numpy])
def test_strides_and_byte_order_are_honoured(make):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    for odd in (array.T, array[:, ::-1], array.astype(">f4"), np.broadcast_to(array[0], (2, 3))):
        assert_array_equal(make(odd).numpy(), odd)


def test_views_share_the_flat_buffer_and_keep_it_alive(place):
    flat, (matrix, scalar, nothing) = Buffer.joined([(2, 2), (), (0,)], np.float32, place)
    matrix.copy_from([[1, 2], [3, 4]])
    scalar.copy_from(Buffer.from_numpy(np.float32(5), place))
    assert flat.numpy().tolist() == [1, 2, 3, 4, 5]
    flat.copy_from(np.arange(5))
    del flat, matrix, nothing
    gc.collect()
    assert scalar.item() == 4


@pytest.mark.parametrize(("shape", "start"), [((5,), 0), ((2,), 3), ((1,), -1), ((-1, -1), 0)])
def test_a_view_cannot_leave_its_buffer(shape, start):
    with pytest.raises(OrtgradError, match="does not fit"):
        Buffer.zeros([4], np.float32).view(shape, start)


@pytest.mark.parametrize("source", [np.ones(1, int), np.full(2, 0.5), np.array(["a", "b"])])
def test_a_copy_neither_broadcasts_nor_truncates(source):
    with pytest.raises(OrtgradError, match="Cannot copy"):
        Buffer.zeros([2], np.int64).copy_from(source)


def test_dlpack_shares_memory_and_releases_it_with_the_last_user():
    array = np.zeros((2, 3), np.float32)
    alive, address = weakref.ref(array), array.ctypes.data
    buffer = Buffer.from_dlpack(array)
    assert buffer.native.data_ptr() == address
    exported = np.from_dlpack(buffer.view([3], 3))
    del array, buffer
    assert exported.ctypes.data == address + 12
    assert alive() is not None
    del exported
    assert alive() is None


def test_dlpack_refuses_what_it_cannot_share():
    with pytest.raises(OrtgradError, match="not contiguous"):
        Buffer.from_dlpack(np.zeros((2, 3)).T)
    with pytest.raises(OrtgradError, match="floats, integers or booleans"):
        Buffer.from_dlpack(np.zeros(2, np.complex64))


@pytest.mark.slow
def test_pytorch_shares_memory_both_ways(device):
    torch = pytest.importorskip("torch")
    for dtype in (torch.bool, torch.bfloat16, torch.float16, torch.float32):
        tensor = torch.zeros(2, 3, dtype=dtype, device=device)
        buffer = as_buffer(tensor)
        buffer.copy_from(np.ones((2, 3), bool))
        back = torch.from_dlpack(buffer)
        assert tensor.all() and back.dtype == dtype and back.data_ptr() == tensor.data_ptr()
