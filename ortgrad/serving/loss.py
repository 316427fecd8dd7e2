"""The loss by which a model's output is read, so that predicting reads it as training did."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gradient_builders.core import DataType, Spec, Tensor, constant, placeholder
from ortgrad.generation.graphs import has_decoder
from ortgrad.graph.axes import softmax_axis
from ortgrad.graph.lookups import table_sizes
from ortgrad.graph.probabilities import Holds, bounds
from ortgrad.losses import BY_NAME
from ortgrad.losses.attach import LossLike
from ortgrad.losses.embeddings import OnEmbeddings
from ortgrad.losses.objective import (
    ExampleSpec,
    Loss,
    LossContext,
    Objective,
    TargetInput,
)
from ortgrad.model.edits import EditedModel
from ortgrad.settings import Settings
from ortgrad.step.options import TaskOptions
from ortgrad.trainer.job import CUSTOM, following_job

_EMBEDDINGS = "sentence_embedding", "token_embeddings", "last_hidden_state"


class NoLoss(Loss):
    """Stands in where no loss is known. It lets data have labels, which are passed over."""

    def bind(self, ctx: LossContext) -> Objective:
        label = placeholder(Spec(DataType.DOUBLE, None), ctx.target_name)
        ctx.targets[ctx.target_name] = TargetInput(tensor=label, named=())
        return Objective(constant(0, DataType.FLOAT), constant(1, DataType.FLOAT))

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Embedding(OnEmbeddings):
    """Takes any number of texts, where the loss of training took pairs."""

    example = ExampleSpec(has_target=False, split_pairs=True)

    def bind(self, ctx: LossContext) -> Objective:
        return NoLoss().bind(ctx)

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        raise NotImplementedError


def serving_loss(
    model: EditedModel,
    settings: Settings,
    loss: LossLike | None,
    loss_options: Mapping[str, Any] | None,
    options: TaskOptions,
) -> tuple[LossLike, TaskOptions]:
    """The user's loss, else the job's, else one that reads the output as the model shows it."""
    job = model.settings.job
    if has_decoder(model.graph):  # its output is read by generating
        return NoLoss(), options
    if loss is None and job.loss not in BY_NAME:
        options = replace(options, output=options.output or job.output)
        loss = _evident_loss(model, settings, options)
    loss, options = following_job(model, loss, loss_options, options)
    if isinstance(loss, Loss) and loss.example.causal_lm:  # whichever it was, prompts are the input
        return BY_NAME["causal_lm"](), options
    if isinstance(loss, OnEmbeddings):
        return Embedding(pooling=loss.pooling), options
    return loss if isinstance(loss, Loss) else NoLoss(), options


def _evident_loss(model: EditedModel, settings: Settings, options: TaskOptions) -> LossLike:
    graph = model.graph
    if settings.pooling or settings.unpoolable:
        return Embedding()
    floats = [n for n, y in graph.outputs.items() if y.is_float and y.spec.kind == "tensor"]
    only = floats[0] if len(floats) == 1 else "logits" if "logits" in floats else None
    if (name := options.output or only) is None or name in _EMBEDDINGS:
        has_tokens = not any(x.is_float for x in graph.inputs.values())
        is_encoder = has_tokens and any(name in graph.outputs for name in _EMBEDDINGS)
        return Embedding() if is_encoder else NoLoss()
    if name in graph.outputs and name not in floats:
        return NoLoss()
    y = LossContext(graph, name, options.target, None).output()
    if not y.has_rank or not y.rank:
        return NoLoss()
    if (found := bounds(y)).holds is Holds.PROBABILITIES and softmax_axis(y) is None:
        return "bce_with_logits"
    vocabulary = max(table_sizes(graph.nodes, stored_only=True).values(), default=None)
    if name == "logits" and y.rank == 3 and y.shape[2] == vocabulary and not settings.classes:
        return "causal_lm"
    sizes = y.shape[1:]
    has_one_score = {*sizes} <= {1} or (1 in (sizes[0], sizes[-1]) and sizes[1:] != (1, 1))
    if has_one_score:
        return "bce_with_logits" if len(settings.classes or ()) == 2 else "mse"
    is_normalized = (found.of_probabilities or found.are_logarithms) and softmax_axis(y) is not None
    is_named = name == "logits" and settings.job.loss != CUSTOM
    return "cross_entropy" if settings.classes or is_normalized or is_named else "mse"
