"""Cached gradients (GradCache, Gao et al. 2021): a loss over many batches, in the memory of one.

The loss is cut at the embeddings. A first pass embeds each batch, and keeps no activations. The
loss of all the embeddings then gives each one's gradient. A second pass runs each batch again, with
the same dropout masks, and takes those gradients back to the weights.
"""

from dataclasses import replace

from gradient_builders.core import (
    DataType,
    Spec,
    Tensor,
    constant,
    dims,
    emitting,
    placeholder,
    topological,
)
from gradient_builders.core.node import random_nodes
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import differentiate
from ortgrad.compiler.narrow import narrowed
from ortgrad.graph.graph import Graph
from ortgrad.losses.objective import Objective, Split
from ortgrad.step.short_batch import ShortBatch, for_short_batch
from ortgrad.step.task import Task

BLOCK, LOSS, WEIGHT = "block", "loss", "weight"


def caching_objection(task: Task) -> str | None:
    """Why `accumulate` cannot make one large batch for a loss whose examples interact."""
    split, ctx = task.objective.split, task.objective.ctx
    if split is None:
        reason = "Only multiple_negatives and contrastive can cache their gradients."
    elif not (ctx and ctx.follows_data):
        reason = "A Trainer caches gradients for that, which a converted step cannot."
    elif random := random_nodes(topological(split.tensors.values())):
        reason = f"Cached gradients run each batch twice, and {random[0]} would draw anew."
    else:
        return None
    return (
        "This loss takes its negatives from one batch, so accumulate would not give the update of "
        f"a larger one. {reason} Leave it out and raise batch_size."
    )


def cached_name(task: Task, key: str) -> str:
    """The input that takes the `WEIGHT` of a batch, or the gradient of one of its embeddings."""
    return task.unique(f"cached {key}")


def first_pass(task: Task, short: ShortBatch | None) -> Graph:
    """From a batch to all that the loss reads of it, in training mode. `LOSS` needs all of that."""
    objective = task.attach(task.training, padded=True) if short == "padded" else task.objective
    tensors = dict(_split(objective).tensors)
    with emitting(name="loss"):
        first, *others = (y.sum().cast(task.dtype) for y in tensors.values() if y.is_float)
        tensors[LOSS] = sum(others, first)
    wanted = [*tensors.values(), *task.stopped]
    wanted = task.lifter()(for_short_batch(task, short)(wanted) if short else wanted)
    wanted = narrowed(wanted, task.rules)
    ends, stop = wanted[: len(tensors)], wanted[len(tensors) :]
    # A rule may replace its node, as BatchNorm's does, and both passes must compute the same.
    forward = differentiate(
        ends[-1:],
        [constant(1, task.dtype)],
        [task.state[name] for name in task.parameters],
        Scope(task.rules, stop),
        keep=ends,
    ).forward
    outputs = {cached_name(task, key): forward[y] for key, y in zip(tensors, ends, strict=True)}
    return Graph({**task.inputs(objective), **task.counters}, outputs)


def loss_graph(task: Task) -> Graph:
    """The loss of the rows in `BLOCK` against all rows, and its gradient by each embedding."""
    split, rows = _split(task.objective), dims.fresh()
    inputs = {key: _like(y, rows) for key, y in split.tensors.items()}
    inputs[BLOCK] = placeholder(Spec(DataType.INT64, (dims.fresh(),)))
    with emitting(name="loss"):
        objective = split.objective(**inputs)
    embeddings = {key: x for key, x in inputs.items() if x.is_float}
    results = {LOSS: objective.loss, WEIGHT: objective.weight}
    derivative = differentiate(
        [objective.loss],
        [constant(1, objective.loss.dtype)],
        [*embeddings.values()],
        Scope(task.rules),
        keep=[objective.weight],
    )
    outputs = {key: derivative.forward[y] for key, y in results.items()}
    for key, gradient in zip(embeddings, derivative.grads, strict=True):
        assert gradient is not None
        outputs[f"{key}_grad"] = gradient
    return Graph(inputs, outputs)


def seeded(task: Task, objective: Objective) -> tuple[Objective, dict[str, Tensor]]:
    """For the second pass: a stand-in whose gradient by the embeddings is fed, and its inputs."""
    embeddings = {key: y for key, y in _split(objective).tensors.items() if y.is_float}
    fed = {key: _like(y, dims.fresh()) for key, y in embeddings.items()}
    fed[WEIGHT] = placeholder(Spec(task.dtype, ()))
    with emitting(name="loss"):
        first, *others = ((y * fed[key].reshape(y.sizes)).sum() for key, y in embeddings.items())
        objective = replace(objective, loss=sum(others, first), weight=fed[WEIGHT])
    return objective, {cached_name(task, key): x for key, x in fed.items()}


def _split(objective: Objective) -> Split:
    assert objective.split is not None
    return objective.split


def _like(y: Tensor, rows: dims.Dim) -> Tensor:
    return placeholder(Spec(y.dtype, (rows, *y.shape[1:]) if y.rank else ()))
