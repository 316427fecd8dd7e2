"""Every tensor that a step keeps, and where. The trainer, checkpoints and artifacts read it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradient_builders.core import Array, DataType
from ortgrad.model.weights import stored
from ortgrad.step.step import Step
from ortgrad.step.transition import ACCUMULATED, ACCUMULATED_WEIGHT, AVERAGE
from ortgrad.step.update import WEIGHT

Role = Literal[
    "parameter",
    "statistic",  # a running mean or variance
    "average",  # a parameter's moving average
    "frozen",  # stays in the model
    "slot",  # the optimizer's, for one parameter
    "scalar",  # the optimizer's
    "loss_scale",
    "accumulated",
    "gradient",  # lasts only from the backward pass to the update
    "counter",  # kept on the host
]

# The flat buffers that do not belong to a segment.
GRADIENTS, STATISTICS, SCALARS, LOSS_SCALE = "gradients", "statistics", "scalars", "loss_scale"

_ROLES: dict[str, Role] = {
    WEIGHT: "parameter",
    AVERAGE: "average",
    ACCUMULATED: "accumulated",
    ACCUMULATED_WEIGHT: "accumulated",
}


@dataclass(frozen=True)
class Entry:
    """One tensor.

    Attributes:
        buffer, offset: The flat buffer that holds it, if any does, and its first element there.
        initial: Of all its elements. None for a weight, which starts as the model has it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DataType
    role: Role
    buffer: str | None = None
    offset: int = 0
    initial: float | None = None


@dataclass(frozen=True)
class Segment:
    """Parameters that are updated together: a group's dense ones, or one with a sparse gradient.

    Under an elementwise formula, its buffers and its range of the gradients all have the same
    offsets. So an update can be cut at any element, whether for threads or for ranks.

    Attributes:
        formula: Its position among the formulas of the step's transition.
        buffers: The flat buffer of each slot, the weights' among them.
        start: Where its range of the dense gradients begins. None if its gradient is sparse.
    """

    formula: int
    parameters: Sequence[str]
    buffers: Mapping[str, str]
    start: int | None


class Layout:
    """Making one allocates nothing and changes nothing. `alignment` is of offsets, in bytes.

    Attributes:
        entries: By name.
        sizes: The number of elements of each flat buffer. All have the task's type.
        unit: The number of elements that every offset is a multiple of.
        saved: The entries that a checkpoint holds.
        averages: For each parameter that has a moving average, the name of that.
    """

    def __init__(self, step: Step, alignment: int = 1) -> None:
        self.step, task = step, step.task
        self.entries: dict[str, Entry] = {}
        self.sizes = {SCALARS: 0, LOSS_SCALE: 0}
        self.segments: list[Segment] = []
        self.unit = max(alignment // task.dtype.numpy().itemsize, 1)

        self._add_segments()
        averaged = [*step.dense, *step.sparse] if step.ema else []
        self.averages = {name: step.state_name(name, AVERAGE) for name in averaged}
        self._add("unreached", "parameter", {n: task.shapes[n] for n in step.unreached}, None)
        self._add(STATISTICS, "statistic", {n: task.shapes[n] for n in task.statistics}, None)
        self._add_scalars()
        dense = {name: task.shapes[name] for name in step.dense}
        self._add(GRADIENTS, "gradient", {step.gradient_name(n): s for n, s in dense.items()})
        for name, first in ((task.draw_name, 0), (task.seed_name, task.random_seed)):
            self.entries[name] = Entry(name, (), DataType.INT64, "counter", initial=first)
        for name, x in task.model.weights.items():
            if name not in task.state and x.data is not None:
                self.entries[name] = Entry(name, tuple(x.data.shape.numpy()), x.dtype, "frozen")
        self.saved = {n: e for n, e in self.entries.items() if e.buffer and e.role != "gradient"}

    def names(self, *roles: Role) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.role in roles]

    def initial(self, name: str) -> Array:
        """A read-only view of what the tensor starts as. A weight's has the model's own type."""
        entry = self.entries[name]
        if entry.initial is None:
            return stored(self.step.task.model, name)
        return np.broadcast_to(np.array(entry.initial, entry.dtype.numpy()), entry.shape)

    def _add_segments(self) -> None:
        step, start = self.step, 0
        for position, formula in enumerate(step.transition.formulas):
            dense = [name for name in formula.parameters if name in step.dense]
            sparse = [[name] for name in formula.parameters if name in step.sparse]
            for names in filter(None, [dense, *sparse]):
                buffers = {slot: f"{slot}{len(self.segments)}" for slot in formula.slots.initial}
                for slot, buffer in buffers.items():
                    shapes = {
                        step.state_name(n, slot): formula.slots.shape(slot, step.task.shapes[n])
                        for n in names
                    }
                    initial = None if slot == WEIGHT else formula.slots.initial[slot]
                    self._add(buffer, _ROLES.get(slot, "slot"), shapes, initial)
                is_dense = names is dense
                self.segments.append(Segment(position, names, buffers, start if is_dense else None))
                start += self.sizes[buffers[WEIGHT]] * is_dense

    def _add_scalars(self) -> None:
        task, scalars = self.step.task, self.step.transition.scalars
        for name, initial in sorted(scalars.initial.items()):
            shape = {task.unique(name): ()}
            if task.loss_scale and name in task.loss_scale.initial:
                self._add(LOSS_SCALE, "loss_scale", shape, initial)
            else:
                buffer = SCALARS if name in scalars.next else "rates"
                self._add(buffer, _ROLES.get(name, "scalar"), shape, initial)

    def _add(
        self,
        buffer: str,
        role: Role,
        shapes: Mapping[str, tuple[int, ...]],
        initial: float | None = 0.0,
    ) -> None:
        dtype, end = self.step.task.dtype, self.sizes.get(buffer, 0)
        for name, shape in shapes.items():
            self.entries[name] = Entry(name, shape, dtype, role, buffer, end, initial)
            end += -(-math.prod(shape) // self.unit) * self.unit
        self.sizes[buffer] = end
