"""Differentiating a task's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradient_builders.core import SparseRows, Tensor, constant, emitting
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import Derivative, differentiate
from ortgrad.compiler.narrow import narrowed
from ortgrad.step.cached import seeded
from ortgrad.step.short_batch import ShortBatch, for_short_batch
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


def backward_pass(
    task: Task, short: ShortBatch | None = None, *, cached: bool = False
) -> BackwardPass:
    """With `cached`, it is fed the gradients of the embeddings, and its loss means nothing."""
    objective = task.attach(task.training, padded=True) if short == "padded" else task.objective
    objective, fed = seeded(task, objective) if cached else (objective, {})
    results, scale = [objective.loss, objective.weight, *task.moved.values()], task.loss_scale
    wanted = [*results, *task.stopped]
    lifted = task.lifter()(for_short_batch(task, short)(wanted) if short else wanted)
    derivative, (loss, weight, *moved) = derivative_of(
        task, lifted[: len(results)], lifted[len(results) :], scale.factor if scale else None
    )
    found = list(zip(task.parameters, derivative.grads, derivative.rows, strict=True))
    grads = {name: whole for name, whole, _ in found if whole is not None}
    rows = {name: some for name, _, some in found if some is not None}
    inputs = {**task.inputs(objective), **task.counters, **fed}
    if scale:
        inputs[task.unique(scale.NAME)] = scale.factor
        with emitting(name=scale.NAME, internal=True):
            grads = {name: scale.unscaled(gradient) for name, gradient in grads.items()}
            rows = {n: SparseRows(r.indices, scale.unscaled(r.values)) for n, r in rows.items()}
    statistics = dict(zip(task.statistics, moved, strict=True))
    return BackwardPass(inputs, loss, weight, grads, rows, statistics)


def derivative_of(
    task: Task, results: Sequence[Tensor], stop: Sequence[Tensor], scale: Tensor | None = None
) -> tuple[Derivative, list[Tensor]]:
    """The derivative of the loss, `results[0]`, and all `results` from the same forward pass."""
    loss, *others = narrowed([*results, *stop], task.rules)
    kept, stop = others[: len(results) - 1], others[len(results) - 1 :]
    derivative = differentiate(
        [loss],
        [constant(1, loss.dtype) if scale is None else scale.cast(loss.dtype)],
        [task.state[name] for name in task.parameters],
        Scope(task.rules, stop),
        keep=kept,
    )
    return derivative, [derivative.forward[y].cast(task.dtype) for y in (loss, *kept)]
