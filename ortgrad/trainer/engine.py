"""One training step on the device: the gradient run, a check, and the update run."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradient_builders.core import Array, Spec, dims, placeholder
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer
from ortgrad.trainer.backend import Backend, Program, Sweep
from ortgrad.trainer.state import Staged, State
from ortgrad.trainer.updater import RowBuffers, Updater
from ortgrad.training.step import Step


class Engine:
    """Owns a trainer's buffers. `compute` fills the gradients, and `apply` spends them.

    Between the two, `updater.flat` holds all dense gradients, the loss and the loss's weight.

    Attributes:
        steps: The updates made so far.
        pending: The batches whose gradients have been added up for the next one.
        loss, weight, rate: Of the batch that was last applied.
    """

    def __init__(self, step: Step, backend: Backend, seed: int, *, profile: bool = False) -> None:
        task = step.task
        self._step, self._backend, self.seed = step, backend, seed
        self.steps = self.pending = 0
        self.loss = self.weight = self.rate = self.update_seconds = 0.0

        self.state = state = State(task.dtype.numpy(), backend.device)
        self.updater = updater = Updater(step, state, backend)
        state.add({name: task.shapes[name] for name in step.unreached})
        self._statistics = Staged(state, {name: task.shapes[name] for name in task.statistics})
        self._sum = _Sum(step, state, updater.dense, backend) if step.accumulate > 1 else None
        for name in task.shapes:
            state.buffers[name].copy_from(task.stored(name))

        self.program = self._program(step, profile=profile)
        self._padded_program: Program | None = None
        self._is_random = task.seed_name in self.program.session.inputs
        self._rows: RowBuffers = {}
        self._computed = False

    def compute(self, batch: Mapping[str, Any]) -> None:
        """The forward and the backward pass, on a batch from `Feeder.filled`. No state changes."""
        task, program, self._computed = self._step.task, self.program, False
        if self._is_random:
            draw = self.steps * self._step.accumulate + self.pending
            batch = {**batch, task.seed_name: np.array(self.seed), task.draw_name: np.array(draw)}
        if task.rows_name in batch:
            self._padded_program = program = self._padded_program or self._program(
                self._step.padded()
            )
        results = program.run(batch)
        if self._row_outputs:
            self._rows = {n: (results[i], results[v]) for n, (i, v) in self._row_outputs.items()}
        self._computed = True

    def apply(self) -> bool:
        """Update, or add up for a later update. False means not finite, and nothing has changed."""
        start, computed, self._computed = time.perf_counter(), self._computed, False
        self.loss, self.weight, squared_norm, self.rate = self.updater.check(self.steps, self._rows)
        if not (math.isfinite(self.loss) and math.isfinite(squared_norm)):
            return False
        if computed:
            self._statistics.commit()
        if self._sum is None:
            self.updater.update(self._rows)
            self.steps += 1
        else:
            self._sum.add(self.weight)
            self.pending += 1
            if self.pending >= self._step.accumulate:
                self.flush()
        self.update_seconds += time.perf_counter() - start
        return True

    def flush(self) -> None:
        """Update with the gradients that have been added up, however few."""
        if self._sum and self.pending:
            self._sum.take_mean()
            self.updater.check(self.steps, {})
            self.updater.update({})
            self.steps, self.pending, self._computed = self.steps + 1, 0, False

    def read_gradients(self) -> dict[str, Array]:
        gradients = {name: view.numpy() for name, view in self.updater.gradients.items()}
        for name, (indices, values) in self._rows.items():
            gradients[name] = np.zeros(self._step.task.shapes[name], self.state.dtype)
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

    def forget_gradients(self) -> None:
        self._computed = False

    def _program(self, step: Step, *, profile: bool = False) -> Program:
        graph, names = step.gradient_graph()
        outputs: dict[str, Buffer | None] = dict.fromkeys(graph.outputs)
        outputs |= {names.loss: self.updater.loss, names.weight: self.updater.weight}
        outputs |= {names.dense[name]: view for name, view in self.updater.gradients.items()}
        outputs |= {names.statistics[name]: view for name, view in self._statistics.next.items()}
        self._row_outputs = names.rows
        return Program(self._backend.session(graph, profile=profile), self.state.buffers, outputs)

    def _as_rows(self, name: str, gradient: Array) -> tuple[Buffer, Buffer]:
        used = (gradient != 0).any(axis=tuple(range(1, gradient.ndim)))
        if self._computed:  # a row that was read counts even if its gradient is zero
            used[self._rows[name][0].numpy()] = True
        indices, device = np.flatnonzero(used).astype(np.int64), self.state.device
        return Buffer.from_numpy(indices, device), Buffer.from_numpy(gradient[indices], device)


class _Sum:
    """Adds up gradients, each times its loss's weight, so that their mean is exact."""

    def __init__(self, step: Step, state: State, gradients: Buffer, backend: Backend) -> None:
        task = step.task
        total = state.add({step.state_name(n, "accumulated"): task.shapes[n] for n in step.dense})
        state.add({task.unique("accumulated_weight"): ()})
        self._weight = state.buffers[task.unique("accumulated_weight")]
        self._factor = Buffer.zeros((), state.dtype, state.device)
        buffers = {"gradients": gradients, "total": total, "factor": self._factor}

        vector = Spec(task.dtype, (dims.fresh(),))
        g, t, factor = placeholder(vector), placeholder(vector), placeholder(Spec(task.dtype, ()))
        inputs = {"gradients": g, "total": t, "factor": factor}
        mean = t * factor
        add, take = {"sum": t + g * factor}, {"mean": mean, "zeros": mean * 0.0}
        self._add = Sweep(backend, Graph(inputs, add), buffers, {"sum": total})
        self._take = Sweep(
            backend, Graph(inputs, take), buffers, {"mean": gradients, "zeros": total}
        )

    def add(self, weight: float) -> None:
        self._factor.copy_from(np.array(weight))
        self._add.run()
        self._weight.copy_from(np.array(self._weight.item() + weight))

    def take_mean(self) -> None:
        self._factor.copy_from(np.array(1 / (self._weight.item() or 1.0)))
        self._take.run()
        self._weight.copy_from(np.array(0.0))
