"""The second half of a step: from gradients in flat buffers to new weights, in place."""

from collections.abc import Callable, Mapping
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
    op,
    placeholder,
    topological,
)
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Binding, Buffer
from ortgrad.step.layout import GRADIENTS
from ortgrad.step.update import WEIGHT, Formula, UpdatePlan, with_rows
from ortgrad.trainer.backend import Backend, Sweep
from ortgrad.trainer.state import State

# On CUDA a much longer float32 sum may lose digits. On the CPU, threads share out the sums.
_SUMMED_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 20}

_Place = TypeVar("_Place", bound=Buffer | None)

RowBuffers = Mapping[str, tuple[Buffer, Buffer]]
"""For each parameter with a sparse gradient, their indices and values."""


@dataclass(frozen=True)
class _RowUpdate:
    """Moves the rows that have a gradient. If the others move too, a sweep moves all in between."""

    compute: Binding
    sweep: Sweep | None
    put: Binding

    def run(self, indices: Buffer, values: Buffer) -> None:
        self.compute.bind_inputs({"indices": indices, "values": values})
        changed = {f"new{i}": rows for i, rows in enumerate(self.compute.run().values())}
        if self.sweep:
            self.sweep.run()
        self.put.bind_inputs({"indices": indices, **changed})
        self.put.run()


