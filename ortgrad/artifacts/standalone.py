"""A whole step as one graph, whose state goes in and comes out."""

import math
from dataclasses import dataclass

import numpy as np

from gradient_builders.core import Array, Rows, Spec, Tensor, emitting, op, placeholder, topological
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.step.step import Step
from ortgrad.step.update import WEIGHT, Formula, UpdatePlan, with_rows


@dataclass(frozen=True)
class Carried:
    """One tensor of the state."""

    now: Tensor
    next: Tensor
    initial: Array


class Standalone:
    """Where the loss or a gradient is not finite, all state but the loss scale stays as it is.

    Attributes:
        graph: From the batch and the state to the loss and the next state.
        loss: The name of that output.
        next: For each tensor of the state, its output.
    """

    def __init__(self, step: Step) -> None:
        if step.optimizer.has_open_schedule:
            raise OrtgradError(
                "A converted step cannot know when training ends. "
                "Give the schedule total_steps (--total-steps)."
            )
        self._step, task = step, step.task
        self.state: dict[str, Carried] = {}
        with emitting(name="optimizer", internal=True):
            self._carry_all()
        self.loss = task.unique("loss")
        self.next = {name: task.unique(f"{name}.next") for name in self.state}
        self.graph = Graph(
            {**task.batch_inputs, **{name: x.now for name, x in self.state.items()}},
            {
                self.loss: step.backward.loss,
                **{self.next[n]: x.next for n, x in self.state.items()},
            },
            source=task.model.source,
        )

    def _carry_all(self) -> None:
        step, task, backward = self._step, self._step.task, self._step.backward
        gradients = [*step.dense.values(), *(rows.values for rows in step.sparse.values())]
        plan = UpdatePlan(step.optimizer, step.groups, gradients, task.draw)
        self._is_finite = abs(backward.loss) + plan.squared_norm < math.inf

        for name, x in task.state.items():
            self._carry(name, x, backward.statistics.get(name, x), task.stored(name))
        for formula in plan.formulas:
            for name in formula.parameters:
                self._carry_slots(formula, name)
        for name, x in plan.scalars.now.items():
            following = plan.scalars.next.get(name, x)
            self._carry(task.unique(name), x, following, plan.scalars.initial[name])
        if scale := task.loss_scale:
            for name, y in scale.next(backward.loss, plan.squared_norm).items():
                initial = np.array(scale.initial[name], np.float32)
                self.state[task.unique(name)] = Carried(scale.now[name], y, initial)
        self._carry(task.draw_name, task.draw, task.draw + 1, 0)
        if any(task.seed in node.operands for node in topological([backward.loss])):
            self._carry(task.seed_name, task.seed, task.seed, task.random_seed)

    def _carry_slots(self, formula: Formula, name: str) -> None:
        step, weight = self._step, self._step.task.state[name]
        gradient = step.sparse.get(name) or step.dense[name]
        slots = {
            slot: weight if slot == WEIGHT else placeholder(Spec(weight.dtype, weight.shape))
            for slot in formula.slots.now
        }
        for slot, y in formula.on(gradient, slots).items():
            x = slots[slot]
            initial = self.state[name].initial if slot == WEIGHT else formula.slots.initial[slot]
            following = with_rows(x, gradient.indices, y) if isinstance(gradient, Rows) else y
            self._carry(step.state_name(name, slot), x, following, initial)

    def _carry(self, name: str, now: Tensor, following: Tensor, initial: Array | float) -> None:
        kept = now if following is now else op.Where(self._is_finite, following, now)
        shape = [int(size) for size in now.shape]  # type: ignore[arg-type]
        self.state[name] = Carried(now, kept, np.full(shape, initial, now.dtype.numpy()))
