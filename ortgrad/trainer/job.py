"""The loss, output and metrics that a model carries: following them, and recording a run's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.losses import BY_NAME, GRPO, by_name
from ortgrad.losses.attach import Loss, LossLike
from ortgrad.metrics import Metric, name_of
from ortgrad.model.edits import EditedModel
from ortgrad.settings import Job, Settings
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task

CUSTOM = "<custom>"
"""The job's loss where that was a function or an ONNX file, neither of which an export holds."""

_DEFAULT_LOSS = "cross_entropy"


def own_job(model: EditedModel, options: TaskOptions) -> Job:
    """A new head does not do the job of the outputs that it replaces."""
    return Job() if options.edits.head else model.settings.job


def _is_language_model(model: EditedModel) -> bool:
    """Whether a folder whose config names no architecture is that of a decoder on its own."""
    inputs, outputs = model.graph.inputs, model.graph.outputs
    if model.head or not model.files or "logits" not in outputs or "input_ids" not in inputs:
        return False
    has_encoder = any(name.startswith(("decoder_", "encoder_")) for name in inputs)
    has_cache = any(name.startswith("present") for name in outputs)
    is_per_token = not outputs["logits"].has_rank or outputs["logits"].rank == 3
    return (
        is_per_token and not has_encoder and bool(has_cache or model.settings.text.chat_templates)
    )


def following_job(
    model: EditedModel,
    loss: LossLike | None,
    loss_options: Mapping[str, Any] | None,
    options: TaskOptions,
) -> tuple[LossLike, TaskOptions]:
    """The user's loss and options, with the model's job for whatever those leave open."""
    job, settings = own_job(model, options), dict(loss_options or {})
    if loss is None:
        loss = job.loss or ("causal_lm" if _is_language_model(model) else _DEFAULT_LOSS)
        if loss not in BY_NAME and loss not in model.graph.tensors:
            which = "a custom loss" if loss == CUSTOM else f"the unknown loss {quoted(loss)}"
            raise OrtgradError(
                f"The model was trained with {which}, which its file does not hold. Give that "
                "loss again, or another one, with loss (--loss)."
            )
    name = loss_record(loss)[0]
    if options.output is None and job.loss in (name, CUSTOM):
        options = replace(options, output=job.output)
    if isinstance(loss, str) and loss in BY_NAME:
        inherited = job.loss_settings if loss == job.loss else {}
        return by_name(loss, **{**inherited, **settings}), options
    if settings:
        raise OrtgradError(
            "loss_options (--loss-option) are for a built-in loss that is given by its name. "
            "Leave them out."
        )
    return loss, options


def loss_record(loss: LossLike) -> tuple[str, dict[str, Any]]:
    """The name and the settings from which a loss can be made again, or else `CUSTOM`."""
    if isinstance(loss, str):
        return CUSTOM if loss.endswith(".onnx") else loss, {}
    if isinstance(loss, type) and loss in BY_NAME.values():
        loss = loss()
    defaults = {name: make() for name, make in BY_NAME.items()}
    found = [(name, _changes(loss, x)) for name, x in defaults.items() if type(x) is type(loss)]
    return min(found, key=lambda record: len(record[1]), default=(CUSTOM, {}))


def _changes(loss: Any, default: Any) -> dict[str, Any]:
    def plain(owner: Loss, name: str) -> Any:
        return json.loads(json.dumps(getattr(owner, name), default=_as_json))

    names = [field.name for field in fields(loss) if field.init]
    return {name: x for name in names if (x := plain(loss, name)) != plain(default, name)}


def _as_json(value: Any) -> Any:
    """A function is recorded by its name."""
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value.tolist()


def with_job(settings: Settings, task: Task, metrics: Sequence[Metric]) -> Settings:
    """The settings of a model that `task` has trained."""
    options, earlier = task.options, own_job(task.edited, task.options)
    name, loss_settings = loss_record(task.loss)
    resolved = dict(task.objective.ctx.resolved if task.objective.ctx else {})
    pooling = resolved.pop("pooling", settings.pooling)
    if name in BY_NAME:  # such as the blank that CTC took from the job that this one replaces
        loss_settings |= resolved
    job = Job(name, loss_settings, options.output, [*filter(None, map(name_of, metrics))])
    example = task.objective.example
    if isinstance(task.loss, GRPO):  # no file can hold its reward functions
        job = Job("causal_lm", {}, options.output, job.metrics)
    elif options.teacher is not None and not example.preferences:
        # A student is evaluated on labels, without its teacher.
        if earlier.loss:
            job = replace(earlier, metrics=job.metrics)
        elif name == "kl_div" and example.causal_lm:
            job = Job("causal_lm", {}, options.output, job.metrics)
        elif name == "kl_div":
            kept = {key: x for key, x in loss_settings.items() if key in ("axis", "from_logits")}
            job = replace(job, loss=_DEFAULT_LOSS, loss_settings=kept)
    if not metrics and job.loss == earlier.loss:
        job = replace(job, metrics=earlier.metrics)
    target = settings.target or (None if options.target == "target" else options.target)
    return replace(settings, job=job, target=target, pooling=pooling)