class Updater:
    """Moves the parameters and the optimizer's slots in `state`.

    `check` reads the gradients once, for their norm, and works out the step's scalars. `update`
    then sweeps each group's formula over that group's part of the buffers.

    Attributes:
        dense: All dense gradients, in one flat buffer.
        gradients: Views of it, by parameter.
    """

    def __init__(self, state: State, backend: Backend) -> None:
        step = state.step
        self._step, self._state, self._backend = step, state, backend
        task = step.task
        self.dense, self.gradients = state.flat[GRADIENTS], state.gradients
        self.report = Buffer.zeros([4], state.dtype, state.device)
        self.loss, self.weight, squared_norm, rate = (self.report.view((), i) for i in range(4))
        self.count = Buffer.zeros((), np.int64, state.device)
        self._buffers: dict[Tensor, Buffer] = {}

        self._norms: Sweep | None = None
        gradients = [*map(self._input, self._norm_parts())]
        self._measured = [] if state.shard.rank else [*step.sparse]  # all ranks have them whole
        gradients += [self._rows_placeholder(name, f"values of {name}") for name in self._measured]
        plan = UpdatePlan(step.optimizer, step.groups, gradients, self._input(self.count))
        self._buffers |= {x: state.scalar(name) for name, x in plan.scalars.now.items()}

        results = {plan.squared_norm: squared_norm, plan.rate: rate}
        results |= {y: state.scalars.next[task.unique(n)] for n, y in plan.scalars.next.items()}
        if scale := task.loss_scale:
            for name, y in scale.next(self._input(self.loss), plan.squared_norm).items():
                self._buffers[scale.now[name]] = state.scalar(name)
                results[y] = state.scale.next[task.unique(name)]
        self._cut: dict[Tensor, Tensor] = {}
        for x in _scalars_read(plan):
            self._cut[x] = self._input(
                results.setdefault(x, Buffer.zeros((), state.dtype, state.device))
            )
        self._check = self._measure = self._bind(results)
        self._results, self._squared_norm = results, plan.squared_norm
        self._agree: Callable[[float], float] | None = None
        self._counts = step.optimizer.schedule is not None

        self._sweeps: list[Sweep] = []
        self._row_updates: dict[str, _RowUpdate] = {}
        for segment in state.layout.segments:
            formula = plan.formulas[segment.formula]
            if segment.start is None:
                slots = {slot: state.flat[buffer] for slot, buffer in segment.buffers.items()}
                self._add_row_update(formula, segment.parameters[0], slots)
            elif (own := state.own_gradients(segment.buffers[WEIGHT])).size:
                self._buffers[formula.gradient] = own
                slots = {slot: state.own(buffer) for slot, buffer in segment.buffers.items()}
                self._sweeps.append(self._sweep(formula, formula.slots.next, slots))

    def share_norm(self, agree: Callable[[float], float]) -> None:
        """Have each check go on with what `agree` makes of the squared norm.

        A GPU sums it with atomics, so equal gradients give norms that differ in their last bits.
        """
        results = dict(self._results)
        norm = results.pop(self._squared_norm)
        given = Rewriter({self._squared_norm: self._input(norm)})(results)
        self._measure = self._bind({self._squared_norm: norm})
        self._check = self._bind(dict(zip(given, results.values(), strict=True)))
        self._agree = agree

    def send_count(self) -> None:
        """Tell the device how many updates there have been, if a schedule asks."""
        if self._counts:
            self.count.copy_from(np.array(self._state.steps), wait=False)

    def check(self, rows: RowBuffers) -> list[float]:
        """The loss, its weight, the squared norm of the gradients, and the learning rate."""
        self.send_count()
        for name in rows.keys() & self._measured:
            self._measure.bind_inputs({f"values of {name}": rows[name][1]})
        if self._norms:
            self._norms.run()
        if self._agree:
            self._measure.run()
            norm = self._results[self._squared_norm]
            norm.copy_from(np.array(self._agree(norm.item())))
        self._check.run()
        return self.read_report()

    def read_report(self) -> list[float]:
        report: list[float] = self.report.numpy(copy=False).tolist()
        return report

    def update(self, rows: RowBuffers) -> None:
        """Take the step that was last checked."""
        for sweep in self._sweeps:
            sweep.run()
        for name, (indices, values) in rows.items():
            self._row_updates[name].run(indices, values)
        self._state.scalars.commit()
        self._state.steps += 1

    def _input(self, buffer: Buffer) -> Tensor:
        x = placeholder(Spec(DataType.from_numpy(buffer.dtype), buffer.shape))
        self._buffers[x] = buffer
        return x

    def _rows_placeholder(self, parameter: str, name: str) -> Tensor:
        task = self._step.task
        return placeholder(Spec(task.dtype, (dims.fresh(), *task.shapes[parameter][1:])), name)

    def _norm_parts(self) -> list[Buffer]:
        """Buffers that together have the norm of this rank's shard, once `_norms` has run."""
        start, size = self._state.shard.span
        dense, length = self.dense.view([size], start), _SUMMED_AT_ONCE[self._backend.target]
        if dense.size and self._backend.fuses(dense):
            return [dense]
        starts = range(0, dense.size, length)
        if len(starts) < 2 or self._backend.target != "cpu":
            return [dense.view([min(length, dense.size - i)], i) for i in starts]
        norms = Buffer.zeros([len(starts)], dense.dtype)
        part = placeholder(Spec(self._step.task.dtype, (dims.fresh(),)))
        graph = Graph({"part": part}, {"norm": op.Sqrt(op.ReduceSumSquare(part))})
        self._norms = Sweep(self._backend, graph, {"part": dense}, {"norm": norms}, length)
        return [norms]

    def _sweep(
        self, formula: Formula, following: Mapping[str, Tensor], slots: Mapping[str, Buffer]
    ) -> Sweep:
        self._buffers |= {formula.slots.now[slot]: flat for slot, flat in slots.items()}
        results = Rewriter(self._cut)(following.values())
        written = {y: slots[slot] for slot, y in zip(following, results, strict=True)}
        return Sweep(self._backend, *self._graph(written))

    def _add_row_update(self, formula: Formula, name: str, slots: Mapping[str, Buffer]) -> None:
        shape = self._step.task.shapes[name]
        views = {slot: flat.view(shape) for slot, flat in slots.items()}
        tables = {slot: self._input(view) for slot, view in views.items()}
        indices = placeholder(Spec(DataType.INT64, (dims.fresh(),)), "indices")
        changed = formula.on(SparseRows(indices, self._rows_placeholder(name, "values")), tables)
        compute = self._bind(dict.fromkeys(Rewriter(self._cut)(changed.values())))
        rows = {slot: self._rows_placeholder(name, f"new{i}") for i, slot in enumerate(changed)}
        put = self._bind({with_rows(tables[s], indices, x): views[s] for s, x in rows.items()})
        sweep = None
        if not formula.leaves_other_rows:
            sweep = self._sweep(formula, formula.without_gradient(), slots)
        self._row_updates[name] = _RowUpdate(compute, sweep, put)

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


def _scalars_read(plan: UpdatePlan) -> list[Tensor]:
    """The computed scalars that the formulas' work on elements reads."""
    nodes = topological(y for formula in plan.formulas for y in formula.slots.next.values())
    read = (x for node in nodes if node.outputs[0].rank for x in node.inputs)
    return list(dict.fromkeys(x for x in read if x is not None and x.node and not x.rank))
