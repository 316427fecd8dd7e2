"""What an operation asks of an H100, and how long a queue of operations takes.

Both sides are costed here, with the same numbers. The peaks are NVIDIA's or were measured by
others. The shares of them are assumptions. The L2 cache is ignored.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

BANDWIDTH = 0.85 * 3.0e12  # bytes a second
ISSUE_RATE = 0.7 * 132 * 128 * 1.755e9  # threads' instructions a second: SMs × lanes × clock
FLOP_RATES = {
    "matmul": 0.8 * 790e12,
    "tf32": 0.8 * 395e12,
    "convolution": 0.6 * 790e12,
    "attention": 0.45 * 790e12,
    "attention with a bias for each key": 0.36 * 790e12,  # more arithmetic for each score
    "attention with a dense bias": 0.25 * 790e12,  # and a load
    "attention in float32": 16e12,  # our own kernel, which has no tensor cores
}
UPLOAD_RATE = 12e9  # bytes a second, from pageable memory

KERNEL_SECONDS = 2e-6  # for the card to start a kernel and drain it
LAUNCH_SECONDS = 5e-6  # for the host to dispatch an operation that launches one
VIEW_SECONDS = 1e-6  # for the host to dispatch one that does not

# Instructions for each element, in libraries whose machine code is not read.
VECTORIZED = 8  # contiguous operands, in 16-byte loads
INDEXED = 50  # each element's offsets come from divisions, and it is loaded alone

_TILE = 64  # the fewest rows and columns that a matmul's block computes
_CHANNELS = 8  # the fewest that tensor cores convolve


@dataclass(frozen=True)
class Work:
    """One operation. It takes as long as the slowest of its bytes, FLOPs and instructions."""

    kind: str
    bytes: float = 0
    flops: float = 0
    unit: str = "matmul"
    instructions: float = 0
    launches: int = 1
    waits: bool = False  # the host reads its result before it goes on
    label: str = ""

    @property
    def limits(self) -> dict[str, float]:
        return {
            "bytes": self.bytes / (UPLOAD_RATE if self.kind == "upload" else BANDWIDTH),
            "FLOPs": self.flops / FLOP_RATES[self.unit],
            "instructions": self.instructions / ISSUE_RATE,
        }

    @property
    def seconds(self) -> float:
        return self.launches * KERNEL_SECONDS + max(self.limits.values())


ON_HOST = Work("waiting for the host", launches=0)
"""A view, or arithmetic on sizes."""


def seconds_by_kind(queue: Iterable[Work]) -> dict[str, float]:
    """The card's time. It runs each operation once the host has dispatched it."""
    seconds: defaultdict[str, float] = defaultdict(float)
    host = card = 0.0
    for work in queue:
        host += work.launches * LAUNCH_SECONDS or VIEW_SECONDS
        seconds[ON_HOST.kind] += max(host - card, 0)
        seconds[work.kind] += work.seconds
        card = max(host, card) + work.seconds
        if work.waits:
            host = card
    return dict(seconds)


def upload(size: float) -> Work:
    """A step that returns its loss leaves nothing for the next batch's copy to overlap."""
    return Work("upload", size, waits=True)


def matmul(rows: int, columns: int, inner: int, itemsize: float, size: float) -> Work:
    """`size` is the bytes that are read and written."""
    flops = 2 * _rounded_up(rows, _TILE) * _rounded_up(columns, _TILE) * inner
    kind = "thin matmuls" if min(rows, columns, inner) < _TILE else "matmuls"
    return Work(kind, size, flops, "matmul" if itemsize == 2 else "tf32")


def convolution(outputs: int, window: int, channels: int, size: float) -> Work:
    """Any of the three passes. Each of the layer's `outputs` sums a `window` of `channels`."""
    flops = 2 * outputs * window * _rounded_up(channels, _CHANNELS)
    return Work("convolutions", size, flops, "convolution")


def attention(
    scores: int, head: int, size: float, *, is_causal: bool, is_backward: bool, unit: str
) -> Work:
    """Two matmuls forward, and five backward, with a kernel before them and one after."""
    flops = 2 * scores * head * (5 if is_backward else 2) / (2 if is_causal else 1)
    return Work("attention", size, flops, unit, launches=3 if is_backward else 1)


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
