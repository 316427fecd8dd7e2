"""An exponential moving average of the parameters."""

import numpy as np

from gradient_builders.core import Spec, dims, placeholder
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer
from ortgrad.trainer.backend import Backend, Sweep
from ortgrad.trainer.state import State


class MovingAverage:
    """Its bias is corrected as Adam's moments are, so the untrained weights have no part in it."""

    def __init__(self, state: State, backend: Backend, decay: float) -> None:
        self._state, self._decay = state, decay
        self._share = Buffer.zeros((), state.dtype, state.device)
        dtype = state.step.task.dtype
        vector = Spec(dtype, (dims.fresh(),))
        new, old, share = placeholder(vector), placeholder(vector), placeholder(Spec(dtype, ()))
        graph = Graph({"new": new, "old": old, "share": share}, {"next": old + (new - old) * share})
        pairs = [(state.flat[w], state.flat[a]) for w, a in state.layout.average_buffers.items()]
        self._sweeps = [
            Sweep(backend, graph, {"new": w, "old": a, "share": self._share}, {"next": a})
            for w, a in pairs
            if w.size
        ]

    def update(self) -> None:
        """Take in the weights of the update that has just been counted."""
        self._share.copy_from(np.array((1 - self._decay) / (1 - self._decay**self._state.steps)))
        for sweep in self._sweeps:
            sweep.run()
