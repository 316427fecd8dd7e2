"""The transition cut at the norm: from gradients in flat buffers to new weights, in place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gradient_builders.core import (
    DataType,
    Rewriter,
    SparseRows,
    Spec,
    Tensor,
    dims,
    placeholder,
    topological,
)
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Binding, Buffer
from ortgrad.step.layout import Segment
from ortgrad.step.transition import Outcome
from ortgrad.step.update import WEIGHT, Formula, deciding, rewritten, with_rows
from ortgrad.trainer.backend import Backend, ChunkedPass
from ortgrad.trainer.parameter_pass import ParameterPass
from ortgrad.trainer.state import State

_Place = TypeVar("_Place", bound=Buffer | None)

RowBuffers = Mapping[str, tuple[Buffer, Buffer]]
"""For each parameter with a sparse gradient, their indices and values."""


@dataclass(frozen=True)
class _RowUpdate:
    """Moves the rows that have a gradient. If the others move too, a pass moves all in between."""

    compute: Binding
    others: ChunkedPass | None
    put: Binding

    def run(self, indices: Buffer, values: Buffer) -> None:
        self.compute.bind_inputs({"indices": indices, "values": values})
        changed = {f"new{i}": rows for i, rows in enumerate(self.compute.run().values())}
        if self.others:
            self.others.run()
        self.put.bind_inputs({"indices": indices, **changed})
        self.put.run()


class Updater:
    """Moves `state` by the gradients that it holds.

    One run reads the gradients for their norm, and works out the step's scalars. The host then
    knows the transition's conditions, and runs only the passes over the buffers that they call for.
    With `agree`, the step goes on with what that function makes of this rank's squared norm.

    Attributes:
        bytes: Those of the dense buffers that the last run read and wrote.
    """

    def __init__(
        self, state: State, backend: Backend, agree: Callable[[float], float] | None = None
    ) -> None:
        self._state, self._backend, self._agree = state, backend, agree
        self.bytes = 0
        self._transition = transition = state.step.transition
        self._buffers = {transition.loss: state.loss, transition.weight: state.weight}
        self._buffers |= {x: state.scalar(name) for name, x in transition.scalars.now.items()}
        self._buffers |= {x: state.counters[name] for name, x in transition.counters.now.items()}

        # What the check computes: the rest of the report, and the scalars.
        report = {y: state.report.view((), i) for i, y in enumerate(transition.report)}
        self._results = dict(list(report.items())[2:])
        staged = state.scalars.next | state.scale.next
        taken = rewritten(transition.scalars.next, deciding({transition.is_finite: True}))
        self._results |= {y: staged[state.step.task.unique(name)] for name, y in taken.items()}
        self._norm_passes: list[ChunkedPass] = []
        self._passes: dict[bool, list[ChunkedPass | ParameterPass]] = {True: [], False: []}
        self._row_updates: dict[str, _RowUpdate] = {}
        squares = [y for segment in state.layout.segments for y in self._place(segment)]
        squared_norm = sum(squares[1:], squares[0]) if squares else self._input(self._scalar())

        if agree:
            self._norm = self._scalar()
            self._measure = self._bind({squared_norm: self._norm})
            squared_norm = self._input(self._norm)
        results = Rewriter({transition.squared_norm: squared_norm})(self._results)
        self._check = self._bind(dict(zip(results, self._results.values(), strict=True)))

    def run(self, rows: RowBuffers, computed: bool) -> Outcome:
        """Only gradients that were `computed` move the loss scale and the running statistics."""
        state = self._state
        state.send_counters()
        if rows and not state.shard.rank:
            values = {f"values of {name}": values for name, (_, values) in rows.items()}
            (self._measure if self._agree else self._check).bind_inputs(values)
        for norm_pass in self._norm_passes:
            norm_pass.run()
        if self._agree:
            self._measure.run()
            self._norm.copy_from(np.array(self._agree(self._norm.item())))
        self._check.run()
        outcome = state.outcome()
        if not outcome.skipped:
            self.bytes = state.shard.span.size * state.dense.dtype.itemsize  # read by the check
            for update in self._passes[state.is_due]:
                update.run()
                self.bytes += update.bytes
            for name, (indices, values_of_rows) in rows.items():
                self._row_updates[name].run(indices, values_of_rows)
            state.scalars.commit()
        if not computed:
            return outcome._replace(overflowed=0.0)
        if not outcome.skipped:
            state.statistics.commit()
        state.scale.commit()
        return outcome

    def _place(self, segment: Segment) -> list[Tensor]:
        """Adds the segment's updates, and returns the terms that it adds to the squared norm."""
        state, transition = self._state, self._transition
        formula = transition.formulas[segment.formula]
        cases = {
            is_due: formula.assuming({transition.is_finite: True, transition.is_due: is_due})
            for is_due in self._passes
            if is_due or state.step.accumulate > 1
        }
        if segment.start is None:
            slots = {slot: state.flat[buffer] for slot, buffer in segment.buffers.items()}
            self._add_row_update(cases[True], name := segment.parameters[0], slots)
            values = self._rows_placeholder(name, f"values of {name}")
            # All ranks have a sparse gradient whole, so one of them counts it.
            return [] if state.shard.rank else [formula.squared_norm(values, {})]
        if not (gradient := state.own_gradients(segment.buffers[WEIGHT])).size:
            return []
        self._buffers[formula.gradient] = gradient
        whole = {s: b for s, b in segment.buffers.items() if s not in formula.slots.reduced}
        slots = {slot: state.own(buffer) for slot, buffer in whole.items()}
        for is_due, case in cases.items():
            if formula.is_elementwise:
                self._passes[is_due].append(self._pass(case, case.slots.next, slots))
            else:
                results = dict(
                    zip(case.slots.next, self._cut(case.slots.next.values()), strict=True)
                )
                update = ParameterPass(self._backend, state, case, results, self._buffers)
                self._passes[is_due].append(update)
        return self._squared_norms(formula, gradient, slots)

    def _squared_norms(
        self, formula: Formula, gradient: Buffer, slots: Mapping[str, Buffer]
    ) -> list[Tensor]:
        backend, size = self._backend, gradient.size
        length = size if backend.fuses(gradient) else backend.target.longest_sum
        starts = range(0, size, length)
        if len(starts) > 1 and not backend.target.has_own_memory:
            sums = Buffer.zeros([len(starts)], gradient.dtype)
            spec = Spec(formula.gradient.dtype, (dims.fresh(),))
            of_slots = {slot: self._input(flat, spec) for slot, flat in slots.items()}
            of_chunk = formula.squared_norm(self._input(gradient, spec), of_slots)
            graph = self._graph({of_chunk[None]: sums})
            self._norm_passes.append(ChunkedPass(backend, *graph, length))
            return [self._input(sums).sum()]

        def chunk(buffer: Buffer, start: int) -> Tensor:
            return self._input(buffer.view([min(length, size - start)], start))

        return [
            formula.squared_norm(chunk(gradient, i), {s: chunk(b, i) for s, b in slots.items()})
            for i in starts
        ]

    def _pass(
        self, formula: Formula, following: Mapping[str, Tensor], slots: Mapping[str, Buffer]
    ) -> ChunkedPass:
        self._buffers |= {formula.slots.now[slot]: flat for slot, flat in slots.items()}
        results = zip(following, self._cut(following.values()), strict=True)
        written = {y: slots[slot] for slot, y in results}
        return ChunkedPass(self._backend, *self._graph(written))

    def _add_row_update(self, formula: Formula, name: str, slots: Mapping[str, Buffer]) -> None:
        shape = self._state.step.task.shapes[name]
        views = {slot: flat.view(shape) for slot, flat in slots.items()}
        tables = {slot: self._input(view) for slot, view in views.items()}
        indices = placeholder(Spec(DataType.INT64, (dims.fresh(),)), "indices")
        gradient = SparseRows(indices, self._rows_placeholder(name, "values"))
        changed = formula.on_rows(gradient, tables)
        compute = self._bind(dict.fromkeys(self._cut(changed.values())))
        rows = {slot: self._rows_placeholder(name, f"new{i}") for i, slot in enumerate(changed)}
        put = self._bind({with_rows(tables[s], indices, x): views[s] for s, x in rows.items()})
        others = self._pass(formula, formula.idle, slots) if formula.idle else None
        self._row_updates[name] = _RowUpdate(compute, others, put)

    def _cut(self, results: Iterable[Tensor]) -> list[Tensor]:
        """The same results, reading their computed scalars from buffers that the check fills."""
        nodes = topological(results := list(results))
        read = (x for node in nodes if node.outputs[0].rank for x in node.inputs)
        scalars = dict.fromkeys(x for x in read if x is not None and x.node and not x.rank)
        inputs = {x: self._input(self._results.setdefault(x, self._scalar())) for x in scalars}
        return Rewriter(inputs)(results)

    def _scalar(self) -> Buffer:
        return Buffer.zeros((), self._state.dtype, self._state.device)

    def _input(self, buffer: Buffer, spec: Spec | None = None) -> Tensor:
        x = placeholder(spec or Spec(DataType.from_numpy(buffer.dtype), buffer.shape))
        self._buffers[x] = buffer
        return x

    def _rows_placeholder(self, parameter: str, name: str) -> Tensor:
        task = self._state.step.task
        return placeholder(Spec(task.dtype, (dims.fresh(), *task.shapes[parameter][1:])), name)

    def _graph(
        self, written: Mapping[Tensor, _Place]
    ) -> tuple[Graph, dict[str, Buffer], dict[str, _Place]]:
        """The graph that fills these buffers, and the buffers of its inputs and its outputs."""
        read = [*written, *(x for node in topological(written) for x in node.inputs)]
        sources = dict.fromkeys(x for x in read if x is not None and not x.node and x.data is None)
        inputs = {f"in{i}" if x in self._buffers else str(x.name): x for i, x in enumerate(sources)}
        outputs = {f"out{i}": y for i, y in enumerate(written)}
        return (
            Graph(inputs, outputs),
            {name: self._buffers[x] for name, x in inputs.items() if x in self._buffers},
            {name: written[y] for name, y in outputs.items()},
        )

    def _bind(self, written: Mapping[Tensor, Buffer | None]) -> Binding:
        graph, inputs, outputs = self._graph(written)
        session = self._backend.in_place(graph, inputs.values())
        return session.bind({n: inputs[n] for n in session.inputs if n in inputs}, outputs)
