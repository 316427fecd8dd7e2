"""All of a trainer's state in one file. docs/file-formats.md describes it."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.checkpoint_file import (
    FORMAT,
    HELD,
    VERSION,
    checksum,
    stored_data_options,
    stored_fingerprint,
    verified_records,
)
from ortgrad.data import DataOptions
from ortgrad.files import StrPath, keep_beside, real_path, replacing
from ortgrad.graph.names import listing
from ortgrad.model.fingerprint import Fingerprint, fingerprint
from ortgrad.model.parameters import find_parameters
from ortgrad.model.repairs import recorded
from ortgrad.optim.privacy import Spending
from ortgrad.settings import Settings
from ortgrad.settings.stored import difference
from ortgrad.step.layout import Layout
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.recipes import Recipe
from ortgrad.step.step import Step
from ortgrad.step.task import Task
from ortgrad.step.transition import RUN_START, RUN_STEPS
from ortgrad.tensor_files import as_json, dump_tensors, open_tensors, shapes_in
from ortgrad.trainer.blueprint import Blueprint
from ortgrad.trainer.progress import Progress, Report
from ortgrad.trainer.state import State

logger = logging.getLogger("ortgrad")

_ANOTHER_MODEL = "is from another model: {}. Give the model and the options that it was made with."


class Writer:
    """Saves one trainer's checkpoints, without doing again what an earlier save has done."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._history: list[Report] = []
        self._reports: list[str] = []  # those of that history, as JSON
        self._latest: tuple[object, int] = None, 0  # the stamp of the last file, and its steps

    def save(
        self,
        path: StrPath,
        data_options: DataOptions,
        settings: Settings,
        recipe: Recipe,
        gathered: Mapping[str, Array],
    ) -> None:
        """`gathered` are the tensors of which the state holds only a shard."""
        state = self._state
        tensors = {**state.read(state.buffers, copy=False), **gathered}
        tensors |= {state.step.state_name(name, "best"): x for name, x in state.best.items()}
        for i, batch in enumerate(state.held):
            tensors |= {f"{HELD}{i}/{name}": x for name, x in batch.items()}
        text = self._record(data_options, settings, recipe)
        crc = checksum(text, ((name, tensors[name]) for name in sorted(tensors)))
        metadata = {"format": FORMAT, "version": str(VERSION), "trainer": text, "checksum": crc}
        with replacing(path, "checkpoint") as temporary:
            dump_tensors(temporary, tensors, metadata)
            self._keep_longer_run(path)
        self._latest = _stamp(path), state.steps

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self._state.step.task.model, self._state.step.task.state)

    def _record(self, data_options: DataOptions, settings: Settings, recipe: Recipe) -> str:
        state, progress = self._state, self._state.progress
        if state.step.optimizer.privacy:
            progress = progress.without_losses()
        history = progress.history
        if history is not self._history:
            self._history, self._reports = history, []
        self._reports += [as_json(asdict(report)) for report in history[len(self._reports) :]]
        record = {
            **asdict(self._fingerprint),
            "optimizer": _optimizer(state.step),
            "recipe": asdict(recipe),
            "parameters": state.step.task.parameters,
            **state.step.task.repairs.as_record(),
            "steps": state.steps,
            "pending": state.pending,
            "random_seed": state.seed,
            "learning_rate": state.learning_rate,
            **({"privacy": state.ledger} if state.step.optimizer.privacy else {}),
            "data": asdict(data_options),
            "settings": difference(settings, state.step.task.edited.settings),
            "progress": asdict(replace(progress, history=[])),
        }
        before, key, after = as_json(record).rpartition('"history": [')
        return before + key + ", ".join(self._reports) + after

    def _keep_longer_run(self, path: StrPath) -> None:
        """Forgetting to resume must not cost the run that was to be resumed."""
        if (stamp := _stamp(path)) is None:
            return
        steps = self._latest[1] if stamp == self._latest[0] else _steps_in(path)
        if steps > self._state.steps:
            kept = keep_beside(path, f"step-{steps}")
            logger.warning(
                "%s held a longer run, of %d steps, which is kept as %s. To go on with that run, "
                "give it as the checkpoint, with resume (--resume).",
                quoted(path),
                steps,
                quoted(kept),
            )


@contextmanager
def reading(path: StrPath) -> Iterator["CheckpointReader"]:
    with open_tensors(path, "checkpoint") as file:
        yield CheckpointReader(file, path)


