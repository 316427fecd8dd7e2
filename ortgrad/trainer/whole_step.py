"""Gradients, check and update as one graph, so that a GPU runs a step without the host.

It writes the state in place. Every write follows from the gradients' norm, and that from all
else, so nothing is overwritten while it may still be read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from gradient_builders.core import DataType, Spec, Tensor, emitting, op, placeholder
from ortgrad.compiler.forms.flatten import flatten
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer
from ortgrad.step.layout import LOSS_SCALE, SCALARS, STATISTICS
from ortgrad.step.step import GradientOutputs
from ortgrad.step.update import WEIGHT, UpdatePlan
from ortgrad.trainer.state import State


class WholeStep:
    """The graph, with the buffers of its further inputs and of its outputs.

    `report` gets what `Updater.check` returns. `count` must hold the number of updates so far.
    """

    def __init__(
        self, state: State, gradients: Graph, names: GradientOutputs, report: Buffer, count: Buffer
    ) -> None:
        self._state, self._unique = state, state.step.task.unique
        self._inputs: dict[str, Tensor] = {}
        self._results: dict[str, Tensor] = {}
        self.inputs: dict[str, Buffer] = {}
        self.outputs: dict[str, Buffer | None] = {}
        with emitting(name="optimizer", internal=True):
            self._update(gradients.outputs, names, report, count)
        inputs = {**gradients.inputs, **self._inputs}
        self.graph = replace(gradients, inputs=inputs, outputs=self._results)

    def _update(
        self, found: Mapping[str, Tensor], names: GradientOutputs, report: Buffer, count: Buffer
    ) -> None:
        state, step, segments = self._state, self._state.step, self._state.layout.segments
        loss, weight = found[names.loss], found[names.weight]
        dense = {name: found[output] for name, output in names.dense.items()}
        statistics = {name: found[output] for name, output in names.statistics.items()}
        others = [loss, weight, *statistics.values()]
        flats = [self._flat(segment.buffers[WEIGHT], dense, others) for segment in segments]

        norms = [norms for _, norms in flats]
        plan = UpdatePlan(step.optimizer, step.groups, norms, self._read("updates", count))
        self._inputs |= {self._unique(name): x for name, x in plan.scalars.now.items()}
        is_finite = (abs(loss) < math.inf) & (plan.squared_norm < math.inf)

        def commit(buffer: str, old: Tensor, new: Tensor) -> None:
            self._write(buffer, op.Where(is_finite, new, old), state.flat[buffer])

        for segment, (gradient, _) in zip(segments, flats, strict=True):
            self._write("gradients", gradient, state.own_gradients(segment.buffers[WEIGHT]))
            now = {slot: self._read(b, state.flat[b]) for slot, b in segment.buffers.items()}
            for slot, y in plan.formulas[segment.formula].on(gradient, now).items():
                commit(segment.buffers[slot], now[slot], y)
        if statistics:
            old = self._read(STATISTICS, state.flat[STATISTICS])
            commit(STATISTICS, old, self._flat(STATISTICS, statistics)[0])

        now, following = plan.scalars.now, plan.scalars.next
        self._write_scalars(
            SCALARS, {n: op.Where(is_finite, y, now[n]) for n, y in following.items()}
        )
        if scale := step.task.loss_scale:
            self._inputs |= {self._unique(name): x for name, x in scale.now.items()}
            self._write_scalars(LOSS_SCALE, scale.next(loss, plan.squared_norm))
        told = [loss, weight, plan.squared_norm, plan.rate]
        self._write("report", flatten(told, [1] * len(told))[0], report)

    def _flat(
        self, buffer: str, tensors: Mapping[str, Tensor], after: Sequence[Tensor] = ()
    ) -> tuple[Tensor, ...]:
        """Those of `tensors` that have a place in this buffer, laid out as it is."""
        layout = self._state.layout
        entries = [entry for entry in layout.entries.values() if entry.buffer == buffer]
        bounds = pairwise([*(entry.offset for entry in entries), layout.sizes[buffer]])
        rooms = [end - start for start, end in bounds]
        return flatten([tensors[entry.name] for entry in entries], rooms, after)

    def _write_scalars(self, buffer: str, scalars: Mapping[str, Tensor]) -> None:
        """Last of all, since the formulas read the old ones."""
        if scalars:
            named = {self._unique(name): y for name, y in scalars.items()}
            flat, _ = self._flat(buffer, named, list(self._results.values()))
            self._write(buffer, flat, self._state.flat[buffer])

    def _read(self, what: str, buffer: Buffer) -> Tensor:
        name = self._unique(f"all {what}")
        self.inputs[name] = buffer
        self._inputs[name] = placeholder(
            Spec(DataType.from_numpy(buffer.dtype), buffer.shape), name
        )
        return self._inputs[name]

    def _write(self, what: str, y: Tensor, buffer: Buffer) -> None:
        name = self._unique(f"next {what} {len(self.outputs)}")
        self._results[name], self.outputs[name] = y, buffer
