"""Making up inputs for a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradient_builders.core import Array, Tensor, nested
from gradient_builders.errors import OrtgradError
from ortgrad.function.feeds import Sizes, bind_sizes, is_numeric
from ortgrad.graph.graph import Graph
from ortgrad.graph.lookups import table_sizes


def completed(
    graph: Graph, given: Mapping[str, Any], rng: np.random.Generator, *, positive: bool = False
) -> dict[str, Any]:
    """`given`, and a random value for each other input. `positive` keeps floats in (0, 1)."""
    sizes: Sizes = {}
    for name in given.keys() & graph.inputs.keys():
        if is_numeric(x := graph.inputs[name]):
            bind_sizes(name, x.spec, np.shape(given[name]), sizes)
    values, tables = dict(given), table_sizes(nested(graph.nodes))
    for name, x in graph.inputs.items():
        if name in given:
            continue
        if not is_numeric(x):
            raise OrtgradError(f"{x.label} is {x.spec}, which cannot be made up. Give the inputs.")
        shape = [
            n if isinstance(n, int) else sizes.setdefault(n, _free_size(axis, x.rank))
            for axis, n in enumerate(x.shape)
        ]
        values[name] = _values(x, shape, tables.get(x), positive, rng).astype(x.dtype.numpy())
    return values


def _free_size(axis: int, rank: int) -> int:
    """A batch of two, short sequences, and images that can be halved five times."""
    return 2 if axis == 0 else 32 if rank >= 4 else 7


def _values(
    x: Tensor, shape: list[int], rows: int | None, positive: bool, rng: np.random.Generator
) -> Array:
    if "mask" in (x.name or "").lower() or not (shape or x.is_float):
        return np.ones(shape)
    if x.is_float:
        return np.asarray(rng.uniform(0.1, 0.9, shape) if positive else rng.normal(size=shape))
    return np.asarray(rng.integers(rows or 2, size=shape))
