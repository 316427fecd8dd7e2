"""Differentiating a task's loss."""

from dataclasses import dataclass

from gradient_builders.core import SparseRows, Tensor, constant, emitting
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.narrow import narrowed
from ortgrad.step.task import Task


@dataclass(frozen=True)
class BackwardPass:
    """A batch's loss and gradients, in the type of the state."""

    inputs: dict[str, Tensor]
    loss: Tensor
    weight: Tensor  # what the loss's mean divided by
    grads: dict[str, Tensor]  # of the parameters that the loss reaches
    rows: dict[str, SparseRows]  # some of the same gradients, as sparse gradients
    statistics: dict[str, Tensor]  # the next running statistics


def backward_pass(task: Task, *, padded: bool = False) -> BackwardPass:
    objective = task.attach(task.training, padded=True) if padded else task.objective
    lift, scale = task.lifter(), task.loss_scale
    stop = [task.training.tensors[name] for name in task.stop]
    results = [objective.loss, objective.weight, *task.moved.values()]
    lifted = narrowed(lift([*results, *stop]), task.rules)
    (loss, weight, *moved), stop = lifted[: len(results)], lifted[len(results) :]
    derivative = differentiate(
        [loss],
        [scale.factor.cast(loss.dtype) if scale else constant(1, loss.dtype)],
        [task.state[name] for name in task.parameters],
        stop=stop,
        keep=[weight, *moved],
        rules=task.rules,
    )
    loss, weight, *moved = (derivative.forward[y].cast(task.dtype) for y in (loss, weight, *moved))
    found = list(zip(task.parameters, derivative.grads, derivative.rows, strict=True))
    grads = {name: whole for name, whole, _ in found if whole is not None}
    rows = {name: some for name, _, some in found if some is not None}
    inputs = {**task.inputs(objective), task.seed_name: task.seed, task.draw_name: task.draw}
    if scale:
        inputs[task.unique(scale.NAME)] = scale.factor
        with emitting(name=scale.NAME, internal=True):
            grads = {name: scale.unscaled(gradient) for name, gradient in grads.items()}
            rows = {n: SparseRows(r.indices, scale.unscaled(r.values)) for n, r in rows.items()}
    statistics = dict(zip(task.statistics, moved, strict=True))
    return BackwardPass(inputs, loss, weight, grads, rows, statistics)
