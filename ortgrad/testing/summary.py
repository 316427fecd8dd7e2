"""A tensor of any size in a few numbers, from which its distance to another can be estimated.

The numbers are a count sketch: each element is added to one bucket, with a pseudo-random sign. That
is linear and keeps squared norms on average, so two sketches are about as far apart as their
tensors. Baselines hold sketches, so nothing here may change without a new version of their format.
"""

import hashlib
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import ml_dtypes
import numpy as np

from gradient_builders.core import Array

BUCKETS = 43  # a prime, so that a matrix's column does not fall into one bucket
_CHUNK = BUCKETS * 2048

NamedArrays = dict[str, Array]

TensorKind = Literal["weight", "output", "gradient", "loss", "update", "forward", "backward"]
"""The last two are inner tensors, which only locate a difference that the others have shown."""


@dataclass(frozen=True)
class Summary:
    shape: tuple[int, ...]
    norm: float
    sketch: Array
    nonfinite: int  # a checksum of where infinities and NaN lie, which count as 0 in the others
    tolerance: float = 0.0  # the distance that rounding can explain

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def distance(self, other: "Summary") -> float:
        """The norm of the difference, whatever shapes the elements are laid out in."""
        if (self.size, self.nonfinite) != (other.size, other.nonfinite):
            return math.inf
        return math.hypot(*(self.sketch - other.sketch))


Summaries = dict[TensorKind, dict[str, Summary]]


def summarize(tensor: Array) -> Summary:
    flat = tensor.ravel()
    if flat.dtype.kind in "OUS":
        flat = np.array([zlib.crc32(str(text).encode()) for text in flat])
    # Attention masks are -inf in one export and the lowest float in another.
    huge = float(finfo(flat.dtype).max) / 2 if is_float(flat) else math.inf
    sketch, norm, nonfinite = np.zeros(BUCKETS), 0.0, 0
    for index, start in enumerate(range(0, flat.size, _CHUNK)):
        chunk = flat[start : start + _CHUNK].astype(np.float64)
        if (special := np.flatnonzero(~(np.abs(chunk) < huge))).size:
            signs = np.nan_to_num(np.sign(chunk[special]), nan=0)
            marks = np.stack([start + special, signs]).astype("<i8")
            nonfinite, chunk[special] = zlib.crc32(marks.tobytes(), nonfinite), 0
        norm = math.hypot(norm, float(np.linalg.norm(chunk)))
        chunk *= _signs(index)[: chunk.size]
        chunk.resize(chunk.size + -chunk.size % BUCKETS, refcheck=False)  # with zeros
        sketch += chunk.reshape(-1, BUCKETS).sum(axis=0)
    return Summary(tensor.shape, norm, sketch, nonfinite)


def summarize_all(
    tensors: Mapping[TensorKind, NamedArrays], how: Callable[[Array], Summary] = summarize
) -> Summaries:
    return {kind: {name: how(x) for name, x in named.items()} for kind, named in tensors.items()}


@lru_cache(maxsize=32)
def _signs(chunk: int) -> Array:
    """From a hash, since NumPy's generators may change between its versions."""
    digest = hashlib.shake_128(f"ortgrad sketch {chunk}".encode()).digest(_CHUNK // 8)
    return 1 - 2 * np.unpackbits(np.frombuffer(digest, np.uint8)).astype(np.int8)


def is_float(tensor: Array) -> bool:
    return tensor.dtype.kind == "f" or tensor.dtype == ml_dtypes.bfloat16


def finfo(dtype: np.dtype[Any]) -> "np.finfo[Any]":
    """NumPy's own does not know bfloat16."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
