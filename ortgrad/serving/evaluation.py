"""`evaluate`: the loss and the metrics of a model, with the settings that it carries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_keywords
from ortgrad.compiler.kernels import Kernels
from ortgrad.files import StrPath, check_destination
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding
from ortgrad.losses import GRPO
from ortgrad.losses.attach import LossLike
from ortgrad.metrics import Metric, MetricLike, TextMetric, as_metrics
from ortgrad.metrics.classes import ClassCounts
from ortgrad.runtime import Providers, session_options
from ortgrad.serving.picture import draw_confusion, picture_format
from ortgrad.serving.served import DATA_OPTIONS, FrozenTask, load_served
from ortgrad.step.task import Task
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation
from ortgrad.trainer.inference import Inference
from ortgrad.trainer.job import following_job, loss_record
from ortgrad.trainer.process_group import ProcessGroup
from ortgrad.trainer.rollouts import Rollouts

_MOST_UNNAMED_CLASSES = 10_000  # more are a vocabulary


class Evaluation(dict[str, float]):
    """The loss and each metric by name. A classifier's has more, in its attributes.

    Attributes:
        per_class: For each label, its "precision", "recall", "f1" and "support".
        confusion_matrix: Counts by true class (the rows) and by predicted class, in the order of
            `per_class`. None unless each example, token or pixel has one class.
    """

    def __init__(self, metrics: Mapping[str, float], counts: ClassCounts | None = None) -> None:
        super().__init__(metrics)
        self._counts = counts
        self.per_class = counts.figures() if counts else {}

    @property
    def confusion_matrix(self) -> Array | None:
        return self._counts.matrix() if self._counts else None


@guarding()
def evaluate(
    model: ModelLike,
    data: Any,
    loss: LossLike | None = None,
    *,
    loss_options: Mapping[str, Any] | None = None,
    output: str | None = None,
    metrics: Sequence[MetricLike] = (),
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    confusion_matrix: StrPath | None = None,
    teacher: ModelLike | None = None,
    lora: StrPath | None = None,
    input_shapes: InputShapes | None = None,
    device: str = "auto",
    providers: Providers | None = None,
    threads: int | None = None,
    custom_ops: Sequence[StrPath] = (),
    kernels: Kernels = "auto",
    **data_options: Any,
) -> Evaluation:
    """A model's loss and metrics over all of `data`. The model need not be one that can train.

    Args:
        model: A file or a folder, bytes, `onnx.ModelProto` or `onnx_ir.Model`.
        data: Whatever `Trainer.fit` takes.
        loss, loss_options, output: As for `Trainer`. By default those of the model's job.
        metrics: What to measure beside the job's own metrics.
        max_new_tokens: For all metrics that judge by generation, in place of their own.
        batch_size: By default the model's fixed size, or else 32.
        confusion_matrix: A picture to draw (.png, .svg or .pdf). Needs `ortgrad[plot]`.
        lora: Adapters to apply: a file from `export_adapter`, or PEFT's folder.
        teacher, input_shapes, device, providers, threads, custom_ops, kernels: As for `Trainer`.
        data_options: How to read the data, where the model's own settings are not to hold.
    """
    check_keywords(evaluate, data_options, DATA_OPTIONS)
    asked = as_metrics(metrics)
    if confusion_matrix is not None:
        picture_format(confusion_matrix)
        check_destination(confusion_matrix)
    backend = Backend(session_options(device, providers, True, threads, custom_ops, kernels))
    with collector_paused():
        edited, options = load_served(model, backend, output, lora, input_shapes, teacher)
        task = FrozenTask(edited, *following_job(edited, loss, loss_options, options))
    job = edited.settings.job
    own = as_metrics(job.metrics) if loss is None or job.loss == loss_record(loss)[0] else []
    chosen = _limited([*{m.name: m for m in (*own, *asked)}.values()], max_new_tokens)
    inference = Inference(task, backend, {}, chosen)
    feeder, group = Feeder(task), ProcessGroup()
    generation = Generation(task, backend, {}, feeder)
    if isinstance(task.loss, GRPO):
        feeder.part = partial(Rollouts, task.loss, generation, generation)
    rows = feeder.open(data, data_options)
    inference.check_data(rows)
    classes = rows.options.classes or edited.settings.classes
    counts = _class_counts(task, classes)
    if confusion_matrix is not None and not (counts and counts.has_matrix):
        raise OrtgradError(
            "A confusion matrix needs one class for each example, token or pixel, and this model's "
            "loss has none. Leave out confusion_matrix (--confusion-matrix)."
        )
    if inference.retrieval:
        return Evaluation(inference.retrieve(feeder, rows, batch_size))
    batches = feeder.batches(rows, batch_size, group, inference.may_reorder)
    judge = inference.judge(generation, data_options)
    result = Evaluation(inference.evaluate(batches, group, classes, counts, judge), counts)
    if confusion_matrix is not None and counts:
        draw_confusion(*counts.occurring(), confusion_matrix)
    return result


def _limited(metrics: list[Metric], limit: int | None) -> list[Metric]:
    if limit is None:
        return metrics
    if not any(isinstance(metric, TextMetric) for metric in metrics):
        raise OrtgradError(
            "max_new_tokens (--max-new-tokens) is for a metric that judges by generation. Add one, "
            "such as exact_match."
        )
    return [replace(x, max_new_tokens=limit) if isinstance(x, TextMetric) else x for x in metrics]


def _class_counts(task: Task, classes: Sequence[str] | None) -> ClassCounts | None:
    """None unless the loss classifies. A batch's other rows and a vocabulary are no classes."""
    compared, example = (
        task.objective.predictions and task.objective.compared(),
        task.objective.example,
    )
    writes = example.causal_lm or (task.edited.folder and task.edited.folder.joined)
    if compared is None or compared.decoded or writes or example.interacts or example.rows > 1:
        return None
    size = 0 if compared.axis is None else compared.scores.shape[compared.axis]
    if not classes and isinstance(size, int) and size > _MOST_UNNAMED_CLASSES:
        return None
    return ClassCounts(compared, classes)
