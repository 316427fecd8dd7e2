"""The settings that suit a job, for a user who gives none. docs/training.md has the sources."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from statistics import multimode
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError
from ortgrad.graph.names import select
from ortgrad.losses.embeddings import OnEmbeddings
from ortgrad.losses.preferences import DPO, BradleyTerry
from ortgrad.losses.reinforcement import GRPO
from ortgrad.model.edits import EditedModel
from ortgrad.optim import Optimizer, Schedule, as_optimizer
from ortgrad.settings.configs import Configs
from ortgrad.step.task import Task


class JobDefaults(NamedTuple):
    """AdamW's rates for the model's own weights and for LoRA adapters, and one rank's batch."""

    full_rate: float
    lora_rate: float
    batch_size: int
    batch_tokens: int | None = None


JOBS = {
    "language model": JobDefaults(5e-5, 4e-3, 4, 2048),
    "preferences": JobDefaults(1e-6, 8e-5, 8, 2048),
    "reinforcement learning": JobDefaults(2e-6, 4e-4, 2),
    "reward model": JobDefaults(2e-5, 8e-4, 8, 2048),
    "embeddings": JobDefaults(2e-5, 4e-4, 32),
    "vision model": JobDefaults(1e-4, 1e-3, 32),
    "pretrained model": JobDefaults(3e-5, 8e-4, 16),
}
# A loss, with its subclasses, that has a job of its own. Otherwise the model decides.
_JOB_OF_LOSS: dict[type, str] = {
    OnEmbeddings: "embeddings",
    DPO: "preferences",
    GRPO: "reinforcement learning",
    BradleyTerry: "reward model",
}
_HEAD_RATE = 1e-3
_FOR_EVERY_JOB = {
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "schedule": {"decay": "linear", "warmup_ratio": 0.1, "per_run": True},
}
# Each optimizer's rate as a multiple of AdamW's. Adafactor's is relative to the weights' size.
_RATE_FACTORS = {"sgd": 100.0, "adafactor": 20.0, "adagrad": 5.0, "rmsprop": 0.3, "lion": 0.2}
_FULL_WIDTH, _LORA_WIDTH, _ALPHA = 2048, 512, 8  # beyond these, the table's rates are lowered
_LARGE_MODEL = 10_000_000  # elements
_NORM_SCALE = re.compile(r"(norm|\bln|\bbn)\w*\.(weight|gamma|scale)$", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    """The settings of one run. An empty one leaves those of the optimizer and of `fit`.

    A checkpoint holds it as JSON.
    """

    job: str | None = None
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    batch_size: int | None = None
    batch_tokens: int | None = None

    def only_rate(self) -> "Recipe":
        return Recipe(self.job, {n: x for n, x in self.optimizer_options.items() if n == "lr"})


@dataclass(frozen=True)
class OptimizerChoice:
    """The user's optimizer and its options. Only a name leaves anything open."""

    optimizer: str | Optimizer
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.options, Mapping):
            raise OrtgradError('optimizer_options must map names to values, as in {"lr": 1e-4}.')
        if self.options and isinstance(self.optimizer, Optimizer):
            raise OrtgradError(
                "optimizer_options are for an optimizer that is given by its name. Leave them out."
            )

    def following(self, recipe: Recipe) -> Optimizer:
        optimizer = as_optimizer(self.optimizer)
        if isinstance(self.optimizer, Optimizer):
            return optimizer
        defaults = {n: x for n, x in recipe.optimizer_options.items() if hasattr(optimizer, n)}
        options = _merged(defaults, self.options)
        if isinstance(schedule := options.get("schedule"), Mapping):
            known = [setting.name for setting in fields(Schedule)]
            select(schedule, known, "setting of Schedule", globs_over=())
            options["schedule"] = Schedule(**schedule)
        return optimizer.changed(options)


