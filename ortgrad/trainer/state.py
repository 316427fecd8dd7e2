"""All that lasts from one step to the next, which is what a checkpoint holds."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_number
from ortgrad.runtime import Buffer, Device
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.step import Step
from ortgrad.step.update import TOTAL_STEPS, rate_name
from ortgrad.trainer.progress import Progress

Shapes = Mapping[str, Sequence[int]]


class State:
    """Named buffers of one type on the device, and a few counts on the host.

    Attributes:
        buffers: Views of a few flat buffers, so that an update need not know where one ends.
        steps: The updates made so far.
        pending: The batches whose gradients have been added up for the next one.
        best: The weights of the best epoch, if `fit` is to end with them.
    """

    def __init__(self, step: Step, device: Device) -> None:
        self.step, self.device, self.dtype = step, device, step.task.dtype.numpy()
        self.buffers: dict[str, Buffer] = {}
        self.seed = step.task.random_seed
        self.steps = self.pending = 0
        self.progress = Progress()
        self.best: dict[str, Array] = {}
        self._learning_rate = float(step.optimizer.lr)

    def add(self, shapes: Shapes, initial: float = 0.0) -> Buffer:
        """Make room for more tensors, and return the flat buffer that holds them."""
        flat, views = self.scratch(shapes)
        if initial:
            flat.copy_from(np.broadcast_to(np.array(initial, self.dtype), flat.shape))
        self.buffers |= views
        return flat

    def scratch(self, shapes: Shapes) -> tuple[Buffer, dict[str, Buffer]]:
        """A flat buffer and its views, which are no part of the state."""
        flat, views = Buffer.joined(shapes.values(), self.dtype, self.device)
        return flat, dict(zip(shapes, views, strict=True))

    def read(self, names: Iterable[str], *, copy: bool = True) -> dict[str, Array]:
        return {name: self.buffers[name].numpy(copy=copy) for name in names}

    def write(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self.buffers[name].copy_from(array)

    def scalar(self, name: str) -> Buffer:
        """One of the optimizer's."""
        return self.buffers[self.step.task.unique(name)]

    @property
    def loss_scale(self) -> float:
        return float(self.scalar(LossScale.NAME).item()) if self.step.task.loss_scale else 1.0

    @property
    def loss_scale_defaults(self) -> dict[str, Array]:
        """The loss scale's part of the state as it starts, which is nothing but under fp16."""
        task = self.step.task
        initial = task.loss_scale.initial if task.loss_scale else {}
        return {task.unique(name): np.array(x) for name, x in initial.items()}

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


class Staged:
    """Small state whose next values wait in a twin buffer until the step is known to be sound."""

    def __init__(self, state: State, shapes: Shapes) -> None:
        self._now = state.add(shapes)
        self.flat, self.next = state.scratch(shapes)

    def commit(self) -> None:
        if self.next:
            self._now.copy_from(self.flat)
