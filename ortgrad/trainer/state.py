"""All that lasts from one step to the next, which is what a checkpoint holds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_number
from ortgrad.model.weights import hand_over
from ortgrad.optim.privacy import Spending
from ortgrad.runtime import Buffer, Device
from ortgrad.runtime.cudart import ALIGNMENT
from ortgrad.step.layout import GRADIENTS, LOSS_SCALE, SCALARS, STATISTICS, Entry, Layout
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.shard import Shard
from ortgrad.step.step import Step
from ortgrad.step.transition import (
    PENDING,
    RUN_START,
    RUN_STEPS,
    TOTAL_STEPS,
    UPDATES,
    Outcome,
    rate_name,
)
from ortgrad.trainer.progress import Progress


class State:
    """A `Layout`'s buffers on the device, and a few counts on the host.

    It takes over the weights that it holds, so the model keeps no copy of them.

    Attributes:
        flat: The layout's flat buffers, so that an update need not know where a tensor ends.
        buffers: A view of them for each tensor that lasts, unless ranks divide it.
        for_inference: Those of the weights, or of their moving averages where there are any.
        dense, gradients: The flat buffer of the dense gradients, and a view for each parameter.
        report: The latest batch's `Outcome`, of which `loss`, `weight` and `health` are views.
        counters: The device's copies of `steps` and `pending`, where the transition reads them.
        statistics, scalars, scale: What a step writes before it is known to be sound.
        steps: The updates made so far.
        pending: The batches whose gradients have been added up for the next one.
        held: With cached gradients, the batches that `step` keeps for the next update.
        embedded: Their embeddings, unless a weight has changed since.
        ledger: The private gradients that have been computed, for the accountant.
        best: The weights of the best epoch, if `fit` is to end with them.
    """

    def __init__(self, step: Step, device: Device, rank: int = 0, ranks: int = 1) -> None:
        """With several `ranks`, it holds one rank's `Shard`."""
        self.step, self.device, self.dtype = step, device, step.task.dtype.numpy()
        self.layout = layout = Layout(step, ALIGNMENT if device.kind == "cuda" else 1)
        self.shard = shard = Shard(layout, rank, ranks)
        self.flat = {n: Buffer.zeros([size], self.dtype, device) for n, size in shard.sizes.items()}
        whole = {name: flat for name, flat in self.flat.items() if name not in shard.divided}
        views = {n: view for b, flat in whole.items() for n, view in _views(layout, b, flat)}
        self.buffers = {name: views[name] for name in layout.saved if name in views}
        self.dense = self.flat[GRADIENTS]
        self.gradients = {name: views[step.gradient_name(name)] for name in step.dense}
        self.report = Buffer.zeros([len(step.transition.report)], self.dtype, device)
        self.loss, self.weight = self.report.view((), 0), self.report.view((), 1)
        self.health = self.report.view((), Outcome._fields.index("health"))
        self.counters = {
            n: Buffer.zeros((), np.int64, device) for n in step.transition.counters.now
        }
        self.statistics, self.scalars, self.scale = (
            DoubleBuffer(layout, name, self.flat[name])
            for name in (STATISTICS, SCALARS, LOSS_SCALE)
        )
        for name, entry in layout.saved.items():
            if entry.initial != 0:
                self.write({name: layout.initial(name)})
            if entry.initial is None:
                hand_over(step.task.model, name, self.buffers[name].numpy)
        averages = layout.averages
        self.for_inference = {n: self.buffers[averages.get(n, n)] for n in step.task.state}
        for name in averages:
            self.for_inference[name].copy_from(self.buffers[name])
        self.seed = step.task.random_seed
        self.steps = self.pending = 0
        self.held: list[dict[str, Array]] = []
        self.embedded: list[dict[str, Array]] = []
        self.progress = Progress()
        self.ledger: list[Spending] = []
        self.best: dict[str, Array] = {}
        self._learning_rate = float(step.optimizer.lr)

    @property
    def is_due(self) -> bool:
        """Whether the next batch completes an update."""
        return self.pending + 1 >= self.step.accumulate

    def count_batch(self) -> None:
        self.steps += self.is_due
        self.pending = 0 if self.is_due else self.pending + 1

    def counts_after(self, batches: int) -> tuple[int, int]:
        """`steps` and `pending` after so many more batches, if none of them is skipped."""
        updates, pending = divmod(self.pending + batches, self.step.accumulate)
        return self.steps + updates, pending

    def send_counters(self) -> None:
        for name, buffer in self.counters.items():
            count = {UPDATES: self.steps, PENDING: self.pending}[name]
            buffer.copy_from(np.array(count), wait=False)

    def outcome(self) -> Outcome:
        return Outcome(*self.report.numpy(copy=False).tolist())

    def read(self, names: Iterable[str], *, copy: bool = True) -> dict[str, Array]:
        return {name: self.buffers[name].numpy(copy=copy) for name in names}

    def read_for_inference(self, *, copy: bool = True) -> dict[str, Array]:
        return {name: buffer.numpy(copy=copy) for name, buffer in self.for_inference.items()}

    def assign(self, weights: Mapping[str, Array]) -> None:
        """Their moving averages go on from the same values."""
        averages = self.layout.averages
        self.write({**weights, **{averages[n]: x for n, x in weights.items() if n in averages}})

    def write(self, arrays: Mapping[str, Array]) -> None:
        self.embedded = []
        for name, array in arrays.items():
            if name in self.buffers:
                self.buffers[name].copy_from(array)
            else:
                self._write_own_part(self.layout.saved[name], array)

    def _write_own_part(self, entry: Entry, array: Array) -> None:
        assert entry.buffer is not None
        start, size = self.shard.of(entry.buffer)
        part = array.ravel()[max(start - entry.offset, 0) : max(start + size - entry.offset, 0)]
        if part.size:
            self.flat[entry.buffer].view(part.shape, max(entry.offset - start, 0)).copy_from(part)

    def own(self, buffer: str) -> Buffer:
        """This rank's part of a flat buffer that lies as the dense gradients do."""
        start, size = self.shard.of(buffer)
        return self.flat[buffer].view([size], 0 if buffer in self.shard.divided else start)

    def own_gradients(self, buffer: str) -> Buffer:
        """The gradients of that part."""
        start, size = self.shard.of(buffer)
        return self.dense.view([size], self.shard.starts[buffer] + start)

    def scalar(self, name: str) -> Buffer:
        """One of the optimizer's."""
        return self.buffers[self.step.task.unique(name)]

    @property
    def loss_scale(self) -> float:
        return float(self.scalar(LossScale.NAME).item()) if self.step.task.loss_scale else 1.0

    @property
    def learning_rate(self) -> float:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        self._learning_rate, base = float(rate), self.step.optimizer.lr
        for group, (own, _) in enumerate(self.step.groups):
            if base or not own.lr:  # otherwise there is no proportion to keep
                share = own.lr / base if base else 1.0
                self.scalar(rate_name(group)).copy_from(np.array(rate * share))

    def begin_run(self, rows: int | None, epochs: int, *, resumed: bool) -> None:
        """Keep the progress of a run that was cut short on the same data, or start a new one."""
        past = self.progress
        if resumed and past.position and past.rows != rows:
            raise OrtgradError(
                f"The checkpoint stopped within {past.rows} rows, but there are now {rows}. "
                "Resume with the same data and validation split."
            )
        is_done = past.finished or past.epoch - past.first_epoch >= epochs
        if not resumed and (is_done or past.rows != rows):
            epoch = past.epoch + bool(past.position)
            self.progress, self.best = Progress(epoch, self.steps, epoch, best_epoch=epoch), {}
        self.progress.rows = rows

    @contextmanager
    def scheduled_run(self, last_step: int | None) -> Iterator[None]:
        """Lay the schedule over the run in `progress`. One that is `per_run` ends with it."""
        self.end_schedule_at(last_step)
        first = self.progress.first_step
        self._set_run(first, last_step - first if last_step else 0)
        try:
            yield
        finally:
            self._set_run(0, 0)

    def _set_run(self, start: int, steps: int) -> None:
        if (schedule := self.step.optimizer.schedule) and schedule.per_run:
            self.scalar(RUN_START).copy_from(np.array(start))
            self.scalar(RUN_STEPS).copy_from(np.array(steps))

    def end_schedule_at(self, last_step: int | None) -> None:
        """Tell a schedule that was given no length where it ends, or see that it knows."""
        if not self.step.optimizer.has_open_schedule:
            return
        if last_step:
            self.scalar(TOTAL_STEPS).copy_from(np.array(last_step))
        elif not self.scalar(TOTAL_STEPS).item():
            raise OrtgradError(
                "The schedule cannot know when training ends. Give it total_steps, or use fit "
                "with max_steps or with data that has a length."
            )


class DoubleBuffer:
    """Small state whose next values wait in a second buffer until the step is known to be sound."""

    def __init__(self, layout: Layout, buffer: str, now: Buffer) -> None:
        self._now, self.flat = now, Buffer.zeros(now.shape, now.dtype, now.device)
        self.next = dict(_views(layout, buffer, self.flat))

    def commit(self) -> None:
        if self.next:
            self._now.copy_from(self.flat)


def _views(layout: Layout, buffer: str, flat: Buffer) -> list[tuple[str, Buffer]]:
    held = (entry for entry in layout.entries.values() if entry.buffer == buffer)
    return [(entry.name, flat.view(entry.shape, entry.offset)) for entry in held]
