"""The backward pass and the transition as one graph, so that a step is one run.

It writes the state in place. Every write follows from the gradients' norm, and that from all
else, so nothing is overwritten while it may still be read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from gradient_builders.core import DataType, Spec, Tensor, dims, emitting, op, placeholder
from ortgrad.compiler.forms.cpu import before_reshaping
from ortgrad.compiler.forms.flatten import flatten
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer
from ortgrad.step.layout import LOSS_SCALE, SCALARS, STATISTICS
from ortgrad.step.step import GradientOutputs
from ortgrad.step.update import WEIGHT, rewritten
from ortgrad.trainer.state import State


def in_view(gradient: Tensor, view: Buffer) -> tuple[Tensor, Buffer]:
    """The gradient as it is made, and its place in that shape."""
    shape = dims.static((made := before_reshaping(gradient)).spec.shape)
    return made, view.view(shape) if shape else view


class WholeStep:
    """The graph, with the buffers of its further inputs and of its outputs.

    While the scalar `hold` is not finite, neither is the loss, and so a run changes no state.
    """

    def __init__(
        self, state: State, gradients: Graph, names: GradientOutputs, hold: Buffer | None = None
    ) -> None:
        self._state, self._unique = state, state.step.task.unique
        scalars = state.step.transition.scalars.now
        self._inputs = {self._unique(name): x for name, x in scalars.items()}
        self._results: dict[str, Tensor] = {}
        self.inputs: dict[str, Buffer] = {}
        self.outputs: dict[str, Buffer | None] = {}
        with emitting(name="optimizer", internal=True):
            self._place(gradients.outputs, names, hold)
        inputs = {**gradients.inputs, **self._inputs}
        self.graph = replace(gradients, inputs=inputs, outputs=self._results)

    def _place(
        self, found: Mapping[str, Tensor], names: GradientOutputs, hold: Buffer | None
    ) -> None:
        state, transition = self._state, self._state.step.transition
        loss, weight = found[names.loss], found[names.weight]
        if hold:
            held = self._read(hold)
            loss = op.Where(held < math.inf, loss, held)
        dense = {name: found[output] for name, output in names.dense.items()}
        statistics = {name: found[output] for name, output in names.statistics.items()}
        others, squared_norms = [loss, weight, *statistics.values()], []
        for segment in state.layout.segments:
            formula, buffers = transition.formulas[segment.formula], segment.buffers
            gradient, squared_norm = self._flat(buffers[WEIGHT], dense, others)
            self._write(gradient, state.own_gradients(buffers[WEIGHT]))
            slots = {slot: self._read(state.flat[buffer]) for slot, buffer in buffers.items()}
            if formula.measured is not formula.gradient:
                squared_norm = formula.squared_norm(gradient, slots)
            squared_norms.append(squared_norm)
            for slot, y in formula.on(gradient, slots).items():
                self._write(y, state.flat[buffers[slot]])
        if statistics:
            buffer, (new, _) = state.flat[STATISTICS], self._flat(STATISTICS, statistics)
            self._write(op.Where(transition.is_finite, new, self._read(buffer)), buffer)

        self._write(flatten(transition.report, [1] * len(transition.report))[0], state.report)
        scalars = {self._unique(name): y for name, y in transition.scalars.next.items()}
        for name in (SCALARS, LOSS_SCALE):
            if state.flat[name].size:  # all the writes before may read the old scalars
                flat, _ = self._flat(name, scalars, list(self._results.values()))
                self._write(flat, state.flat[name])
        counters = {name: self._read(buffer) for name, buffer in state.counters.items()}
        feed = transition.fed(loss, weight, counters, squared_norms)
        self._results = rewritten(self._results, feed)
        if not state.step.task.target.has_own_memory:  # made in their places, they need no copy
            for name, y in dense.items():
                self._write(*in_view(y, state.gradients[name]))

    def _flat(
        self, buffer: str, tensors: Mapping[str, Tensor], after: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        """Those of `tensors` that have a place in this buffer, laid out as it is."""
        layout = self._state.layout
        entries = [entry for entry in layout.entries.values() if entry.buffer == buffer]
        bounds = pairwise([*(entry.offset for entry in entries), layout.sizes[buffer]])
        padded_sizes = [end - start for start, end in bounds]
        return flatten([tensors[entry.name] for entry in entries], padded_sizes, after)

    def _read(self, buffer: Buffer) -> Tensor:
        name = self._unique(f"state {len(self.inputs)}")
        x = placeholder(Spec(DataType.from_numpy(buffer.dtype), buffer.shape), name)
        self._inputs[name], self.inputs[name] = x, buffer
        return x

    def _write(self, y: Tensor, buffer: Buffer) -> None:
        name = self._unique(f"next state {len(self.outputs)}")
        self._results[name], self.outputs[name] = y, buffer
