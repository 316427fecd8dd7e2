"""Keeping what a frozen reference makes of each example, so that later epochs need not run it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradient_builders.core import COMPOSITE, Array, Rewriter, placeholder
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.losses.objective import IGNORED
from ortgrad.losses.preferences import REMEMBERED
from ortgrad.runtime import Session

_MOST_ROWS = 1 << 20  # which take about 100 MB


class Memory:
    """Takes a remembered value out of a step's graph, and gives it to each batch as an input.

    Attributes:
        graph: The step's graph, without what computes that value.
    """

    def __init__(self, graph: Graph, load: Callable[[Graph], Session]) -> None:
        self.graph, self._session = graph, None
        self._known: dict[bytes, float] = {}
        # Apart from the step, the runtime would fuse a QDQ file's layers and round their inputs.
        if any(node.operator == "DequantizeLinear" for node in graph.nodes):
            return
        if node := next(
            (n for n in graph.nodes if n.operator == f"{COMPOSITE}::{REMEMBERED}"), None
        ):
            (y,), self._labels = node.outputs, node.attrs["labels"]
            self._name = name = Namer([*graph.inputs, *graph.outputs])("remembered")
            self._session, self._dtype = load(Graph(graph.inputs, {name: y})), y.dtype.numpy()
            given = placeholder(y.spec, name)
            graph = graph.rewritten(Rewriter({y: given}, exact=True))
            self.graph = replace(graph, inputs={**graph.inputs, name: given})

    def completed(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._session is None:
            return batch
        inputs = {name: np.asarray(batch[name]) for name in self._session.inputs}
        keys = _keys(inputs, self._labels)
        if keys and all(key in self._known for key in keys):
            values = np.array([self._known[key] for key in keys], self._dtype)
        else:
            values = self._session.run(inputs)[self._name]
            if keys and len(self._known) < _MOST_ROWS:
                self._known |= zip(keys, values.tolist(), strict=True)
        return {**batch, self._name: values}


def _keys(inputs: Mapping[str, Array], labels: str) -> list[bytes]:
    """A hash of each row up to its last label, or none unless all inputs have a value per token."""
    counts = inputs[labels] != IGNORED
    if any(x.shape[-2:] != counts.shape for x in inputs.values()):
        return []
    ends = counts.shape[1] - counts[:, ::-1].argmax(1)
    rows = ((x[..., row, :end].tobytes() for x in inputs.values()) for row, end in enumerate(ends))
    return [hashlib.blake2b(b"".join(parts), digest_size=16).digest() for parts in rows]
