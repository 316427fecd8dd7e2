"""Putting a loss on a model. docs/losses.md describes each."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Tensor, emitting
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import select
from ortgrad.graph.read import Built, ModelLike
from ortgrad.losses import BY_NAME, custom
from ortgrad.losses.objective import Loss, LossContext, Objective, TargetInput
from ortgrad.model.edits import EditedModel

__all__ = ["BY_NAME", "Loss", "LossLike", "Objective", "TargetInput", "attach"]

LossLike = str | Loss | Callable[..., Any] | ModelLike


def attach(
    graph: Graph,
    loss: LossLike,
    *,
    output: str | None = None,
    target: str = "target",
    rows: Tensor | None = None,
    rules: RuleBook | None = None,
    teacher: Graph | None = None,
    model: EditedModel | None = None,
    follows_data: bool = False,
    trained: Collection[str] = (),
    skips_tokens: bool = False,
) -> Objective:
    """The loss of `graph`, and the targets that it reads.

    Args:
        loss: A name in `BY_NAME`, a `Loss`, a function, an ONNX model, or a tensor's name.
        output: The loss's input. By default the only float output, or the one called "logits".
        target: The name of the label's input.
        rows: An int64 scalar. Only that many rows of a padded batch count.
        rules: The user's rules, for a loss that is an ONNX model.
        teacher: A model whose output takes the place of the label.
        model: The model that `graph` is a view of. A loss may read its folder or its other views.
        follows_data: Whether a trainer feeds the loss, which may then leave it to the data how
            many rows an example has and how large a mask is. A written graph fixes both.
        trained: The weights of `model` that change, which a loss's reference must not read.
        skips_tokens: Whether the loss may rebuild the model's nodes for only the tokens it needs.
    """
    ctx = LossContext(
        graph, output, target, rows, teacher, model, follows_data, trained, skips_tokens
    )
    with emitting(name="loss"):
        objective = replace(_objective(loss, ctx, rules), targets=ctx.targets, ctx=ctx)
    if teacher and not ctx.reads_teacher:
        raise OrtgradError(
            'The loss takes no target, so it would not learn from the teacher. Use "kl_div", '
            '"mse", or a function with a parameter called target or teacher.'
        )
    return objective


def _objective(loss: LossLike, ctx: LossContext, rules: RuleBook | None) -> Objective:
    graph = ctx.graph
    if isinstance(loss, str) and loss in BY_NAME:
        loss = BY_NAME[loss]()
    elif isinstance(loss, type) and issubclass(loss, Loss):
        loss = loss()
    if isinstance(loss, Loss):
        loss, head = loss.for_model(ctx), ctx.model and ctx.model.head
        ctx.counts_padding = bool(head and head.pooling == "last" and not head.mask)
        objective = loss.bind(ctx)
        example = replace(loss.example, count_key=ctx.count_key, counts_padding=ctx.counts_padding)
        return replace(objective, example=example)
    if isinstance(loss, str) and (loss in graph.tensors or not loss.endswith(".onnx")):
        if loss not in graph.tensors:
            select(loss, [*BY_NAME, *graph.outputs], "loss or output", globs_over=())
        return custom.of_tensor(loss, ctx)
    if isinstance(loss, str | os.PathLike | bytes | onnx.ModelProto | ir.Model | Built):
        return custom.of_model(loss, ctx, rules)
    if callable(loss):
        return custom.of_function(loss, ctx)
    raise OrtgradError(
        f"A loss is a name, one of ortgrad.losses, a function or an ONNX model, not {loss!r}."
    )
