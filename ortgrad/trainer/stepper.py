"""A batch's forward and backward pass, with a word on what is wrong with it."""

import logging
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gradient_builders.core import Node
from gradient_builders.core.node import source
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import Dataset
from ortgrad.data.batch import row_count
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.task import Task
from ortgrad.trainer.anomaly import Probed
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.feeding import Feeder

logger = logging.getLogger("ortgrad")

FINDING_THE_CAUSE = (
    "Trainer(detect_anomaly=True) (--detect-anomaly) names the first node that is not finite."
)


class DivergedError(OrtgradError):
    """Too many batches, or one under `detect_anomaly`, had a non-finite loss or gradient."""


class Stepper:
    """What `step`, `gradients` and `fit` all do with a batch. Each warning is given once."""

    def __init__(self, engine: Engine, feeder: Feeder, *, detect_anomaly: bool) -> None:
        self.engine, self._feeder, self._detects = engine, feeder, detect_anomaly
        self._task = task = engine.state.step.task
        self._probed: dict[bool, Probed] = {}
        norms = _updating_norms(task)
        self._sees_padding = next(iter(norms), None) if feeder.fixed_size else None
        self._needs_rows = next((n for n in norms if _has_one_value_per_row(n, task)), None)

    def check(self, batch: Any) -> dict[str, Any]:
        return self._feeder.check(batch)

    def compute(self, arrays: dict[str, Any], *, applies: bool = False) -> None:
        """With `applies`, the caller goes straight on to the engine's `apply`."""
        batch = self._feeder.filled(arrays)
        if self._needs_rows or self._sees_padding:
            self._check_rows(arrays, batch)
        self.engine.compute(batch, applies=applies and not self._detects)
        if self._detects:
            self._refuse_anomaly(arrays, batch)

    def for_run(
        self, data: Dataset, batch_size: int, epochs: int, max_steps: int | None
    ) -> tuple[Self, Dataset]:
        """The stepper and the data that this call of `fit` is to use."""
        return self, data

    def _check_rows(self, arrays: Mapping[str, Any], batch: Mapping[str, Any]) -> None:
        rows = row_count(arrays, self._feeder.batch_fields)
        if self._needs_rows and rows == 1:
            logger.warning(
                "A batch has one row, so %s normalizes a single value: it gives only its bias, and "
                "its running variance shrinks. Choose a batch size that leaves no single row, or "
                'use batch_norm="frozen".',
                self._needs_rows,
            )
            self._needs_rows = None
        elif self._sees_padding and rows and self._task.rows_name in batch:
            logger.warning(
                "A batch of %d is filled up to the model's fixed %d rows by repeating some, and %s "
                "counts the repeats in its statistics. Give whole batches, export the model with "
                'a dynamic batch axis, or use batch_norm="frozen".',
                rows,
                self._feeder.fixed_size,
                self._sees_padding,
            )
            self._sees_padding = None

    def _refuse_anomaly(self, arrays: Mapping[str, Any], batch: Mapping[str, Any]) -> None:
        engine, state = self.engine, self.engine.state
        loss, gradients = engine.updater.loss.item(), engine.read_gradients()
        with np.errstate(all="ignore"):
            if math.isfinite(loss) and np.isfinite(sum(np.vdot(g, g) for g in gradients.values())):
                return
        cause = self._cause(batch) if row_count(arrays, self._feeder.batch_fields) else None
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
        if (padded := task.rows_name in batch) not in self._probed:
            self._probed[padded] = Probed(step.padded() if padded else step, engine.backend)
        unscaled = {task.unique(LossScale.NAME): np.array(LossScale.LEAST, engine.state.dtype)}
        return self._probed[padded].cause(
            {**engine.state.buffers, **batch, **engine.draw(), **unscaled}
        )


def _updating_norms(task: Task) -> list[Node]:
    nodes = task.model.nodes if task.statistics else []
    norms = (node for node in nodes if node.operator == "BatchNormalization")
    return [node for node in norms if source(node.input(3)).name in task.statistics]


def _has_one_value_per_row(norm: Node, task: Task) -> bool:
    """For each channel. Images and sequences have several, and so a variance even in one row."""
    rows = next((x.shape[0] for x in task.model.inputs.values() if x.spec.shape), 1)
    shape = norm.input().spec.shape
    return shape is not None and shape[:1] in ((1,), (rows,)) and all(n == 1 for n in shape[2:])
