"""Every tensor that a step keeps, and where. The trainer, checkpoints and artifacts read it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradient_builders.core import Array, DataType, Spec, placeholder
from ortgrad.model.weights import stored
from ortgrad.step.step import Step
from ortgrad.step.update import WEIGHT, UpdatePlan

Role = Literal[
    "parameter",
    "statistic",  # a running mean or variance
    "average",  # a parameter's moving average
    "frozen",  # stays in the model
    "slot",  # the optimizer's, shaped like its parameter
    "scalar",  # the optimizer's
    "loss_scale",
    "accumulated",
    "gradient",  # lasts only from the backward pass to the update
    "counter",  # kept on the host
]

# The flat buffers that do not belong to a segment.
GRADIENTS, ACCUMULATED, ACCUMULATED_WEIGHT = "gradients", "accumulated", "accumulated_weight"
STATISTICS, SCALARS, LOSS_SCALE = "statistics", "scalars", "loss_scale"

AVERAGE = "average"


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

    Its buffers, and its range of the gradients, all have the same offsets. So an update can be
    cut at any element, whether for threads or for ranks.

    Attributes:
        formula: Its position among the formulas of an `UpdatePlan`.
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
        averages, average_buffers: Of the parameters, and of their buffers, with the same offsets.
    """

    def __init__(self, step: Step, alignment: int = 1) -> None:
        self.step, task = step, step.task
        self.entries: dict[str, Entry] = {}
        self.sizes: dict[str, int] = {}
        self.segments: list[Segment] = []
        self.unit = max(alignment // task.dtype.numpy().itemsize, 1)

        # An optimizer declares its state by reading it, whatever the gradients are.
        gradient, count = (placeholder(Spec(t, ())) for t in (task.dtype, DataType.INT64))
        plan = UpdatePlan(step.optimizer, step.groups, [gradient], count)
        self._add_segments(plan)
        self.averages: dict[str, str] = {}
        self.average_buffers: dict[str, str] = {}
        for segment in self.segments if step.ema else ():
            self._add_averages(segment)
        self._add("unreached", "parameter", {n: task.shapes[n] for n in step.unreached}, None)
        self._add(STATISTICS, "statistic", {n: task.shapes[n] for n in task.statistics}, None)
        initial = plan.scalars.initial
        self._add_scalars("rates", "scalar", initial, initial.keys() - plan.scalars.next.keys())
        self._add_scalars(SCALARS, "scalar", initial, plan.scalars.next)
        scale = task.loss_scale.initial if task.loss_scale else {}
        self._add_scalars(LOSS_SCALE, "loss_scale", scale, scale)
        dense = {name: task.shapes[name] for name in step.dense}
        self._add(GRADIENTS, "gradient", {step.gradient_name(n): s for n, s in dense.items()})
        if step.accumulate > 1:
            sums = {step.state_name(name, "accumulated"): shape for name, shape in dense.items()}
            self._add(ACCUMULATED, "accumulated", sums)
            self._add(ACCUMULATED_WEIGHT, "accumulated", {task.unique(ACCUMULATED_WEIGHT): ()})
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

    def _add_segments(self, plan: UpdatePlan) -> None:
        step, start = self.step, 0
        for position, formula in enumerate(plan.formulas):
            dense = [name for name in formula.parameters if name in step.dense]
            sparse = [[name] for name in formula.parameters if name in step.sparse]
            for names in filter(None, [dense, *sparse]):
                buffers = {slot: f"{slot}{len(self.segments)}" for slot in formula.slots.initial}
                for slot, buffer in buffers.items():
                    shapes = {step.state_name(n, slot): step.task.shapes[n] for n in names}
                    if slot == WEIGHT:
                        self._add(buffer, "parameter", shapes, None)
                    else:
                        self._add(buffer, "slot", shapes, formula.slots.initial[slot])
                is_dense = names is dense
                self.segments.append(Segment(position, names, buffers, start if is_dense else None))
                start += self.sizes[buffers[WEIGHT]] * is_dense

    def _add_averages(self, segment: Segment) -> None:
        step, weights = self.step, segment.buffers[WEIGHT]
        names = {name: step.state_name(name, AVERAGE) for name in segment.parameters}
        self.averages |= names
        self.average_buffers[weights] = buffer = f"{weights}.{AVERAGE}"
        self._add(buffer, "average", {names[n]: step.task.shapes[n] for n in names})

    def _add_scalars(
        self, buffer: str, role: Role, initial: Mapping[str, float], names: Iterable[str]
    ) -> None:
        self.sizes[buffer] = 0
        for name in sorted(names):
            self._add(buffer, role, {self.step.task.unique(name): ()}, initial[name])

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
