"""Loading a model with its weights shared as they were in the run that a state comes from."""

import json
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts import checkpoint_file
from ortgrad.artifacts.ort_training import checkpoint as on_device
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.read import ModelLike
from ortgrad.model.edits import EditedModel
from ortgrad.model.parameters import find_parameters
from ortgrad.model.repairs import KEY, readings
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task
from ortgrad.tensor_files import open_tensors

_REPAIRS_KEY = f"ortgrad.{KEY}"

_Shapes = Mapping[str, Sequence[int]]


def repairs_metadata(task: Task) -> dict[str, str]:
    return {_REPAIRS_KEY: json.dumps(task.repairs.as_record()[KEY])}


def load_as_trained(model: ModelLike, options: TaskOptions, state: StrPath) -> EditedModel:
    default, given = options.load(model), options.gradients.repairs
    record, shapes = _contents(state)
    is_plain = not (default.tied or default.parted)
    if record and KEY in record:
        (repairs,) = readings(given, record)
        is_same = is_plain and not (repairs.tie or repairs.untie)
        return default if is_same else options.with_repairs(repairs).load(model)
    if is_plain:
        return default
    # Without a record, the names of the state's tensors must tell.
    candidates = []
    for repairs in readings(replace(given, batch_norm="as_written"), {}):
        with suppress(OrtgradError):  # there may be nothing to tie
            candidates.append(options.with_repairs(repairs).load(model))
    if record is None:
        candidates.insert(1, default)
    fitting = [x for x in candidates if _has_all(x.graph, shapes)]
    whole = [x for x in fitting if shapes.keys() >= {*find_parameters(x.graph)}]
    if record is None and not whole and all(_has_all(x.graph, shapes) for x in candidates[:2]):
        differing = fitting[0].graph.weights.keys() ^ default.graph.weights.keys()
        _refuse_doubt(state, shapes, default, differing)
    return (whole or fitting or [default])[0]


def _refuse_doubt(state: StrPath, shapes: _Shapes, done: EditedModel, differing: Set[str]) -> None:
    """A state with a weight but not its copies may have trained them with it, or frozen them."""
    originals = {copy.name: copy.original for copy in done.tied} | done.parted
    for name in (name for copy, name in originals.items() if copy in differing and name in shapes):
        raise OrtgradError(
            f"{quoted(state)} has lost its metadata, and does not tell whether {quoted(name)} "
            "stood for its copies too. Say how it was trained: tie=True or False (--tie, "
            "--no-tie), and likewise untie."
        )


def _contents(state: StrPath) -> tuple[Mapping[str, Any] | None, _Shapes]:
    """The record is None where another tool has saved the state."""
    if on_device.is_checkpoint(state):
        return None, {n: x.shape for n, x in on_device.Checkpoint.load(state).weights.items()}
    with open_tensors(state) as file:
        metadata = file.metadata() or {}
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        if checkpoint_file.is_checkpoint(file):
            return checkpoint_file.verified_record(file, state), shapes
        if _REPAIRS_KEY in metadata:
            return {KEY: json.loads(metadata[_REPAIRS_KEY])}, shapes
        return {} if "ortgrad.model" in metadata else None, shapes


def _has_all(graph: Graph, shapes: _Shapes) -> bool:
    """Whether each tensor is a weight of the graph, a weight's optimizer state, or a scalar."""
    known = graph.weights
    return all(not shape or {n, n.rpartition(".")[0]} & known.keys() for n, shape in shapes.items())
