"""A whole step as one graph, whose state goes in and comes out."""

import math

import numpy as np

from gradient_builders.core import (
    SparseRows,
    Spec,
    Tensor,
    emitting,
    op,
    placeholder,
    topological,
)
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.step.layout import Layout
from ortgrad.step.private import RANDOM_BITS, fixed_settings
from ortgrad.step.step import Step
from ortgrad.step.update import WEIGHT, Formula, UpdatePlan, with_rows


class Standalone:
    """Where the loss or a gradient is not finite, all state but the loss scale stays as it is.

    Attributes:
        graph: From the batch and the state to the loss and the next state.
        loss: The name of that output.
        next: For each tensor of the state, its output.
        initial: The first state.
    """

    def __init__(self, step: Step) -> None:
        if step.optimizer.has_open_schedule:
            raise OrtgradError(
                "A converted step cannot know when training ends. "
                "Give the schedule total_steps (--total-steps)."
            )
        self._step, task, layout = step, step.task, Layout(step)
        self._now: dict[str, Tensor] = {}
        self._following: dict[str, Tensor] = {}
        with emitting(name="optimizer", internal=True):
            self._carry_all()
        self.initial = {
            name: np.array(layout.initial(name), layout.entries[name].dtype.numpy(), order="C")
            for name in self._now
        }
        self.loss = task.unique("loss")
        self.next = {name: task.unique(f"{name}.next") for name in self._now}
        outputs = {self.next[name]: y for name, y in self._following.items()}
        given = step.backward.inputs
        fed = [*task.batch_inputs, *[task.unique(RANDOM_BITS)] * bool(step.optimizer.privacy)]
        self.graph = Graph(
            {name: given[name] for name in fed} | self._now,
            {self.loss: step.backward.loss, **outputs},
            source=task.model.source,
        )
        if privacy := step.optimizer.privacy:
            self.graph = self.graph.rewritten(fixed_settings(task, privacy, given))

    def _carry_all(self) -> None:
        step, task, backward = self._step, self._step.task, self._step.backward
        gradients = [*step.dense.values(), *(rows.values for rows in step.sparse.values())]
        plan = UpdatePlan(step.optimizer, step.groups, gradients, task.draw)
        loss = 0.0 if step.optimizer.privacy else abs(backward.loss)  # no row may decide a skip
        self._is_finite = loss + plan.squared_norm < math.inf

        for name, x in task.state.items():
            self._carry(name, x, backward.statistics.get(name, x))
        for formula in plan.formulas:
            for name in formula.parameters:
                self._carry_slots(formula, name)
        for name, x in plan.scalars.now.items():
            self._carry(task.unique(name), x, plan.scalars.next.get(name, x))
        if scale := task.loss_scale:
            for name, y in scale.next(backward.loss, plan.squared_norm).items():
                self._now[key := task.unique(name)] = scale.now[name]
                self._following[key] = y
        self._carry(task.draw_name, task.draw, task.draw + 1)
        if any(task.seed in node.operands for node in topological([backward.loss])):
            self._carry(task.seed_name, task.seed, task.seed)

    def _carry_slots(self, formula: Formula, name: str) -> None:
        step, weight = self._step, self._step.task.state[name]
        gradient = step.sparse.get(name) or step.dense[name]
        slots = {
            slot: weight if slot == WEIGHT else placeholder(Spec(weight.dtype, weight.shape))
            for slot in formula.slots.now
        }
        for slot, y in formula.on(gradient, slots).items():
            x = slots[slot]
            following = with_rows(x, gradient.indices, y) if isinstance(gradient, SparseRows) else y
            self._carry(step.state_name(name, slot), x, following)

    def _carry(self, name: str, now: Tensor, following: Tensor) -> None:
        kept = now if following is now else op.Where(self._is_finite, following, now)
        self._now[name], self._following[name] = now, kept
