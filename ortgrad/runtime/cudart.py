"""Memory and copies on a GPU, through the CUDA runtime library that the provider has loaded.

ONNX Runtime's own Python calls do not serve: their arena rounds up to powers of two and never
frees, and they copy and wait on whichever device happens to be current.

All work here goes to the legacy default stream, and has finished when a function returns. Every
call that touches a device is made within `current`, which keeps it clear of captures.
"""

import contextlib
import ctypes
import functools
import gc
import io
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import onnxruntime as ort

from gradient_builders.errors import OrtgradError
from ortgrad.runtime import fork
from ortgrad.runtime.captures import CaptureLock
from ortgrad.runtime.failures import with_remedy

ALIGNMENT = 256
"""In bytes, as cudaMalloc gives. cuDNN and vectorised kernels count on it."""
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# cudaMalloc and cudaFree are slow, so the latest freed blocks are kept for the next batch.
_MOST_CACHED_BLOCKS, _MOST_CACHED_BYTES = 64, 1 << 28
_cached: dict[int, tuple[int, int]] = {}  # by address, the device and the size; oldest first

_OUT_OF_MEMORY = 2  # a status
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # attributes of a device

captures = CaptureLock()
is_lost = False
FORKED = "CUDA does not work in a process that was forked after its parent had started CUDA."
USE_SPAWN = 'Start processes by spawning them, as with multiprocessing.get_context("spawn").'


@functools.cache
def preload() -> None:
    """Find the libraries in NVIDIA's pip packages."""
    if hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):  # it prints what it misses
            ort.preload_dlls()


def device_count() -> int:
    """Raises `OSError` if there is no driver."""
    count = c_int(0)
    _driver().cuDeviceGetCount(byref(count))  # fails, and leaves 0, if the driver did not start
    return count.value


def wheel_version() -> int:
    """The major version of CUDA that the wheel was built for, or 0."""
    return int((getattr(ort, "cuda_version", None) or "0").partition(".")[0])


def driver_version() -> int:
    """The newest major version of CUDA that the driver can run."""
    version = c_int()
    call("cudaDriverGetVersion", byref(version))
    return version.value // 1000


def compute_capability(device: int) -> int:
    """80 is 8.0."""
    major, minor = c_int(), c_int()
    for number, attribute in ((major, _CAPABILITY_MAJOR), (minor, _CAPABILITY_MINOR)):
        call("cudaDeviceGetAttribute", byref(number), attribute, device)
    return 10 * major.value + minor.value


@contextlib.contextmanager
def current(device: int) -> Iterator[None]:
    """Make a device this thread's current one, and afterwards the one that it was using."""
    before, context = c_int(), c_void_p()
    with captures.shared():
        call("cudaGetDevice", byref(before))
        if before.value != device:
            _driver().cuCtxGetCurrent(byref(context))
            call("cudaSetDevice", device)
        try:
            yield
        finally:
            if context:  # going back to a device that was not in use would make a context on it
                call("cudaSetDevice", before)


@contextlib.contextmanager
def idle(device: int) -> Iterator[None]:
    """Make a device current, and wait for the work that other libraries have queued on it."""
    with current(device):
        call("cudaDeviceSynchronize")
        yield


def synchronize() -> None:
    """Wait for all streams of the current device, and report a fault of their kernels."""
    wait("cudaDeviceSynchronize")


def copy(
    target: int, source: int, nbytes: int, direction: int, device: int, *, wait: bool = True
) -> None:
    """Without `wait`, an upload has read its source on return, but may not have arrived."""
    with current(device):
        call("cudaMemcpy", c_void_p(target), c_void_p(source), c_size_t(nbytes), direction)
        if wait and direction != DEVICE_TO_HOST:  # only that direction has always finished
            call("cudaStreamSynchronize", None)


def zero(address: int, nbytes: int, device: int) -> None:
    with current(device):
        call("cudaMemset", c_void_p(address), 0, c_size_t(nbytes))
        call("cudaStreamSynchronize", None)


class Allocation:
    """Memory at `address` that lasts as long as this object."""

    def __init__(self, nbytes: int, device: int) -> None:
        size = _size_class(nbytes)
        self.address = _reuse(device, size) or _allocate(device, size)
        weakref.finalize(self, _retire, self.address, device, size).atexit = False