def recipe_for(task: Task, choice: OptimizerChoice) -> Recipe:
    if not _is_pretrained(task.edited):
        return Recipe()
    job, optimizer = _job(task), choice.following(Recipe())
    defaults, options = JOBS[job], dict[str, Any]()
    method, rate = _method_and_rate(task, defaults)
    if isinstance(choice.optimizer, str):
        rate *= _RATE_FACTORS.get(choice.optimizer.lower(), 1.0)
        rate *= max(1 - getattr(optimizer, "momentum", 0.0), 0.01)  # momentum lengthens each step
        options = {"lr": float(f"{rate:.2g}"), **_FOR_EVERY_JOB}
        if optimizer.privacy:  # it clips each example itself
            options["clip_norm"] = None
        # With the user's changes, which a resumed run then need not be given again.
        options = {
            name: x for name, x in _merged(options, choice.options).items() if name in options
        }
    if optimizer.privacy:  # a small batch would drown in its noise
        return Recipe(f"{job}, {method}", options)
    return Recipe(f"{job}, {method}", options, defaults.batch_size, defaults.batch_tokens)


def _merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A schedule that is given as a dict changes only the settings that it names."""
    options = {**defaults, **given}
    if isinstance(changes := given.get("schedule"), Mapping):
        schedule = dict(defaults.get("schedule") or {})
        if {"warmup_steps", "warmup_ratio"} & changes.keys():
            schedule |= {"warmup_steps": 0, "warmup_ratio": 0.0}
        # A decay that the user asks for is not to be dropped where a run has no known end.
        if "total_steps" in changes or changes.get("decay", "constant") != "constant":
            schedule.pop("per_run", None)
        options["schedule"] = {**schedule, **changes}
    return options


def _is_pretrained(model: EditedModel) -> bool:
    """It comes with a publisher's config, or it is large and shows that it has been trained."""
    configs = Configs(model.files)
    if configs.type or configs.genai.values:
        return True
    weights = {name: x.data for name, x in model.graph.weights.items() if x.data is not None}
    if sum(data.size for data in weights.values()) < _LARGE_MODEL:
        return False
    scales = (x.numpy() for name, x in weights.items() if _NORM_SCALE.search(name) and x.size)
    return bool(model.lora or model.head) or any(x.min() != x.max() for x in scales)


def _job(task: Task) -> str:
    for kind in type(task.loss).__mro__:
        if kind in _JOB_OF_LOSS:
            return _JOB_OF_LOSS[kind]
    if task.objective.example.causal_lm:
        return "language model"
    takes_images = any(
        x.is_float and len(x.spec.shape or ()) == 4 for x in task.model.inputs.values()
    )
    return "vision model" if takes_images else "pretrained model"


def _method_and_rate(task: Task, defaults: JobDefaults) -> tuple[str, float]:
    """What trains, in words, and AdamW's rate for that."""
    added, lora, trained = task.edited.added, task.edited.lora, {*task.parameters}
    token_rows = [rows.weight for rows in task.edited.rows]
    pretrained = trained - {*added.adapters, *added.head, *added.inputs, *token_rows}
    matrices = [shape[:2] for name in pretrained if len(shape := task.shapes[name]) > 1]
    full_rate = defaults.full_rate * _for_width(map(min, matrices), _FULL_WIDTH)
    if lora and (adapters := trained & {*added.adapters}):
        rate = defaults.lora_rate * _for_width((max(task.shapes[n]) for n in adapters), _LORA_WIDTH)
        rate *= math.sqrt(_ALPHA / max(lora.scale * lora.rank, _ALPHA))
        if matrices:  # one rate has to serve both
            return "LoRA and whole layers", math.sqrt(full_rate * rate)
        return "LoRA", rate
    if trained <= {*added.head} or (len(matrices) <= 1 and not task.objective.example.causal_lm):
        return "one layer", _HEAD_RATE
    if not matrices:  # such as norms, biases or a soft prompt
        return "no matrices", min(defaults.lora_rate, _HEAD_RATE)
    return "full fine-tuning", full_rate


def _for_width(sizes: Iterable[int], usual: int) -> float:
    """Adam's best rate falls as one over the width, which is the size that most layers have."""
    return usual / max(min(multimode(sizes), default=0), usual)
