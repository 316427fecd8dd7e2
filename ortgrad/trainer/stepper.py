"""A batch's forward and backward pass, with a word on what is wrong with it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import Batch, DataOptions, Dataset
from ortgrad.data.batch import row_count
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.short_batch import ShortBatch, values_per_row
from ortgrad.trainer.anomaly import Probed
from ortgrad.trainer.engine import Engine, QueuedStep
from ortgrad.trainer.feeding import Feeder

FINDING_THE_CAUSE = (
    "Trainer(detect_anomaly=True) (--detect-anomaly) names the first node that is not finite."
)


class DivergedError(OrtgradError):
    """Too many batches, or one under `detect_anomaly`, had a non-finite loss or gradient."""


class Stepper:
    """What `step`, `gradients` and `fit` all do with a batch."""

    def __init__(self, engine: Engine, feeder: Feeder, *, detect_anomaly: bool) -> None:
        self.engine, self.feeder, self._detects = engine, feeder, detect_anomaly
        self._task = task = engine.state.step.task
        self._probed: dict[ShortBatch | None, Probed] = {}
        self._values_per_row = values_per_row(task)
        self._needs_rows = 1 in self._values_per_row

    def check(self, batch: Any) -> dict[str, Any]:
        return self.feeder.check(batch)

    def compute(self, arrays: dict[str, Any], *, applies: bool = False) -> None:
        """With `applies`, the caller goes straight on to the engine's `apply`."""
        batch = self.feeder.filled(arrays)
        self.engine.compute(batch, applies=applies and not self._detects, short=self._short(batch))
        if self._detects:
            self._refuse_anomaly(arrays, batch)

    def step(self, arrays: dict[str, Any]) -> bool:
        """False if the batch was skipped. The engine's `outcome` says more."""
        self.compute(arrays, applies=True)
        return self.engine.apply()

    @property
    def window(self) -> int:
        """How many batches `fit` takes or skips as one."""
        return 1

    def in_windows(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The last batch of each window, with the others as its `earlier`."""
        return iter(batches)

    def train(self, batch: Batch) -> bool:
        """As `step`, for one of `in_windows`."""
        return self.step(batch.arrays)

    @property
    def can_queue(self) -> bool:
        return self.engine.can_queue and not self._detects

    def queue(self, arrays: dict[str, Any], *, follows: bool) -> QueuedStep | None:
        """As the engine's. None for a short batch, which is left to `compute`."""
        batch = self.feeder.filled(arrays)
        return None if self._short(batch) else self.engine.queue(batch, follows=follows)

    def check_data(self, known: DataOptions, found: DataOptions, *, holds_out: bool) -> None:
        """Refuse what opening the data has `found` out, or validation on a part of the data."""

    def for_run(
        self, data: Dataset, batch_size: int, epochs: int, max_steps: int | None
    ) -> tuple[Self, Dataset]:
        """The stepper and the data that this call of `fit` is to use."""
        # Images of open size may shrink to one pixel. A batch size of 1 says that they do not.
        self._needs_rows |= batch_size > 1 and None in self._values_per_row
        return self, data

    def _short(self, batch: Mapping[str, Any]) -> ShortBatch | None:
        if self._task.rows_name in batch:
            return "padded"
        if self._needs_rows and row_count(batch, self.feeder.batch_fields) == 1:
            return "one row"
        return None

    def _refuse_anomaly(self, arrays: Mapping[str, Any], batch: Mapping[str, Any]) -> None:
        engine, state = self.engine, self.engine.state
        loss, gradients = state.loss.item(), engine.read_gradients()
        with np.errstate(all="ignore"):
            if math.isfinite(loss) and np.isfinite(sum(np.vdot(g, g) for g in gradients.values())):
                return
        cause = self._cause(batch) if row_count(arrays, self.feeder.batch_fields) else None
        if cause is None and math.isfinite(loss):
            if state.loss_scale > LossScale.LEAST:
                return  # the loss scale was too high, and is about to be lowered
            if all(np.isfinite(g).all() for g in gradients.values()):
                largest = max(gradients, key=lambda name: np.abs(gradients[name]).max(initial=0))
                cause = f"The gradient of {quoted(largest)} is so large that its norm overflows."
        raise DivergedError(
            f"The loss or a gradient of step {state.steps + 1} is not finite. "
            + (cause or "The cause is in another rank's rows, or does not recur in a second run.")
        )

    def _cause(self, batch: Mapping[str, Any]) -> str | None:
        engine, task, step = self.engine, self._task, self.engine.state.step
        if (short := self._short(batch)) not in self._probed:
            own = step.for_short_batch(short) if short else step
            self._probed[short] = Probed(own, engine.backend)
        unscaled = {task.unique(LossScale.NAME): np.array(LossScale.LEAST, engine.state.dtype)}
        return self._probed[short].cause(
            {**engine.state.buffers, **batch, **engine.draw(), **unscaled}
        )
