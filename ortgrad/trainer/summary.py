"""What a call of `fit` tells of itself: its recipe, its first loss and its speed."""

import math
from dataclasses import dataclass

from ortgrad.optim import Optimizer, Schedule
from ortgrad.step.step import Step


@dataclass
class Summary:
    """The latest call of `fit`. It is filled in as the run goes.

    Attributes:
        job: The row of the table of recipes and what trains, for a pretrained model.
        initial_loss: That of the batches of the first update, and so of the untrained weights.
            None in a run that was resumed, and in a private one.
        tokens_per_second: Over the training steps, without padding. None if the model reads no
            tokens, and in a private run.
    """

    job: str | None = None
    trained_parameters: int = 0
    initial_loss: float | None = None
    tokens_per_second: float | None = None


def trained_parameters(step: Step) -> int:
    return sum(math.prod(step.task.shapes[name]) for _, names in step.groups for name in names)


def optimizer_text(optimizer: Optimizer, rate: float, steps: int | None) -> str:
    """`steps` are those that the schedule spans, if that is known."""
    parts = [type(optimizer).__name__, f"learning rate {rate:.3g}"]
    parts += _schedule_parts(optimizer.schedule or Schedule(), steps)
    for name in ("clip_norm", "clip_value", "weight_decay"):
        value = getattr(optimizer, name, None)
        if value is not None:
            parts.append(f"{name.replace('_', ' ')} {value:g}")
    return ", ".join(parts)


def batch_text(size: int | None, tokens: int | None, accumulate: int) -> str:
    limits = [f"{size} examples"] * bool(size) + [f"{tokens} tokens"] * bool(tokens)
    text = (
        f"batches of {'at most ' * bool(tokens)}{' and '.join(limits)}"
        if limits
        else "the data's own batches"
    )
    return text + f", {accumulate} for each step" * (accumulate > 1)


def _schedule_parts(schedule: Schedule, steps: int | None) -> list[str]:
    steps = schedule.total_steps or steps
    warmup = schedule.warmup_steps or math.ceil(round(schedule.warmup_ratio * (steps or 0), 6))
    parts = [f"warm-up over {warmup} steps"] if warmup > 1 else ["no warm-up"]
    if schedule.decay == "constant":
        return [*parts, "no decay"]
    return [*parts, f"{schedule.decay} decay" if steps else "no decay, since the end is not known"]
