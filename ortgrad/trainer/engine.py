"""One training step on the device: the gradient run, a check and the update run, or all in one."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import owner
from ortgrad.runtime import CPU, Buffer, Profile, Session
from ortgrad.step.cached import LOSS, cached_name, first_pass
from ortgrad.step.short_batch import ShortBatch
from ortgrad.step.step import GradientOutputs
from ortgrad.step.transition import PENDING, UPDATES, Outcome
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.process_group import Distribution
from ortgrad.trainer.program import Program
from ortgrad.trainer.remembering import Memory
from ortgrad.trainer.state import State
from ortgrad.trainer.tied import last_layers_part
from ortgrad.trainer.updater import RowBuffers, Updater
from ortgrad.trainer.uploads import Uploader
from ortgrad.trainer.whole_step import WholeStep, in_view

UPDATE = "(update)"
"""In a profile, the check and the update together."""
_DRAWS_PER_RANK = 1 << 40  # of the numbers that decide dropout's masks
_SMALL_MODEL = 1 << 17  # weights; on the CPU, copying so few gradients costs less than a run

ProgramKind = Literal["whole step", "gradients", "part"] | ShortBatch
QueuedStep = Callable[[], Array]
"""Waits for the step, and gives its report."""


class Engine:
    """Moves a `State`. `compute` makes gradients, and `apply` spends them.

    Between the two, the state holds all dense gradients, the loss and the loss's weight.

    Attributes:
        outcome: Of the batch that was last applied.
        can_queue: Whether `queue` and `collect` can take the place of `compute` and `apply`.
        can_add_parts: Whether `compute_in_parts` can take the place of `compute`.
        is_random: Whether a step reads its `draw`.
    """

    def __init__(
        self, state: State, backend: Backend, distribution: Distribution, *, profile: bool = False
    ) -> None:
        self.state, self.backend = state, backend
        self.distribution, self.group = distribution, distribution.group
        self._step, self._task = step, task = state.step, state.step.task
        self.outcome = Outcome()
        self._updates: list[tuple[float, int]] | None = [] if profile else None  # seconds, bytes

        self._usual: ProgramKind = "whole step" if self._fits_one_run(profile) else "gradients"
        self._has_applied = False
        self._stream = backend.new_stream() if self._usual == "whole step" else None
        self.can_queue = bool(self._stream) and not (profile or step.objection)
        is_alone = self.group.size == 1 and state.device.kind == "cpu"
        self.can_add_parts = is_alone and self._usual == "gradients" and not profile
        self._hold: Buffer | None = None  # a CPU's step does without this input
        if self._stream or backend.cuda_graph:
            self._hold = Buffer.zeros((), state.dtype, state.device)
        distribution.plan(state, backend)
        self._programs: dict[ProgramKind, Program] = {}
        self._memories: dict[ProgramKind, Memory] = {}
        self._first_passes: dict[ShortBatch | None, Session] = {}
        self.is_random = task.seed_name in self._program(self._usual).session.inputs
        self._has_open_schedule = step.optimizer.has_open_schedule
        self._rows: RowBuffers = {}
        self._computed = False
        distribution.start(state)
        self._updater = cache(partial(Updater, state, backend, distribution.agreement_on_norm()))
        if self._usual == "gradients":  # otherwise it may never be needed
            self._updater()

    def _fits_one_run(self, profile: bool) -> bool:
        """It needs native kernels, and flat dense gradients that nothing else has to see first."""
        step, weights = self._step, self._task.model.weights.values()
        if step.sparse or step.optimizer.privacy or step.recomputes or self.group.size > 1:
            return False
        if not step.transition.is_elementwise:
            return False
        if self._task.int8:  # it tells the two passes apart by the loss among the outputs
            return False
        is_small = sum(x.data.size for x in weights if x.data is not None) <= _SMALL_MODEL
        pays = self.backend.target.has_own_memory or (is_small and not profile)
        return pays and self.backend.flattens(self.state.dense)

    def compute(
        self, batch: Mapping[str, Any], *, applies: bool = False, short: ShortBatch | None = None
    ) -> None:
        """The forward and the backward pass, on a batch from `Feeder.filled`.

        No state changes, unless `applies` promises that `apply` comes next. The whole step may then
        be taken here.
        """
        if self._step.objection:
            raise OrtgradError(self._step.objection)
        self._computed = self._has_applied = False
        run = short or (self._usual if applies else "gradients")
        if run == "whole step":
            self._close_schedule()
            self.state.send_counters()
        self._rows = self.distribution.combined(batch, partial(self._passes, run, batch))
        self._computed, self._has_applied = True, run == "whole step"

    def _passes(self, run: ProgramKind, batch: Mapping[str, Any]) -> RowBuffers:
        program = self._program(run)
        batch = self._memories[run].completed(batch) if run in self._memories else batch
        results = program.run({**batch, **self.draw()} if self.is_random else batch)
        return {n: (results[i], results[v]) for n, (i, v) in self._row_outputs.items()}

    def compute_in_parts(
        self, parts: Sequence[Mapping[str, Any]], loss: float, weight: float
    ) -> None:
        """As `compute`, by the second passes of cached gradients. Each part has its own draw."""
        self._computed = self._has_applied = False
        state, found = self.state, []
        total = np.zeros(state.dense.shape, state.dtype)
        for part in parts:
            results = self._program("part").run(part)
            total += state.dense.numpy(copy=False)
            rows = self._row_outputs.items()
            found.append({n: [results[key].numpy() for key in keys] for n, keys in rows})
        for buffer, value in (state.dense, total), (state.loss, loss), (state.weight, weight):
            buffer.copy_from(np.asarray(value))
        self._rows = {name: _summed([own[name] for own in found]) for name in self._row_outputs}
        self._computed = True

    def embed(
        self, batch: Mapping[str, Any], short: ShortBatch | None, ahead: int
    ) -> dict[str, Array]:
        """The first pass of cached gradients, for the batch that `compute` will get `ahead`."""
        if self._step.objection:
            raise OrtgradError(self._step.objection)
        if short not in self._first_passes:
            task = self._task
            int8_loss = cached_name(task, LOSS) if task.int8 else None
            self._first_passes[short] = self.backend.session(
                first_pass(task, short), half=task.half, int8_loss=int8_loss
            )
        session = self._first_passes[short]
        given = {**self.state.buffers, **batch, **self.draw(ahead)}
        return session.run({name: given[name] for name in session.inputs})

    def queue(self, batch: Mapping[str, Any], *, follows: bool) -> QueuedStep:
        """Start a whole step. Until `collect` has seen to it, the state is not to be touched.

        It may follow one other that has not been collected. It then gets its counters as if that
        one will be taken, so the device holds it back if that one is skipped.
        """
        state, stream, hold = self.state, self._stream, self._hold
        assert stream and hold
        self._computed = self._has_applied = False
        self._close_schedule()
        counts = dict(zip((UPDATES, PENDING), state.counts_after(follows), strict=True))
        for name, buffer in state.counters.items():
            stream.copy(buffer, np.array(counts[name]))
        try:
            if follows:
                stream.copy(hold, state.health)
            self._program("whole step").queue({**batch, **self.draw(ahead=follows)})
        finally:
            stream.clear(hold)
        return stream.download(state.report)

    def collect(self, step: QueuedStep) -> bool:
        """As `apply`. After False, a step that follows has done nothing, and is not collected."""
        assert self._stream
        self.outcome = Outcome(*step().tolist())
        if self.outcome.skipped:
            self._stream.synchronize()
            return False
        self._count_batch()
        return True

    @cached_property
    def uploader(self) -> Uploader:
        program = self._program(self._usual)
        dtypes = {name: program.session.inputs[name] for name in program.on_device}
        return Uploader(dtypes, self.state.device)

    def draw(self, ahead: int = 0) -> dict[str, Array]:
        """The inputs that decide the dropout masks of the next batch, or of one further `ahead`."""
        task, state = self._task, self.state
        batches = state.steps * self._step.accumulate + state.pending + ahead
        draw = self.group.rank * _DRAWS_PER_RANK + batches
        return {
            task.seed_name: np.array(state.seed, np.int64),
            task.draw_name: np.array(draw, np.int64),
        }

    def apply(self) -> bool:
        """Update, or add up for a later update. False means not finite, and nothing has changed."""
        start, state = time.perf_counter(), self.state
        computed, self._computed = self._computed, False
        has_applied, self._has_applied = self._has_applied, False
        self._close_schedule()
        outcome = state.outcome() if has_applied else self._updater().run(self._rows, computed)
        self.outcome = outcome
        if not outcome.skipped:
            self._count_batch()
            if self._updates is not None:
                moved = 0 if has_applied else self._updater().bytes
                self._updates.append((time.perf_counter() - start, moved))
        return not outcome.skipped

    def flush(self) -> None:
        """Update with the gradients that have been added up: an empty batch stands for the rest."""
        if (state := self.state).pending:
            state.dense.clear()
            state.report.clear()
            state.pending, self._computed = self._step.accumulate - 1, False
            self._updater().run({}, computed=False)
            self._count_batch()

    def _count_batch(self) -> None:
        self.state.count_batch()
        if not self.state.pending:
            self.distribution.share_weights()

    def _close_schedule(self) -> None:
        if self._has_open_schedule:
            self.state.end_schedule_at(None)
            self._has_open_schedule = False

    def read_gradients(self) -> dict[str, Array]:
        self.distribution.complete_gradients()
        gradients = {name: view.numpy() for name, view in self.state.gradients.items()}
        for name, (indices, values) in self._rows.items():
            gradients[name] = np.zeros(self._task.shapes[name], self.state.dtype)
            gradients[name][indices.numpy()] = values.numpy()
        return gradients

    def write_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Put these in place of the computed ones, if there are any."""
        for name, view in self.state.gradients.items():
            view.copy_from(gradients[name])
        self._rows = {name: self._as_rows(name, gradients[name]) for name in self._step.sparse}
        if not self._computed:
            self.state.loss.copy_from(np.array(0.0))
            self.state.weight.copy_from(np.array(1.0))

    def forget_batch(self) -> None:
        """The state has been replaced, so what `compute` last found no longer belongs to it."""
        self._computed, self._has_open_schedule = False, self._step.optimizer.has_open_schedule

    def reload(self) -> None:
        """A frozen weight has changed, which the gradient graph and its sessions hold."""
        self._step = self._step.of(self._task)
        self._programs.clear()
        self._first_passes.clear()
        self.state.embedded.clear()
        self._program(self._usual)

    def end_profiling(self) -> Profile:
        """Each of the model's nodes is charged for its gradient too."""
        profile = self._program(self._usual).session.end_profiling(skip=1)
        updates, self._updates = (self._updates or [])[1:], None
        update, moved = {UPDATE: sum(s for s, _ in updates)}, sum(n for _, n in updates)
        if moved and not self.backend.target.has_own_memory:
            profile = replace(profile, bytes=profile.bytes | {UPDATE: moved})
        names = {node.name for node in self._task.model.nodes} | {"loss"}
        by_owner: defaultdict[str, float] = defaultdict(float)
        for name, seconds in profile.by_node.items():
            by_owner[owner(name.removeprefix("fused "), names) or "(other)"] += seconds
        by_operator, by_node = (
            dict(sorted((times | update).items(), key=lambda item: -item[1]))
            for times in (profile.by_operator, by_owner)
        )
        return replace(profile, by_operator=by_operator, by_node=by_node)

    def _program(self, run: ProgramKind) -> Program:
        if run not in self._programs:
            self._programs[run] = self._bound(run)
        return self._programs[run]

    def _with_outputs(
        self, graph: Graph, names: GradientOutputs
    ) -> tuple[Graph, dict[str, Buffer | None]]:
        state, buckets = self.state, self.distribution.buckets
        places = {names.loss: state.loss, names.weight: state.weight}
        places |= {names.statistics[n]: view for n, view in state.statistics.next.items()}
        if buckets and buckets.signals:
            graph, dense = buckets.signalling(graph, names)
        else:
            graph, dense = self._with_gradients_in_place(graph, names)
        return graph, dict.fromkeys(graph.outputs) | places | dense

    def _with_gradients_in_place(
        self, graph: Graph, names: GradientOutputs
    ) -> tuple[Graph, dict[str, Buffer]]:
        if self.backend.target.has_own_memory and not self.backend.target.has_kernels:
            # Once compiled, a bias's gradient ends in a Squeeze, which `in_view` drops.
            graph = compile(graph, CompileOptions(self._task.target)).graph
        made, places = dict(graph.outputs), {}
        for parameter, name in names.dense.items():
            made[name], places[name] = in_view(made[name], self.state.gradients[parameter])
            part = last_layers_part(made[name], graph)
            if part is not None and not self.backend.target.has_own_memory:
                before = self._task.unique(f"{name} before its rows")
                made[before], places[before] = part, places[name]
        return replace(graph, outputs=made), places

    def _bound(self, run: ProgramKind) -> Program:
        short = run if run == "padded" or run == "one row" else None
        own = self._step.for_part_of_batch() if run == "part" else self._step
        graph, names = (own.for_short_batch(short) if short else own).gradient_graph()
        buffers, checkpointing = self.state.buffers, None
        if run == "whole step":
            step = WholeStep(self.state, graph, names, self._hold)
            graph, buffers, outputs = step.graph, buffers | step.inputs, step.outputs
        else:
            graph, outputs = self._with_outputs(graph, names)
            checkpointing = self._step.checkpointing(names)
            # A GPU would wait for the host, and int8 tells a forward pass only by the loss.
            if not (self.backend.target.has_own_memory or self._task.int8):
                memory = Memory(graph, partial(self.backend.session, half=self._task.half))
                self._memories[run], graph = memory, memory.graph
        self._row_outputs = names.rows
        # Waking a thread takes as long as a small model's matmuls do.
        size = sum(math.prod(self._task.shapes[name]) for name in self._task.parameters)
        spins = not (self.backend.target.has_own_memory or self.backend.helpers(size))
        load = partial(
            self.backend.session,
            checkpointing=checkpointing,
            half=self._task.half,
            int8_loss=names.loss if self._task.int8 else None,
            profile=run == self._usual and self._updates is not None,
            spin=spins,
            stream=self._stream if run == "whole step" else None,
        )
        hold = self._hold if run == "whole step" else None
        replay = self.backend.cuda_graph and not short  # at most one batch of an epoch is
        return Program(graph, load, buffers, outputs, replay=replay, hold=hold)

    def _as_rows(self, name: str, gradient: Array) -> tuple[Buffer, Buffer]:
        used = np.any(gradient != 0, axis=tuple(range(1, gradient.ndim)))
        if self._computed:  # a row that was read counts even if its gradient is zero
            used[self._rows[name][0].numpy()] = True
        indices, device = np.flatnonzero(used).astype(np.int64), self.state.device
        values = gradient[indices].astype(self.state.dtype)
        return Buffer.from_numpy(indices, device), Buffer.from_numpy(values, device)


def _summed(gradients: Sequence[Sequence[Array]]) -> tuple[Buffer, Buffer]:
    """Of sparse gradients, each of which has distinct indices, and their values."""
    union = np.unique(np.concatenate([indices for indices, _ in gradients]))
    total = np.zeros((len(union), *gradients[0][1].shape[1:]), gradients[0][1].dtype)
    for indices, values in gradients:
        total[np.searchsorted(union, indices)] += values
    return Buffer.from_numpy(union, CPU), Buffer.from_numpy(total, CPU)
