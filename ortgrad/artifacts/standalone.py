"""A whole step as one graph, whose state goes in and comes out."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from gradient_builders.core import Spec, Tensor, cond, emitting, op, placeholder, topological
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.step.layout import Layout
from ortgrad.step.private import RANDOM_BITS, fixed_settings
from ortgrad.step.step import Step
from ortgrad.step.transition import PENDING, UPDATES
from ortgrad.step.update import WEIGHT, rewritten


class Standalone:
    """The step's transition, applied to each parameter on its own.

    Attributes:
        graph: From the batch and the state to the loss and the next state.
        loss: The name of that output.
        next: For each tensor of the state, its output.
        initial: The first state.
        for_inference: For each weight, the tensor of the state to evaluate with.
    """

    def __init__(self, step: Step) -> None:
        if step.optimizer.has_open_schedule:
            raise OrtgradError(
                "A converted step cannot know when training ends. "
                "Give the schedule total_steps (--total-steps)."
            )
        task, layout = step.task, Layout(step)
        with emitting(name="optimizer", internal=True):
            now, following = _state(step)
        self.initial = {
            name: np.array(layout.initial(name), layout.entries[name].dtype.numpy(), order="C")
            for name in now
        }
        self.initial |= {average: self.initial[name] for name, average in layout.averages.items()}
        self.for_inference = {name: layout.averages.get(name, name) for name in task.state}
        self.loss = task.unique("loss")
        self.next = {name: task.unique(f"{name}.next") for name in now}
        outputs = {self.next[name]: following.get(name, x) for name, x in now.items()}
        given = step.backward.inputs
        fed = [*task.batch_inputs, *[task.unique(RANDOM_BITS)] * bool(step.optimizer.privacy)]
        self.graph = Graph(
            {name: given[name] for name in fed} | now,
            {self.loss: step.backward.loss, **outputs},
            source=task.model.source,
        )
        if privacy := step.optimizer.privacy:
            self.graph = self.graph.rewritten(fixed_settings(task, privacy, given))


def _state(step: Step) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """An input for each tensor of the state, and the next values of those that change."""
    task, backward, transition = step.task, step.backward, step.transition
    now, squared_norms, parameters, keys = dict(task.state), [], [], []
    for formula in transition.formulas:
        for name in formula.parameters:
            weight, gradient = task.state[name], step.sparse.get(name) or step.dense[name]
            slots = {
                slot: placeholder(Spec(weight.dtype, formula.slots.shape(slot, weight.shape)))
                for slot in formula.slots.now
            } | {WEIGHT: weight}
            squared_norms.append(formula.squared_norm(gradient, slots))
            parameters.append((name, formula, gradient, slots))
            for slot in formula.slots.next:
                keys.append(key := step.state_name(name, slot))
                now[key] = slots[slot]

    def updated(conditions: Mapping[Tensor, bool]) -> list[Tensor]:
        results = dict(now)
        for name, formula, gradient, slots in parameters:
            moved = formula.assuming(conditions).on(gradient, slots)
            results |= {step.state_name(name, slot): y for slot, y in moved.items()}
        return [results[key] for key in keys]

    if task.target.kind == "cpu":  # there a Where on every tensor costs more than the update
        taken = partial(updated, {transition.is_finite: True})
        values = cond(transition.is_finite, taken, lambda: [now[key] for key in keys])
    else:  # on CUDA an If would wait for the device, and copy its results
        values = tuple(updated({}))
    following = dict(zip(keys, values, strict=True))
    now |= {task.unique(name): x for name, x in transition.scalars.now.items()}
    following |= {task.unique(name): y for name, y in transition.scalars.next.items()}

    batches = now[task.draw_name] = task.draw
    for name, y in {**backward.statistics, task.draw_name: batches + 1}.items():
        following[name] = op.Where(transition.is_finite, y, now[name])
    if any(task.seed in node.operands for node in topological([backward.loss])):
        now[task.seed_name] = task.seed
    counters = {UPDATES: op.Div(batches, step.accumulate), PENDING: batches % step.accumulate}
    feed = transition.fed(backward.loss, backward.weight, counters, squared_norms)
    return now, rewritten(following, feed)
