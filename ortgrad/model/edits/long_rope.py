"""Choosing between LongRoPE's two rotary tables, where a file leaves that to its provider.

onnxruntime-genai's builder chooses by an `If`. For providers that have none (TensorRT-RTX, and
WebGPU with graph capture), it appends the table for long sequences to the other.
"""

from dataclasses import replace

import numpy as np

from gradient_builders.core import Rewriter, Tensor, emitting, scalar
from gradient_builders.core.control import cond
from ortgrad.graph.graph import Graph

_TABLES = "cos_cache", "sin_cache"


def with_rotary_tables_apart(graph: Graph) -> Graph:
    """The graph as it is, unless its tables are such."""
    cos, sin = (graph.weights.get(name) for name in _TABLES)
    mask = graph.inputs.get("attention_mask")
    if cos is None or sin is None or mask is None or "position_ids" in graph.inputs:
        return graph  # for DirectML, the file itself moves the positions to the second table
    if not (short := _length_of_first(sin)):
        return graph
    with emitting(name="long_rope"):
        chosen = cond(
            scalar(mask.size(-1)) > short,
            lambda: [table.slice(0, short) for table in (cos, sin)],
            lambda: [table.slice(0, 0, short) for table in (cos, sin)],
        )
    new = graph.rewritten(Rewriter(dict(zip((cos, sin), chosen, strict=True))))
    return replace(new, tensors={**new.tensors, **graph.weights})


def _length_of_first(sin: Tensor) -> int | None:
    """Only position 0 turns no pair, so a second such row begins a second table."""
    assert sin.data is not None
    if sin.rank != 2:
        return None
    starts = np.flatnonzero(~sin.data.numpy().any(axis=1))
    return int(starts[1]) if len(starts) == 2 and not starts[0] else None
