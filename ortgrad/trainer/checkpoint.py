"""All of a trainer's state in one file. docs/file-formats.md describes it."""

import json
import logging
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.checkpoint_file import (
    FORMAT,
    VERSION,
    checksum,
    stored_fingerprint,
    verified_record,
)
from ortgrad.data import DataOptions
from ortgrad.files import StrPath, keep_beside, real_path, replacing
from ortgrad.graph.names import listing
from ortgrad.model.fingerprint import Fingerprint, fingerprint
from ortgrad.model.parameters import find_parameters, rotary_tables
from ortgrad.model.repairs import readings
from ortgrad.optim.privacy import Spending
from ortgrad.step.layout import Layout
from ortgrad.step.loss_scale import LossScale
from ortgrad.step.step import Step
from ortgrad.step.task import Task
from ortgrad.tensor_files import as_json, dump_tensors, open_tensors
from ortgrad.trainer.progress import Progress, Report
from ortgrad.trainer.state import State

logger = logging.getLogger("ortgrad")

_DATA_OF_VERSION_0_1: dict[str, Any] = {"add_eos": False, "group_by_length": False}


class Writer:
    """Saves one trainer's checkpoints, without doing again what an earlier save has done."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._history: list[Report] = []
        self._reports: list[str] = []  # those of that history, as JSON
        self._latest: tuple[object, int] = None, 0  # the stamp of the last file, and its steps

    def save(self, path: StrPath, data_options: DataOptions, gathered: Mapping[str, Array]) -> None:
        """`gathered` are the tensors of which the state holds only a shard."""
        state = self._state
        tensors = {**state.read(state.buffers, copy=False), **gathered}
        tensors |= {state.step.state_name(name, "best"): x for name, x in state.best.items()}
        text = self._record(data_options)
        crc = checksum(text, ((name, tensors[name]) for name in sorted(tensors)))
        metadata = {"format": FORMAT, "version": str(VERSION), "trainer": text, "checksum": crc}
        with replacing(path, "checkpoint") as temporary:
            dump_tensors(temporary, tensors, metadata)
            self._keep_longer_run(path)
        self._latest = _stamp(path), state.steps

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self._state.step.task.model, self._state.step.task.state)

    def _record(self, data_options: DataOptions) -> str:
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
            "parameters": state.step.task.parameters,
            **state.step.task.repairs.as_record(),
            "steps": state.steps,
            "pending": state.pending,
            "random_seed": state.seed,
            "learning_rate": state.learning_rate,
            **({"privacy": state.ledger} if state.step.optimizer.privacy else {}),
            "data": asdict(data_options),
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


def load(path: StrPath, state: State, rebuild: Callable[[Step], State]) -> DataOptions:
    """Nothing changes unless the whole file is sound and fits.

    Where the trainer's options leave it open, training goes on as the checkpoint's run did. If
    that takes another step, the checkpoint is loaded into the state that `rebuild` makes.
    """
    with open_tensors(path, "checkpoint") as file:
        record, names = verified_record(file, path), set(file.keys())
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        step = _fitting_step(record, shapes, state, path)
        best = _best(step, names)
        history = [Report(**report) for report in record["progress"]["history"]]
        record["progress"].pop("best_score", None)  # of version 0.1; the history tells it
        progress = Progress(**record["progress"] | {"history": history})
        data_options = DataOptions(**_DATA_OF_VERSION_0_1 | record["data"])

        if step is not state.step:
            _tell_changes(path, state.step.task, step.task)
            state = rebuild(step)
        step.task.objection = None  # the run has been started, by an option or by an older release
        state.learning_rate = record["learning_rate"]
        for name, entry in state.layout.saved.items():
            if name in names:
                state.write({name: file.get_tensor(name)})
            elif entry.role == "loss_scale":
                state.write({name: state.layout.initial(name)})
        state.best = {name: file.get_tensor(key) for name, key in best.items()}
        if state.best:
            state.best |= state.read(n for n in state.step.task.state if n not in best)
    state.steps, state.pending = record["steps"], record["pending"]
    state.seed, state.progress = record["random_seed"], progress
    state.ledger = [Spending(*entry) for entry in record.get("privacy", [(0.0, 1.0, state.steps)])]
    return data_options


def _fitting_step(
    record: Any, shapes: Mapping[str, tuple[int, ...]], state: State, path: StrPath
) -> Step:
    own, problems = state.step, list[str]()
    for repairs in readings(own.task.options.gradients.repairs, record):
        try:
            task = _with_parameters(record["parameters"], own.task.with_repairs(repairs))
            if problems and {*task.parameters} != {*record["parameters"]}:
                continue
            step = own if task is own.task else own.of(task)
        except OrtgradError as error:
            problems.append(f"does not fit this trainer. {error}")
            continue
        best = _best(step, shapes).values()
        saved = {name: shape for name, shape in shapes.items() if name not in best}
        if not (problem := _misfit(record, saved, state.layout if step is own else Layout(step))):
            return step
        problems.append(problem)
    raise OrtgradError(f"The checkpoint {quoted(path)} {problems[0]}")


def _best(step: Step, names: Container[str]) -> dict[str, str]:
    return {n: key for n in step.task.state if (key := step.state_name(n, "best")) in names}


def _with_parameters(theirs: list[str], task: Task) -> Task:
    """Releases differ in what they take for a parameter, and in what `train` implies."""
    if not (differing := {*theirs} ^ {*task.parameters}):
        return task
    free = task.inferred | rotary_tables(task.model)
    if task.options.train is None and not task.options.freeze:
        free |= {n for n, x in task.model.weights.items() if x.is_float and n not in task.state}
    return task.with_parameters(theirs) if differing <= free else task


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


def _misfit(record: Any, shapes: Mapping[str, tuple[int, ...]], layout: Layout) -> str | None:
    step, task = layout.step, layout.step.task
    ours = {name: entry.shape for name, entry in layout.saved.items()}
    another = "is from another model: {}. Give the model and the options that it was made with."
    if strange := [name for name in record["parameters"] if name not in task.model.weights]:
        return another.format(f"this one has no {listing(strange, 'or')}")
    for name in task.state:
        if shapes.get(name, ours[name]) != ours[name]:
            return another.format(f"{quoted(name)} is {list(shapes[name])}, not {list(ours[name])}")
    if differing := sorted({*record["parameters"]} ^ {*task.parameters}):
        if {*differing}.isdisjoint([*task.parameters, *find_parameters(task.model)]):
            return (
                "also trains weights that are not taken for parameters. Add them to your train, or "
                f"else pass train={json.dumps(['*', *differing])} (a --train for each)."
            )
        return (
            f"trains other parameters, or another model: it and this trainer disagree on "
            f"{listing(differing)}. Give the train and freeze that it was made with."
        )
    if record["optimizer"] != _optimizer(step):
        return (
            f"was made with the optimizer {quoted(record['optimizer'])}, not "
            f"{quoted(_optimizer(step))}. Give that one, or export its weights and start anew."
        )
    optional = {task.unique(LossScale.NAME), task.unique(LossScale.COUNT_NAME)}  # any precision
    if differing := sorted((shapes.keys() ^ ours.keys()) - optional):
        return (
            f"has another state: it and this trainer disagree on {listing(differing)}. Give the "
            "optimizer settings, batch_norm, accumulate and ema that it was made with."
        )
    own = fingerprint(task.model, task.state)
    difference = own.difference(stored_fingerprint(record))
    return difference and another.format(difference)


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
