"""DLPack capsules to and from plain addresses.

The runtime cannot make a view of device memory, and its releases differ in which types they
exchange. A capsule is a small C struct, so reading and writing it here serves them all alike.
"""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import cudart
from ortgrad.runtime.device import CPU, Device

DEVICE_CODES = {"cpu": 1, "cuda": 2}
_PINNED_HOST = 3
_LEGACY_DEFAULT_STREAM = 1
_TYPE_CODES: dict[np.dtype[Any], int] = {
    **{np.dtype(f"i{size}"): 0 for size in (1, 2, 4, 8)},
    **{np.dtype(f"u{size}"): 1 for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): 2 for size in (2, 4, 8)},
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(bool): 6,
}
_TYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in _TYPE_CODES.items()}
DTYPES = frozenset(_TYPE_CODES)


class Memory(NamedTuple):
    """A dense row-major tensor at an address, valid as long as `owner` lives."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: Device
    owner: object


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def request(tensor: Any) -> object:
    """A tensor's capsule. On a GPU, our copies will wait for the work that makes the tensor."""
    try:
        kind, index = getattr(tensor, "__dlpack_device__", lambda: (DEVICE_CODES["cpu"], 0))()
        if kind != DEVICE_CODES["cuda"]:
            return tensor.__dlpack__()
        # PyTorch exports only from its current device, of which it keeps a record of its own.
        torch = sys.modules.get("torch")
        current = torch.cuda.device if torch and torch.is_tensor(tensor) else cudart.current
        with current(index):
            return tensor.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
    except (BufferError, RuntimeError, ValueError) as error:
        raise OrtgradError(f"The tensor cannot be shared through DLPack: {error}") from error


def read(capsule: object) -> Memory:
    """The capsule stays unconsumed, so its own destructor releases the memory."""
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.device_type not in (*DEVICE_CODES.values(), _PINNED_HOST):
        raise OrtgradError("The tensor is on neither the CPU nor CUDA. Move it to one of them.")
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise OrtgradError("The tensor does not hold floats, integers or booleans. Convert it.")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and not _is_dense(shape, tensor.strides[: tensor.ndim]):
        raise OrtgradError("The tensor is not contiguous. Make it so, as with .contiguous().")
    on_cuda = tensor.device_type == DEVICE_CODES["cuda"]
    device = Device("cuda", tensor.device_id) if on_cuda else CPU
    return Memory(tensor.data + tensor.byte_offset, shape, dtype, device, capsule)


def write(memory: Memory) -> object:
    """NumPy makes the capsule, with a deleter that is safe in any thread; we relabel it."""
    capsule = unsigned_view(memory).__dlpack__()
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = DEVICE_CODES[memory.device.kind], memory.device.index
    tensor.code = _TYPE_CODES[memory.dtype]
    if 0 in memory.shape:
        tensor.strides = None  # 1.19 takes NumPy's strides of an empty array for gaps
    return capsule


def unsigned_view(memory: Memory) -> np.ndarray:
    """An array that keeps the owner alive. Its elements may be touched only on the CPU."""
    unsigned = np.dtype(f"u{memory.dtype.itemsize}")
    if 0 in memory.shape:  # its address may be null
        return np.empty(memory.shape, unsigned)
    interface = {"data": (memory.address, False), "shape": memory.shape, "typestr": unsigned.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=memory.owner))


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True
