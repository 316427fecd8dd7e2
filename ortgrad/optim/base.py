"""What all optimizers share: groups, a schedule, clipping and privacy."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal

from gradient_builders.core import Tensor, op
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count, check_number
from ortgrad.graph.names import select
from ortgrad.optim.privacy import Privacy
from ortgrad.optim.transformations import Transformation

_FOR_ALL_GROUPS = ("groups", "schedule", "clip_norm", "clip_value", "privacy")


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate: it rises from 0 over `warmup_steps`, then falls to 0.

    Attributes:
        total_steps: Without it, `Trainer.fit` sets it to the step at which its run will end.
        warmup_ratio: The warm-up as a share of `total_steps`. Its first step has a rate above 0.
        per_run: Start again with each run of `fit`. Where no end is known, as in `step` and on a
            stream without a length, the rate does not decay.
    """

    decay: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = 0
    total_steps: int | None = None
    _: KW_ONLY
    warmup_ratio: float = 0.0
    per_run: bool = False

    def __post_init__(self) -> None:
        if self.decay not in ("constant", "linear", "cosine"):
            raise OrtgradError(
                f'There is no schedule {quoted(self.decay)}. Use "constant", "linear" or "cosine".'
            )
        check_count("warmup_steps", self.warmup_steps, 0)
        if self.total_steps is not None:
            check_count("total_steps", self.total_steps, max(self.warmup_steps, 1))
        check_number("warmup_ratio", self.warmup_ratio, below=1)
        if self.warmup_steps and self.warmup_ratio:
            raise OrtgradError("Give either warmup_steps or warmup_ratio.")
        if self.per_run and self.total_steps:
            raise OrtgradError("A schedule per_run ends with each run. Leave out total_steps.")

    @property
    def is_open(self) -> bool:
        """Whether it has to be told when training ends."""
        needs_end = self.decay != "constant" or self.warmup_ratio > 0
        return needs_end and not (self.total_steps or self.per_run)

    def factor(self, step: Tensor, total: Tensor) -> Tensor:
        """For the step that follows `step` others. Both arguments are floats."""
        warmup: Tensor | float = float(self.warmup_steps)
        if self.warmup_ratio:
            warmup = op.Max(total * self.warmup_ratio - 1, 0.0)
        rise = op.Min(step / warmup if self.warmup_steps else (step + 1) / (warmup + 1), 1.0)
        if self.decay == "constant":
            return rise
        if self.per_run:  # no step has a rate of 0, and a run of unknown length has a total of 0
            step = op.Min(step, total - 1)
        progress = op.Min(op.Max(step - warmup, 0.0) / op.Max(total - warmup, 1.0), 1.0)
        if self.decay == "linear":
            return rise * (1 - progress)
        root = op.Sin((1 - progress) * (math.pi / 2))  # 1.19 has no Cos for float64
        return rise * root * root


@dataclass(frozen=True)
class Optimizer(ABC):
    """Settings only: the state belongs to a `Trainer`, so one optimizer can serve several.

    Attributes:
        lr: The learning rate.
        maximize: Climb the loss.
        groups: For names or globs of parameters, the settings that differ there, or another
            optimizer. The first match decides.
        schedule: A factor on every group's learning rate.
        clip_norm: Scale all gradients together, so that their norm is at most this.
        clip_value: After that, cut each element to this size.
        privacy: Before both, clip each example's gradient and add noise.
    """

    lr: float = 1e-3
    _: KW_ONLY
    maximize: bool = False
    groups: Mapping[str, Mapping[str, Any] | Optimizer] = field(default_factory=dict)
    schedule: Schedule | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    privacy: Privacy | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if name == "betas":
                if not (isinstance(value, Collection) and len(value) == 2):
                    raise OrtgradError(f"betas is {value!r}. Give two numbers.")
                for beta in value:
                    check_number("One of betas", beta, below=1)
            elif name in ("clip_norm", "clip_value"):
                if value is not None:
                    check_number(name, value, least=1e-30)
            elif name == "beta2_decay":
                check_number(name, value, least=-math.inf, below=0)
            elif isinstance(setting.default, float):
                check_number(name, value, below=1 if name in ("alpha", "dampening") else math.inf)
        if not isinstance(self.schedule, Schedule | None):
            raise OrtgradError(f"schedule is {self.schedule!r}. Give an ortgrad.optim.Schedule.")
        if not isinstance(self.privacy, Privacy | None):
            raise OrtgradError(f"privacy is {self.privacy!r}. Give an ortgrad.optim.Privacy.")
        if not isinstance(self.groups, Mapping):
            raise OrtgradError('groups must map globs to settings, as in {"*.bias": {"lr": 0.1}}.')
        for pattern in self.groups:
            self._of_group(pattern)

    @abstractmethod
    def chain(self) -> list[Transformation]:
        """The chain that turns a gradient into an update."""

    @property
    def leaves_other_rows(self) -> bool:
        """Whether it changes only the rows of an embedding that the batch has read."""
        return False

    @property
    def is_elementwise(self) -> bool:
        """Whether an element's update is independent of the other elements of its parameter."""
        return True

    @property
    def has_open_schedule(self) -> bool:
        """Whether its schedule has yet to be told when training ends."""
        return self.schedule is not None and self.schedule.is_open

    def changed(self, settings: Mapping[str, Any]) -> Optimizer:
        known = [setting.name for setting in fields(self)]
        select(settings, known, f"setting of {type(self).__name__}", globs_over=())
        return replace(self, **settings)

    def divide(self, parameters: Collection[str]) -> list[tuple[Optimizer, list[str]]]:
        """Each group's optimizer and parameters, starting with those that no glob matches."""
        left, groups = dict.fromkeys(parameters), []
        for pattern in self.groups:
            names = [name for name in select(pattern, parameters, "parameter") if name in left]
            left = dict.fromkeys(name for name in left if name not in names)
            groups.append((self._of_group(pattern), names))
        return [(self, list(left)), *groups]

    def _of_group(self, pattern: str) -> Optimizer:
        given = self.groups[pattern]
        if not isinstance(given, Optimizer | Mapping):
            raise OrtgradError(
                f"The group {quoted(pattern)} is {given!r}. Give settings, or an optimizer."
            )
        settings = vars(given) if isinstance(given, Optimizer) else given
        if shared := [name for name in _FOR_ALL_GROUPS if settings.get(name)]:
            raise OrtgradError(
                f"The group {quoted(pattern)} sets {shared[0]}, which holds for all groups. "
                "Set it on the optimizer itself."
            )
        return given if isinstance(given, Optimizer) else self.changed({**given, "groups": {}})
