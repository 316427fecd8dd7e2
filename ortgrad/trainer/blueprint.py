"""What a trainer's task is built from, so that it can be built again as a checkpoint's run was."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ortgrad.graph.read import ModelLike
from ortgrad.losses.attach import LossLike
from ortgrad.model.edits import EditedModel, LoRA
from ortgrad.model.folder import on_disk
from ortgrad.model.parameters import rotary_tables
from ortgrad.model.repairs import Repairs
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task


@dataclass(frozen=True, eq=False)
class Blueprint:
    """The user's `options` never change. What they leave open, a checkpoint may decide.

    Attributes:
        source: The model as it was given. It is kept only if it has adapters or if weights were
            tied or untied on loading, since a run that did so otherwise needs it read again.
        parameters: The weights to train, in place of those that `options` choose.
    """

    model: EditedModel
    source: ModelLike | None
    loss: LossLike
    options: TaskOptions
    parameters: Collection[str] | None = None

    @staticmethod
    def load(source: ModelLike, loss: LossLike, options: TaskOptions) -> "Blueprint":
        model = options.load(source := on_disk(source))
        kept = Path(source).absolute() if isinstance(source, str | os.PathLike) else source
        may_differ = model.tied or model.parted or isinstance(options.edits.lora, LoRA)
        return Blueprint(model, kept if may_differ else None, loss, options)

    @cached_property
    def task(self) -> Task:
        return Task(self.model, self.loss, self.options, self.parameters, follows_data=True)

    def layouts(self) -> Iterator["Blueprint"]:
        """This one, and then the one whose adapters are laid out as in older runs."""
        yield self
        if self.source is not None and (older := self.options.load_per_node(self.source)):
            yield replace(self, options=older[0], model=older[1], parameters=None)

    def with_repairs(self, repairs: Repairs) -> "Blueprint":
        """Repairs that `options` set stay as they are."""
        now, repairs = self.task.repairs, self.options.gradients.repairs.following(repairs)
        if self.source is not None and (repairs.tie, repairs.untie) != (now.tie, now.untie):
            model = self.options.with_repairs(repairs).load(self.source)
        elif (repairs := replace(repairs, tie=now.tie, untie=now.untie)) != now:
            model = replace(self.model, repairs=repairs)
        else:
            return self
        return replace(self, model=model, parameters=None)

    def with_parameters(self, names: Collection[str]) -> "Blueprint":
        """Unchanged if that would overrule `train` or `freeze`."""
        task = self.task
        if not (differing := {*names} ^ {*task.parameters}):
            return self
        left_open = task.inferred | rotary_tables(task.model)
        if self.options.train is None and not self.options.freeze:
            left_open |= {n for n, x in task.model.weights.items() if x.is_float} - {*task.state}
        return replace(self, parameters={*names}) if differing <= left_open else self
