"""Reading a state's weights, with the model as it was in the run that the state comes from."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.artifacts.checkpoint_file import (
    HELD,
    is_checkpoint,
    stored_data_options,
    stored_fingerprint,
    verified_records,
)
from ortgrad.artifacts.ort_training import checkpoint as on_device
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.read import ModelLike
from ortgrad.migrations import UNRECORDED_REPAIRS, Record, upgraded
from ortgrad.model.edits import EditedModel
from ortgrad.model.fingerprint import fingerprint
from ortgrad.model.parameters import find_parameters
from ortgrad.model.repairs import BY_EVIDENCE, Repairs, recorded
from ortgrad.settings import Settings, with_options
from ortgrad.settings.stored import changed
from ortgrad.step.options import TaskOptions
from ortgrad.step.task import Task
from ortgrad.step.transition import AVERAGE
from ortgrad.tensor_files import open_tensors, shapes_in

logger = logging.getLogger("ortgrad")

_NEED_FILES = "tokenizer", "preprocessor", "chat_template", "decoder_start"
_MODEL_KEY = "ortgrad.model"
_JSON_KEYS = {"attributes": "ortgrad.attributes", "repairs": "ortgrad.repairs"}
_REMEDY = "Give the model, and the head, LoRA, tying and seed, that it was trained with."


@dataclass(frozen=True)
class _StateFile:
    label: str
    records: Sequence[Record]  # none if another tool has saved it
    shapes: Mapping[str, Sequence[int]]
    read: Callable[[str], Array]


def state_metadata(task: Task) -> dict[str, str]:
    """What a converted step's state records of its model."""
    record = asdict(fingerprint(task.model, task.state)) | task.repairs.as_record()
    return {_MODEL_KEY: record["model"]} | {k: json.dumps(record[n]) for n, k in _JSON_KEYS.items()}


def load_trained(
    model: ModelLike, options: TaskOptions, path: StrPath
) -> tuple[EditedModel, dict[str, Array], Settings]:
    """The model, its trained weights, and the settings that it was trained with."""
    default = options.load(model)
    with _opened(path) as state:
        unknown = _unknown(default.graph, state)
        older = options.load_per_node(model) if unknown else None
        if older and len(_unknown(older[1].graph, state)) < len(unknown):
            options, default = older
        edited = _as_trained(default, model, options, state)
        weights = _weights_of(graph := edited.graph, state)
    if not state.records:
        return edited, weights, edited.settings
    if difference := fingerprint(graph, weights).difference(stored_fingerprint(state.records[0])):
        raise OrtgradError(f"{state.label} is from another model: {difference}. {_REMEDY}")
    return edited, weights, _settings_of(edited, state.records[0])


def _settings_of(model: EditedModel, record: Record) -> Settings:
    """The options name the files to copy. A record's own settings also do without those."""
    options, stored = stored_data_options(record, model.graph), record.get("settings")
    try:
        settings = with_options(model.settings, options)
    except OrtgradError as error:
        settings = with_options(model.settings, options | dict.fromkeys(_NEED_FILES))
        if stored is None:
            logger.warning("The export lacks settings that the run had. %s", error)
    return changed(settings, stored or {})


@contextmanager
def _opened(path: StrPath) -> Iterator[_StateFile]:
    if on_device.is_checkpoint(path):
        arrays = on_device.Checkpoint.load(path).weights
        shapes = {name: array.shape for name, array in arrays.items()}
        yield _StateFile(quoted(path), [], shapes, arrays.__getitem__)
        return
    with open_tensors(path) as file:
        metadata, records = file.metadata() or {}, []
        if is_checkpoint(file):
            records = verified_records(file, path)
        elif _MODEL_KEY in metadata:
            record = {n: json.loads(metadata[k]) for n, k in _JSON_KEYS.items() if k in metadata}
            records = upgraded({"model": metadata[_MODEL_KEY], **record})
        yield _StateFile(quoted(path), records, shapes_in(file), file.get_tensor)


def _as_trained(
    default: EditedModel, model: ModelLike, options: TaskOptions, state: _StateFile
) -> EditedModel:
    """Where no record says how weights were tied and untied, the names of the tensors tell."""
    given, stored = options.gradients.repairs, [recorded(record) for record in state.records]
    if not stored:
        unrepaired, *others = (Repairs(**each) for each in UNRECORDED_REPAIRS)
        stored = [unrepaired, BY_EVIDENCE, *others]
    if not (default.tied or default.parted or stored[0].tie or stored[0].untie):
        return default

    choices, candidates = [given.following(Repairs(x.tie, x.untie)) for x in stored], []
    for repairs in (each for i, each in enumerate(choices) if each not in choices[:i]):
        with suppress(OrtgradError):  # there may be nothing to tie
            is_default = repairs == given
            candidates.append(default if is_default else options.with_repairs(repairs).load(model))
    fitting = [x for x in candidates if not _unknown(x.graph, state)]
    whole = [x for x in fitting if state.shapes.keys() >= {*find_parameters(x.graph)}]
    if not (state.records or whole or any(_unknown(x.graph, state) for x in candidates[:2])):
        _refuse_doubt(
            state, default, fitting[0].graph.weights.keys() ^ default.graph.weights.keys()
        )
    return (whole or fitting or [default])[0]


def _unknown(graph: Graph, state: _StateFile) -> list[str]:
    """The tensors that are no weight of the graph, no weight's optimizer state, and no scalar."""
    known = graph.weights.keys()
    shapes = {name: x for name, x in state.shapes.items() if not name.startswith(HELD)}
    return [n for n, shape in shapes.items() if shape and not {n, n.rpartition(".")[0]} & known]


def _refuse_doubt(state: _StateFile, model: EditedModel, differing: Set[str]) -> None:
    """A state with a weight but not its copies may have trained them with it, or frozen them."""
    originals = {copy.name: copy.original for copy in model.tied} | model.parted
    for name in (n for copy, n in originals.items() if copy in differing and n in state.shapes):
        raise OrtgradError(
            f"{state.label} has lost its metadata, and does not tell whether {quoted(name)} "
            "stood for its copies too. Say how it was trained: tie=True or False (--tie, "
            "--no-tie), and likewise untie."
        )


def _weights_of(graph: Graph, state: _StateFile) -> dict[str, Array]:
    """A moving average takes the place of its weight."""
    known, label, stored = graph.weights, state.label, state.shapes
    averages = {n: key for n in known if (key := f"{n}.{AVERAGE}") in stored and key not in known}
    weights = {name: state.read(averages.get(name, name)) for name in stored if name in known}
    if (unknown := _unknown(graph, state)) or not weights:
        missing = listing(unknown or stored, "or")
        raise OrtgradError(f"{label} is from another model: this one has no {missing}. {_REMEDY}")
    for name, array in weights.items():
        if array.shape != known[name].shape or array.dtype.kind != "f":
            raise OrtgradError(
                f"{label} holds {quoted(name)} as {array.dtype}{list(array.shape)}, but in the "
                f"model it is {known[name].spec}. {_REMEDY}"
            )
        if np.isnan(array).any():
            raise OrtgradError(f"{label} holds NaN in {quoted(name)}. Use an earlier state.")
    return weights
