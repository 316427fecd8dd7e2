"""A CUDA stream of our own, whose copies pass through pinned memory and do not block the host."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from ortgrad.runtime import cudart, dlpack
from ortgrad.runtime.buffer import Buffer
from ortgrad.runtime.device import CPU, Device

_NON_BLOCKING, _WITHOUT_TIMING = 1, 2  # flags of a stream, and of an event
_SMALLEST_BLOCK = 1 << 12

# No stream is destroyed, since a session's destructor may still name it.
_spare_handles: defaultdict[int, list[int]] = defaultdict(list)


class Event:
    """A point in a stream."""

    def __init__(self, device: Device) -> None:
        self._device, handle = device, c_void_p()
        with device.current():
            cudart.call("cudaEventCreateWithFlags", byref(handle), _WITHOUT_TIMING)
        self.handle = handle.value or 0
        destroy = "cudaEventDestroy", self.handle, device.index
        weakref.finalize(self, cudart.free, *destroy).atexit = False

    def wait(self) -> None:
        with self._device.current():
            cudart.wait("cudaEventSynchronize", c_void_p(self.handle))


class Stream:
    """Work in order, which waits for no other stream's. It belongs to one thread at a time.

    The caller keeps the buffers that it names alive and unchanged until that work has finished.
    """

    def __init__(self, device: Device) -> None:
        self.device, spare = device, _spare_handles[device.index]
        try:
            self.handle = spare.pop()
        except IndexError:
            with device.current():
                cudart.call("cudaStreamCreateWithFlags", byref(new := c_void_p()), _NON_BLOCKING)
            self.handle = new.value or 0
        weakref.finalize(self, spare.append, self.handle).atexit = False
        self._spare: defaultdict[int, list[cudart.Pinned]] = defaultdict(list)  # by size
        self._busy: list[cudart.Pinned] = []

    def copy(self, target: Buffer, source: np.ndarray | Buffer) -> None:
        """Into a buffer on the device. A source on the host has been read on return."""
        if isinstance(source, Buffer) and _is_like(source, target):
            self._queue(target, source, cudart.DEVICE_TO_DEVICE)
        else:
            (pinned := self._pinned_like(target)).copy_from(source)
            self._queue(target, pinned, cudart.HOST_TO_DEVICE)

    def clear(self, target: Buffer) -> None:
        address, nbytes = c_void_p(target.address), c_size_t(target.nbytes)
        with self.device.current():
            cudart.call("cudaMemsetAsync", address, 0, nbytes, c_void_p(self.handle))

    def download(self, source: Buffer) -> Callable[[], np.ndarray]:
        """Returns a function that waits for the stream's work up to here, and gives the values."""
        self._queue(pinned := self._pinned_like(source), source, cudart.DEVICE_TO_HOST)
        with self.device.current():
            event = Event(self.device)
            cudart.call("cudaEventRecord", c_void_p(event.handle), c_void_p(self.handle))
        blocks, self._busy = self._busy, []

        def result() -> np.ndarray:
            event.wait()
            array = pinned.numpy()
            self._release(blocks)
            return array

        return result

    def synchronize(self) -> None:
        with self.device.current():
            cudart.wait("cudaStreamSynchronize", c_void_p(self.handle))
        self._release(self._busy)

    def _queue(self, target: Buffer, source: Buffer, direction: int) -> None:
        if target.size:
            ends = c_void_p(target.address), c_void_p(source.address), c_size_t(target.nbytes)
            with self.device.current():
                cudart.call("cudaMemcpyAsync", *ends, direction, c_void_p(self.handle))

    def _pinned_like(self, buffer: Buffer) -> Buffer:
        size = max(1 << (buffer.nbytes - 1).bit_length(), _SMALLEST_BLOCK)
        spare = self._spare[size]
        self._busy.append(block := spare.pop() if spare else cudart.Pinned(size, self.device.index))
        return Buffer(dlpack.Memory(block.address, buffer.shape, buffer.dtype, CPU, block))

    def _release(self, blocks: list[cudart.Pinned]) -> None:
        while blocks:
            block = blocks.pop()
            self._spare[block.nbytes].append(block)


def _is_like(a: Buffer, b: Buffer) -> bool:
    return (a.device, a.dtype, a.shape) == (b.device, b.dtype, b.shape)