class CheckpointReader:
    """An open, verified checkpoint. `fitting` checks it against a trainer, and changes nothing."""

    def __init__(self, file: Any, path: StrPath) -> None:
        self._file, self._path = file, path
        self._records, self._shapes = verified_records(file, path), shapes_in(file)
        self._record = record = self._records[0]  # they differ only in their repairs
        history = [Report(**report) for report in record["progress"]["history"]]
        self._progress = Progress(**record["progress"] | {"history": history})
        self.recipe = Recipe(**record["recipe"])

    def fitting(self, own: Blueprint, step: Step) -> tuple[Blueprint, Step]:
        """The trainer's own, or those of the checkpoint's run where the options leave that open."""
        problems, parameters = list[str](), self._record["parameters"]
        choices = [recorded(record) for record in self._records]
        for layout, repairs in ((x, y) for x in own.layouts() for y in choices):
            try:
                theirs = layout.with_repairs(repairs).with_parameters(parameters)
                if not (problem := self._misfit_of_task(theirs.task)):
                    their_step = step if theirs is own else step.of(theirs.task)
                    problem = self._misfit_of_step(their_step)
            except OrtgradError as error:
                problem = f"does not fit this trainer. {error}"
            if not problem:
                _tell_changes(self._path, own.task, theirs.task)
                return theirs, their_step
            problems.append(problem)
        raise OrtgradError(f"The checkpoint {quoted(self._path)} {problems[0]}")

    def restore(self, state: State) -> DataOptions:
        """Into a state that was made from the `fitting` step."""
        file, record, task = self._file, self._record, state.step.task
        options = DataOptions(**stored_data_options(record, task.model))
        state.step.objection = None  # an objection only keeps a run from starting
        state.learning_rate = record["learning_rate"]
        for name, entry in state.layout.saved.items():
            if name in self._shapes and name not in _of_the_run(task):
                state.write({name: file.get_tensor(name)})
            elif entry.role == "loss_scale":
                state.write({name: state.layout.initial(name)})
        state.best = {name: file.get_tensor(key) for name, key in self._best(state.step).items()}
        if state.best:
            state.best |= state.read(name for name in task.state if name not in state.best)
        state.steps, state.pending = record["steps"], record["pending"]
        held: dict[int, dict[str, Array]] = {}
        for key in (key for key in self._shapes if key.startswith(HELD)):
            number, _, name = key.removeprefix(HELD).partition("/")
            held.setdefault(int(number), {})[name] = file.get_tensor(key)
        state.held = [held[number] for number in sorted(held)]
        state.seed, state.progress = record["random_seed"], self._progress
        ledger = record.get("privacy", [(0.0, 1.0, state.steps)])  # steps without noise
        state.ledger = [Spending(*entry) for entry in ledger]
        return options

    def _best(self, step: Step) -> dict[str, str]:
        """For each weight, the tensor that holds its value in the best epoch."""
        return {
            n: key for n in step.task.state if (key := step.state_name(n, "best")) in self._shapes
        }

    def _misfit_of_task(self, task: Task) -> str | None:
        parameters = self._record["parameters"]
        if strange := [name for name in parameters if name not in task.model.weights]:
            return _ANOTHER_MODEL.format(f"this one has no {listing(strange, 'or')}")
        for name, ours in task.shapes.items():
            if (theirs := self._shapes.get(name, ours)) != ours:
                return _ANOTHER_MODEL.format(f"{quoted(name)} is {list(theirs)}, not {list(ours)}")
        if not (differing := sorted({*parameters} ^ {*task.parameters})):
            return None
        if {*differing}.isdisjoint([*task.parameters, *find_parameters(task.model)]):
            return (
                "also trains weights that are not taken for parameters. Add them to your train, or "
                f"else pass train={json.dumps(['*', *differing])} (a --train for each)."
            )
        return (
            f"trains other parameters, or another model: it and this trainer disagree on "
            f"{listing(differing)}. Give the train and freeze that it was made with."
        )

    def _misfit_of_step(self, step: Step) -> str | None:
        record, task = self._record, step.task
        if record["optimizer"] != _optimizer(step):
            return (
                f"was made with the optimizer {quoted(record['optimizer'])}, not "
                f"{quoted(_optimizer(step))}. Give that one, or export its weights and start anew."
            )
        optional = {*self._best(step).values(), *_of_the_run(task)}
        optional |= {*map(task.unique, LossScale().initial)}  # it loads in any precision
        optional |= {key for key in self._shapes if key.startswith(HELD) and step.caches}
        if differing := sorted((self._shapes.keys() ^ Layout(step).saved.keys()) - optional):
            return (
                f"has another state: it and this trainer disagree on {listing(differing)}. Give "
                "the optimizer settings, batch_norm, accumulate and ema that it was made with."
            )
        misfit = fingerprint(task.model, task.state).difference(stored_fingerprint(record))
        return misfit and _ANOTHER_MODEL.format(misfit)


def _of_the_run(task: Task) -> tuple[str, str]:
    """The scalars that hold only within a call of `fit`, which sets them."""
    return task.unique(RUN_START), task.unique(RUN_STEPS)


def _tell_changes(path: StrPath, old: Task, new: Task) -> None:
    changes = [
        f"{name}={value!r}"
        for name, value in vars(new.repairs).items()
        if value != getattr(old.repairs, name)
    ]
    if extra := [name for name in new.parameters if name not in old.parameters]:
        changes.append(f"also trains {listing(extra)}")
    if fewer := [n for n in old.parameters if n not in new.parameters and n in new.model.weights]:
        changes.append(f"freezes {listing(fewer)}")
    if changes:
        logger.warning(
            "This trainer goes on as the run of %s: %s.", quoted(path), ", ".join(changes)
        )


def _stamp(path: StrPath) -> object:
    """It changes whenever the file does. None, if there is no plain file."""
    file = real_path(path)
    with suppress(OSError):
        if file.is_file():
            status = file.stat()
            return file, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _steps_in(path: StrPath) -> int:
    """Of the checkpoint there, in whichever version. Any other file has none."""
    with suppress(OrtgradError, KeyError), open_tensors(path, "checkpoint") as file:
        return int(json.loads(file.metadata()["trainer"])["steps"])
    return 0


def _optimizer(step: Step) -> str:
    return "+".join(type(optimizer).__name__ for optimizer, _ in step.groups)
