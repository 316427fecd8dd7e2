"""One training step on the device: the gradient run, a check, and the update run."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradient_builders.core import Array, dims
from ortgrad.compiler.forms.cpu import before_reshaping
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.names import owner
from ortgrad.runtime import Buffer, Profile
from ortgrad.step.loss_scale import LossScale
from ortgrad.trainer.accumulator import Accumulator
from ortgrad.trainer.average import MovingAverage
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.process_group import Distribution
from ortgrad.trainer.program import Program
from ortgrad.trainer.state import State
from ortgrad.trainer.updater import RowBuffers, Updater

UPDATE = "(update)"
"""In a profile, the check and the update together."""
_DRAWS_PER_RANK = 1 << 40  # of the numbers that decide dropout's masks


class Engine:
    """Moves a `State`. `compute` makes gradients, and `apply` spends them.

    Between the two, `updater` holds all dense gradients, the loss and the loss's weight.

    Attributes:
        loss, weight, rate: Of the batch that was last applied.
        overflowed: Whether that batch was skipped for a loss scale that has now been lowered.
    """

    def __init__(
        self, state: State, backend: Backend, distribution: Distribution, *, profile: bool = False
    ) -> None:
        self.state, self.backend = state, backend
        self.distribution, self.group = distribution, distribution.group
        self._step, self._task = step, task = state.step, state.step.task
        self.loss = self.weight = self.rate = 0.0
        self._update_seconds: list[float] | None = [] if profile else None
        self.overflowed = False

        self.updater = Updater(state, backend)
        self._sum = Accumulator(state, backend) if step.accumulate > 1 else None
        self._average = MovingAverage(state, backend, step.ema) if step.ema else None

        self._program = self._bound(padded=False, profile=profile)
        self._is_random = task.seed_name in self._program.session.inputs
        self._has_open_schedule = step.optimizer.has_open_schedule
        self._rows: RowBuffers = {}
        self._computed = False
        distribution.start(state, self.updater)

    def compute(self, batch: Mapping[str, Any]) -> None:
        """The forward and the backward pass, on a batch from `Feeder.filled`. No state changes."""
        self._computed = False
        if self.distribution.has_work(batch):
            program = self._padded_program if self._task.rows_name in batch else self._program
            results = program.run({**batch, **self.draw()} if self._is_random else batch)
            self._rows = {n: (results[i], results[v]) for n, (i, v) in self._row_outputs.items()}
        self._rows = self.distribution.reduce(batch, self._rows)
        self._computed = True

    def draw(self) -> dict[str, Array]:
        """The inputs that decide the next batch's dropout masks."""
        task, state = self._task, self.state
        draw = (
            self.group.rank * _DRAWS_PER_RANK + state.steps * self._step.accumulate + state.pending
        )
        return {
            task.seed_name: np.array(state.seed, np.int64),
            task.draw_name: np.array(draw, np.int64),
        }

    def apply(self) -> bool:
        """Update, or add up for a later update. False means not finite, and nothing has changed."""
        start, state = time.perf_counter(), self.state
        computed, self._computed = self._computed, False
        if self._has_open_schedule:
            state.end_schedule_at(None)
            self._has_open_schedule = False
        self.loss, self.weight, squared_norm, self.rate = self.updater.check(self._rows)
        is_scale_suspect = computed and math.isfinite(self.loss) and not math.isfinite(squared_norm)
        self.overflowed = is_scale_suspect and state.loss_scale > LossScale.LEAST
        if computed:
            state.scale.commit()
        if not (math.isfinite(self.loss) and math.isfinite(squared_norm)):
            return False
        if computed:
            state.statistics.commit()
        if self._sum is None:
            self._update(self._rows)
        else:
            self._sum.add(self.weight)
            state.pending += 1
            if state.pending >= self._step.accumulate:
                self.flush()
        if self._update_seconds is not None:
            self._update_seconds.append(time.perf_counter() - start)
        return True

    def flush(self) -> None:
        """Update with the gradients that have been added up, however few."""
        if self._sum and self.state.pending:
            self._sum.take_mean()
            self.updater.check({})
            self._update({})
            self.state.pending = 0

    def _update(self, rows: RowBuffers) -> None:
        self.updater.update(rows)
        self.distribution.share_weights()
        if self._average:
            self._average.update()

    def read_gradients(self) -> dict[str, Array]:
        self.distribution.complete_gradients()
        gradients = {name: view.numpy() for name, view in self.updater.gradients.items()}
        for name, (indices, values) in self._rows.items():
            gradients[name] = np.zeros(self._task.shapes[name], self.state.dtype)
            gradients[name][indices.numpy()] = values.numpy()
        return gradients

    def write_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Put these in place of the computed ones, if there are any."""
        for name, view in self.updater.gradients.items():
            view.copy_from(gradients[name])
        self._rows = {name: self._as_rows(name, gradients[name]) for name in self._step.sparse}
        if not self._computed:
            self.updater.loss.copy_from(np.array(0.0))
            self.updater.weight.copy_from(np.array(1.0))

    def forget_batch(self) -> None:
        """The state has been replaced, so what `compute` last found no longer belongs to it."""
        self._computed, self._has_open_schedule = False, self._step.optimizer.has_open_schedule

    def reload(self) -> None:
        """A frozen weight has changed, which the gradient graph and its sessions hold."""
        self._step = self._step.of(self._task)
        vars(self).pop("_padded_program", None)
        self._program = self._bound(padded=False, profile=self._update_seconds is not None)

    def end_profiling(self) -> Profile:
        """Each of the model's nodes is charged for its gradient too."""
        profile = self._program.session.end_profiling(skip=1)
        update, self._update_seconds = {UPDATE: sum((self._update_seconds or [])[1:])}, None
        names = {node.name for node in self._task.model.nodes} | {"loss"}
        by_owner: defaultdict[str, float] = defaultdict(float)
        for name, seconds in profile.by_node.items():
            by_owner[owner(name.removeprefix("fused "), names) or "(other)"] += seconds
        by_operator, by_node = (
            dict(sorted((times | update).items(), key=lambda item: -item[1]))
            for times in (profile.by_operator, by_owner)
        )
        return replace(profile, by_operator=by_operator, by_node=by_node)

    @cached_property
    def _padded_program(self) -> Program:
        return self._bound(padded=True)

    def _bound(self, *, padded: bool, profile: bool = False) -> Program:
        graph, names = (self._step.padded() if padded else self._step).gradient_graph()
        outputs: dict[str, Buffer | None] = dict.fromkeys(graph.outputs)
        outputs |= {names.loss: self.updater.loss, names.weight: self.updater.weight}
        if self.backend.target == "cuda":  # where a bias's gradient then ends in a Squeeze
            graph = compile(graph, CompileOptions("cuda")).graph
        made = {name: before_reshaping(graph.outputs[name]) for name in names.dense.values()}
        graph = replace(graph, outputs={**graph.outputs, **made})
        for name, view in self.updater.gradients.items():
            shape = dims.static(made[names.dense[name]].spec.shape)
            outputs[names.dense[name]] = view.view(shape) if shape else view
        outputs |= {names.statistics[n]: view for n, view in self.state.statistics.next.items()}
        self._row_outputs = names.rows
        # Waking a thread takes as long as a small model's matmuls do.
        size = sum(math.prod(self._task.shapes[name]) for name in self._task.parameters)
        spins = self.backend.target == "cpu" and not self.backend.helpers(size)
        load = partial(
            self.backend.session,
            checkpointing=self._step.checkpointing(names),
            half=self._task.half,
            profile=profile,
            spin=spins,
        )
        replay = self.backend.cuda_graph and not padded  # at most one batch of an epoch is
        return Program(graph, load, self.state.buffers, outputs, replay=replay)

    def _as_rows(self, name: str, gradient: Array) -> tuple[Buffer, Buffer]:
        used = np.any(gradient != 0, axis=tuple(range(1, gradient.ndim)))
        if self._computed:  # a row that was read counts even if its gradient is zero
            used[self._rows[name][0].numpy()] = True
        indices, device = np.flatnonzero(used).astype(np.int64), self.state.device
        values = gradient[indices].astype(self.state.dtype)
        return Buffer.from_numpy(indices, device), Buffer.from_numpy(values, device)
