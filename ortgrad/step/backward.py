"""Differentiating a task's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradient_builders.core import SparseRows, Tensor, constant, emitting, op
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import Derivative, differentiate
from ortgrad.compiler.narrow import narrowed
from ortgrad.step.cached import seeded
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.short_batch import ShortBatch, for_short_batch
from ortgrad.step.task import Task

_UNSCALED_TOKENS, _LARGEST_SCALE = 16.0, 256.0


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
    results = [objective.loss, objective.weight, *task.moved.values()]
    wanted = [*results, *task.stopped]
    lifted = task.lifter()(for_short_batch(task, short)(wanted) if short else wanted)
    scale = _scale(task, lifted[1])
    derivative, (loss, weight, *moved) = derivative_of(
        task, lifted[: len(results)], lifted[len(results) :], scale
    )
    found = list(zip(task.parameters, derivative.grads, derivative.rows, strict=True))
    grads = {name: whole for name, whole, _ in found if whole is not None}
    rows = {name: some for name, _, some in found if some is not None}
    inputs = {**task.inputs(objective), **task.counters, **fed}
    if task.loss_scale:
        inputs[task.unique(LossScale.NAME)] = task.loss_scale.factor
    if scale is not None:
        with emitting(name=LossScale.NAME, internal=True):
            inverse = op.Reciprocal(scale)  # exact, for a power of two
            grads = {name: gradient * inverse for name, gradient in grads.items()}
            rows = {n: SparseRows(r.indices, r.values * inverse) for n, r in rows.items()}
    statistics = dict(zip(task.statistics, moved, strict=True))
    return BackwardPass(inputs, loss, weight, grads, rows, statistics)


def _scale(task: Task, weight: Tensor) -> Tensor | None:
    """What the loss is multiplied by, lest small float16 gradients be rounded to zero."""
    if task.loss_scale:
        return task.loss_scale.factor
    if not (task.is_float16 and task.objective.example.causal_lm):
        return None
    # The CPU rounds only some of a float16 file's tensors, but a mean over many tokens underflows.
    with emitting(name=LossScale.NAME, internal=True):
        return op.Clip(weight.cast(task.dtype) / _UNSCALED_TOKENS, 1.0, _LARGEST_SCALE)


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
