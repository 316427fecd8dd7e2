"""How far rounding can move each tensor, measured by running the model on jittered numbers.

The jitter is some tens of units in the last place, which is more than another kernel or another
order of summation adds. Each jitter is run in both directions, so that a ReLU which rounding could
flip does flip in one of the runs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradient_builders.core import Array
from ortgrad.testing.summary import Summaries, Summary, finfo, is_float, summarize

# Half-precision kernels add in float32, so only their results' last place is in doubt.
_JITTER = {"float64": 2.0**-44, "float32": 2.0**-18, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_PAIRS = 2
_MARGIN = 4
# A tensor that moves by this much of its size is rounding alone, as the gradient of attention's key
# bias is. That does not grow with the jitter, so it needs a wider margin.
_LOST, _LOST_MARGIN = 0.1, 32


def jitter_of(types: Iterable[str]) -> float:
    """The relative change that stands for rounding in the narrowest of these types."""
    return max((_JITTER.get(name, 0.0) for name in types), default=0.0)


def jittered(
    tensors: Mapping[str, Array], jitter: float, rng: np.random.Generator
) -> Iterator[dict[str, Array]]:
    """Copies of float tensors, in which each element is a little larger or a little smaller."""
    for _ in range(_PAIRS):
        ups = {name: np.less(rng.random(x.shape, np.float32), 0.5) for name, x in tensors.items()}
        for step in (jitter, -jitter):
            yield {name: _scaled(x, ups[name], step) for name, x in tensors.items()}


def _scaled(x: Array, up: Array, step: float) -> Array:
    wide = np.promote_types(x.dtype, np.float32).type
    return np.asarray(x * (up * wide(2 * step) + wide(1 - step)), x.dtype)


def of_stored(tensor: Array) -> Summary:
    """Of a weight, which an exporter's constant folding may round once or twice."""
    summary = summarize(tensor)
    return replace(summary, tolerance=2 * float(finfo(tensor.dtype).eps) * summary.norm)


def of_computed(tensor: Array) -> Summary:
    """With the least tolerance that its type allows. Integers have none."""
    summary = summarize(tensor)
    least = _MARGIN * jitter_of([tensor.dtype.name]) * summary.norm if is_float(tensor) else 0.0
    return replace(summary, tolerance=least)


def widened(
    summaries: Summaries, centre: Summaries, runs: Sequence[Summaries], jitter: float
) -> Summaries:
    """With tolerances that allow for how far the jittered `runs` moved each tensor of `centre`."""
    result: Summaries = {kind: {} for kind in summaries}
    for kind, named in summaries.items():
        # One kernel gives an exact zero where another leaves the rounding of the terms that cancel.
        cancels = kind in ("gradient", "backward", "update")
        zero = jitter * max((s.norm for s in named.values()), default=0) if cancels else 0
        for name, s in named.items():
            moved = (centre[kind][name].distance(r[kind][name]) for r in runs if name in r[kind])
            noise = max(filter(math.isfinite, moved), default=0)
            allowed = _MARGIN * noise if noise < _LOST * s.norm else max(_LOST_MARGIN * noise, zero)
            result[kind][name] = replace(s, tolerance=s.tolerance + allowed)
    return result


def looseness(summaries: Mapping[str, Summary]) -> float:
    """The widest relative tolerance, among tensors that are more than rounding."""
    return max(
        (s.tolerance / s.norm for s in summaries.values() if s.tolerance < s.norm), default=0
    )