class Pinned:
    """Host memory at `address`, which a device copies to and from while the host goes on."""

    def __init__(self, nbytes: int, device: int) -> None:
        self.nbytes, address = nbytes, c_void_p()
        with current(device):
            is_pinned = _try_to_allocate("cudaMallocHost", address, nbytes)
        if is_pinned:
            self.address = address.value or 0
            weakref.finalize(self, free, "cudaFreeHost", self.address, device).atexit = False
        else:  # systems limit it. A copy of ordinary memory blocks, and is right too
            self._pageable = np.empty(nbytes, np.uint8)
            self.address = self._pageable.ctypes.data


def empty_cache() -> None:
    """Give the driver all memory that no buffer uses."""
    if _is_started():
        gc.collect()  # a graph's tensors refer to each other, and some to buffers
        _trim(0, 0)


def _size_class(nbytes: int) -> int:
    """Up to a sixteenth more, so that batches of nearly the same size can share a block."""
    unit = 1 << max(nbytes.bit_length() - 5, 0) if nbytes <= _MOST_CACHED_BYTES else 1
    unit = max(unit, ALIGNMENT)
    return max(-(-nbytes // unit), 1) * unit


def _allocate(device: int, size: int) -> int:
    address = c_void_p()
    with current(device):
        if not _try_to_allocate("cudaMalloc", address, size):
            empty_cache()
            if not _try_to_allocate("cudaMalloc", address, size):
                raise OrtgradError(
                    f"Could not allocate {size:,} bytes on cuda:{device}: out of memory. Close "
                    "other trainers, train fewer weights, or use a smaller batch."
                )
    return address.value or 0


def _try_to_allocate(name: str, address: c_void_p, size: int) -> bool:
    """False for lack of memory alone. Any other error is raised."""
    status = getattr(_runtime(), name)(byref(address), c_size_t(size))
    if status == _OUT_OF_MEMORY:
        _runtime().cudaGetLastError()
        return False
    _check(name, status)
    return True


def _reuse(device: int, size: int) -> int | None:
    for address, block in _cached.copy().items():
        if block == (device, size) and _claim(address):
            with current(device):
                synchronize()  # a library that had it through DLPack may still be reading it
            return address
    return None


def _claim(address: int) -> bool:
    """Finalizers change the cache at any moment. Whoever pops an entry owns its block."""
    return _cached.pop(address, None) is not None


def _retire(address: int, device: int, size: int) -> None:
    if size > _MOST_CACHED_BYTES:
        free("cudaFree", address, device)
    else:
        _cached[address] = device, size
        _trim(_MOST_CACHED_BLOCKS, _MOST_CACHED_BYTES)


def _trim(blocks: int, nbytes: int) -> None:
    """Keep the newest blocks that fit within both limits."""
    for address, (device, size) in reversed(_cached.copy().items()):
        blocks, nbytes = blocks - 1, nbytes - size
        if min(blocks, nbytes) < 0 and _claim(address):
            free("cudaFree", address, device)


def free(name: str, address: int, device: int) -> None:
    """For finalizers. It fails only where the context is lost, and the resource with it."""
    with contextlib.suppress(OrtgradError), current(device):
        call(name, c_void_p(address))


def call(name: str, *arguments: object) -> None:
    _check(name, getattr(_runtime(), name)(*arguments))


def wait(name: str, *arguments: object) -> None:
    """As `call`, for a function that blocks. Other threads run meanwhile."""
    _check(name, ctypes.CFUNCTYPE(c_int)((name, _runtime()))(*arguments))


def address_of(name: str) -> int:
    """Of a function, for a kernel to call."""
    return ctypes.cast(getattr(_runtime(), name), c_void_p).value or 0


def _check(name: str, status: int) -> None:
    if status:
        _runtime().cudaGetLastError()  # or the provider would take it for its next kernel's
        text = _runtime().cudaGetErrorString(status).decode()
        raise OrtgradError(f"{name} failed: {with_remedy(text)}")


@functools.cache
def _runtime() -> ctypes.CDLL:
    if is_lost:
        raise OrtgradError(f"{FORKED} {USE_SPAWN}")
    preload()
    major = wheel_version()
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    try:
        runtime = ctypes.PyDLL(name)  # keeps the GIL, which can take milliseconds to get back
    except OSError as error:
        raise OrtgradError(
            "The CUDA runtime could not be loaded. Move the tensors to the CPU, or run "
            "`ortgrad doctor --device cuda` to see what is missing."
        ) from error
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return runtime


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.PyDLL(DRIVER)
    driver.cuInit(0)
    return driver


@fork.in_child
def _lose_contexts() -> None:
    global captures, is_lost
    captures = CaptureLock()  # whichever thread held it is gone
    is_lost |= _is_started()
    _runtime.cache_clear()
    _cached.clear()


def _is_started() -> bool:
    return bool(_runtime.cache_info().currsize)
