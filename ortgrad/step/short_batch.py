"""BatchNorm on a batch that is padded, or whose one row may hold a single value per channel."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from gradient_builders.core import DataType, Node, Rewriter, Tensor, dims, op
from gradient_builders.formulas import count
from ortgrad.graph.dialect import Outputs, stand_in
from ortgrad.model.modes import by_running_statistics
from ortgrad.step.task import Task

ShortBatch = Literal["padded", "one row"]


def for_short_batch(task: Task, kind: ShortBatch) -> Rewriter:
    """Batch statistics come from the real rows alone.

    A layer that cannot tell those, or that finds one value and so no variance, normalizes by its
    running statistics and leaves them as they are.
    """
    size = task.model.batch_size

    def normalized(node: Node) -> Sequence[Tensor]:
        x = node.input()
        if kind == "one row":
            return _by_batch_if_possible(node, x)
        if x.shape[0] != size:
            return by_running_statistics(node, x)
        y, *running = _by_batch_if_possible(node, x[: task.rows])
        row = op.Range(0, x.size(0), 1)
        # As the batch was filled. On CUDA, Mod would check its divisor on the host.
        repeated = row - op.Div(row, task.rows) * task.rows
        return [op.Gather(y, repeated), *running]

    def visit(node: Node, _original: Node) -> Outputs | None:
        return stand_in(node, partial(normalized, node)) if _updates(node) else None

    return Rewriter(visit=visit, exact=True)


def values_per_row(task: Task) -> set[int | None]:
    """How many values one row gives a channel of each updating BatchNorm. None if that is open."""
    rows, nodes = (1, task.model.batch_size), task.training.nodes if task.statistics else []
    inputs = (node.input() for node in nodes if _updates(node))
    counts = (dims.product(x.shape[2:]) if x.shape[0] in rows else None for x in inputs)
    return {n if isinstance(n, int) else None for n in counts}


def _updates(node: Node) -> bool:
    return node.operator == "BatchNormalization" and bool(node.attr("training_mode"))


def _by_batch_if_possible(node: Node, x: Tensor) -> Sequence[Tensor]:
    by_batch = op.BatchNormalization(x, *node.inputs[1:], outputs=3, **node.attrs)
    has_variance = count(x, [0, *range(2, x.rank)], DataType.INT64) > 1
    choices = zip(by_batch, by_running_statistics(node, x), strict=True)
    return [op.Where(has_variance, *choice) for choice in choices]
