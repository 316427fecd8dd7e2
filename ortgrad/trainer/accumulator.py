"""Several batches' gradients for one update."""

import numpy as np

from gradient_builders.core import Spec, dims, placeholder
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer
from ortgrad.step.layout import ACCUMULATED, ACCUMULATED_WEIGHT
from ortgrad.trainer.backend import Backend, Sweep
from ortgrad.trainer.state import State


class Accumulator:
    """Adds up gradients, each times its loss's weight: the mean is that of one large batch."""

    def __init__(self, state: State, backend: Backend) -> None:
        task, total = state.step.task, state.own(ACCUMULATED)
        gradients = state.own_gradients(ACCUMULATED)
        self._weight = state.scalar(ACCUMULATED_WEIGHT)
        self._factor = Buffer.zeros((), state.dtype, state.device)
        buffers = {"gradients": gradients, "total": total, "factor": self._factor}

        vector = Spec(task.dtype, (dims.fresh(),))
        g, t, factor = placeholder(vector), placeholder(vector), placeholder(Spec(task.dtype, ()))
        inputs, mean = {"gradients": g, "total": t, "factor": factor}, t * factor
        add = Graph(inputs, {"sum": t + g * factor})
        take = Graph(inputs, {"mean": mean, "zeros": mean * 0.0})
        self._add = Sweep(backend, add, buffers, {"sum": total})
        self._take = Sweep(backend, take, buffers, {"mean": gradients, "zeros": total})

    def add(self, weight: float) -> None:
        self._factor.copy_from(np.array(weight))
        self._add.run()
        self._weight.copy_from(np.array(self._weight.item() + weight))

    def take_mean(self) -> None:
        """Put the mean in place of the gradients, and start again from zero."""
        self._factor.copy_from(np.array(1 / (self._weight.item() or 1.0)))
        self._take.run()
        self._weight.copy_from(np.array(0.0))
