"""Moving the batches of `fit` to the device ahead of their steps."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortgrad.data import Batch
from ortgrad.runtime import Buffer, Device, Stream, as_buffer, cudart

_SLOTS = 3  # one batch is being uploaded, one is being queued, and one's step is running


class Staging:
    """Memory for one input, whose shape may change. It only grows, since allocating waits."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._flat: Buffer | None = None

    def buffer(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        size = math.prod(shape)
        if self._flat is None or self._flat.size < size:
            self._flat = Buffer.empty([size], dtype, self._device)
        return self._flat.view(shape)


class Uploader:
    """Copies batches through pinned memory, on a stream of its own that waits for no step.

    `dtypes` has the inputs that the device reads.
    """

    def __init__(self, dtypes: Mapping[str, Any], device: Device) -> None:
        self._dtypes, self._stream = dtypes, Stream(device)
        self._slots: Iterator[defaultdict[str, Staging]] = itertools.cycle(
            [defaultdict(lambda: Staging(device)) for _ in range(_SLOTS)]
        )

    def uploaded(
        self, batches: Iterable[Batch], is_wanted: Callable[[Mapping[str, Any]], bool]
    ) -> Iterator[Batch]:
        """Each has arrived when it is given, and stays as it is until the third after it is made.

        The source may refill its own arrays meanwhile.
        """
        batches = iter(batches)
        while True:
            with cudart.captures.shared():  # the user's transforms may use CUDA too
                if (batch := next(batches, None)) is None:
                    return
            if is_wanted(batch.arrays):
                batch = batch._replace(arrays=self._upload(batch.arrays))
            yield batch

    def _upload(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        slot = next(self._slots)
        copies: dict[str, Any] = {}
        for name, x in arrays.items():
            value = x if isinstance(x, np.ndarray) else as_buffer(x)
            if name not in self._dtypes:
                copies[name] = value.copy() if isinstance(value, np.ndarray) else value.numpy()
                continue
            copies[name] = buffer = slot[name].buffer(value.shape, self._dtypes[name])
            if isinstance(value, np.ndarray):
                self._stream.copy(buffer, value)
            else:  # on the stream that waits for its producer
                buffer.copy_from(value)
        self._stream.synchronize()
        return copies
