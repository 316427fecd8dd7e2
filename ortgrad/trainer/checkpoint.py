"""All of a trainer's state in one file. docs/file-formats.md describes it."""

import hashlib
import json
import zlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from gradient_builders.core import Array, DataType
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import DataOptions
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.surgery import all_nodes
from ortgrad.tensor_files import as_json, open_tensors, write_tensors
from ortgrad.trainer.progress import Progress, Report
from ortgrad.trainer.state import State
from ortgrad.training.precision import LossScale

VERSION = 1
_FORMAT = "ortgrad.checkpoint"


def save(path: StrPath, state: State, data_options: DataOptions) -> None:
    tensors = state.read(state.buffers, copy=False)
    tensors |= {_best_name(state, name): array for name, array in state.best.items()}
    record = {
        "model": fingerprint(state.step.task.model, state.step.task.state),
        "optimizer": _optimizer(state),
        "parameters": state.step.task.parameters,
        "steps": state.steps,
        "pending": state.pending,
        "random_seed": state.seed,
        "learning_rate": state.learning_rate,
        "progress": asdict(state.progress),
        "data": asdict(data_options),
    }
    text = as_json(record)
    checksum = _checksum(text, ((name, tensors[name]) for name in sorted(tensors)))
    metadata = {"format": _FORMAT, "version": str(VERSION), "trainer": text, "checksum": checksum}
    write_tensors(path, tensors, metadata, "checkpoint")


def load(path: StrPath, state: State) -> DataOptions:
    """Nothing changes unless the whole file is sound and fits."""
    with open_tensors(path, "checkpoint") as file:
        record = verified_record(file, path)
        names, buffers = set(file.keys()), state.buffers
        best = {n: key for n in state.step.task.state if (key := _best_name(state, n)) in names}
        shapes = {n: tuple(file.get_slice(n).get_shape()) for n in names - set(best.values())}
        if problem := _misfit(record, shapes, state):
            raise OrtgradError(f"The checkpoint {quoted(path)} {problem}")
        history = [Report(**report) for report in record["progress"]["history"]]
        progress = Progress(**record["progress"] | {"history": history})
        data_options = DataOptions(**record["data"])

        state.learning_rate = record["learning_rate"]
        for name, buffer in buffers.items():
            buffer.copy_from(
                file.get_tensor(name) if name in names else state.loss_scale_defaults[name]
            )
        state.best = {name: file.get_tensor(key) for name, key in best.items()}
    state.steps, state.pending = record["steps"], record["pending"]
    state.seed, state.progress = record["random_seed"], progress
    return data_options


def is_checkpoint(file: Any) -> bool:
    return bool((file.metadata() or {}).get("format") == _FORMAT)


def verified_record(file: Any, path: StrPath) -> Any:
    metadata = file.metadata()
    if not is_checkpoint(file):
        raise OrtgradError(
            f"{quoted(path)} holds tensors, but is no checkpoint of ortgrad's. Give a file that "
            "save_checkpoint or --checkpoint wrote."
        )
    if (version := metadata.get("version")) != str(VERSION):
        raise OrtgradError(
            f"The checkpoint {quoted(path)} has format version {quoted(version)}, and this ortgrad "
            f"reads version {VERSION}. It is from a newer release: upgrade ortgrad."
        )
    text = metadata.get("trainer", "")
    tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
    if _checksum(text, tensors) != metadata.get("checksum"):
        raise OrtgradError(
            f"The checkpoint {quoted(path)} is damaged: its checksum is wrong. Use another copy."
        )
    return json.loads(text)


def _misfit(record: Any, shapes: Mapping[str, tuple[int, ...]], state: State) -> str | None:
    task, ours = state.step.task, {n: b.shape for n, b in state.buffers.items()}
    another = "is from another model: {}. Give the model and the options that it was made with."
    if strange := [name for name in record["parameters"] if name not in task.model.weights]:
        return another.format(f"this one has no {listing(strange, 'or')}")
    for name in task.state:
        if shapes.get(name, ours[name]) != ours[name]:
            return another.format(f"{quoted(name)} is {list(shapes[name])}, not {list(ours[name])}")
    if differing := sorted({*record["parameters"]} ^ {*task.parameters}):
        return (
            f"trains other parameters, or another model: it and this trainer disagree on "
            f"{listing(differing)}. Give the train and freeze that it was made with."
        )
    if record["optimizer"] != _optimizer(state):
        return (
            f"was made with the optimizer {quoted(record['optimizer'])}, not "
            f"{quoted(_optimizer(state))}. Give that one, or export its weights and start anew."
        )
    optional = {task.unique(LossScale.NAME), task.unique(LossScale.COUNT_NAME)}  # any precision
    if differing := sorted((shapes.keys() ^ ours.keys()) - optional):
        return (
            f"has another state: it and this trainer disagree on {listing(differing)}. Give the "
            "optimizer settings, batch_norm and accumulate that it was made with."
        )
    if record["model"] != fingerprint(task.model, task.state):
        return another.format("its nodes or its frozen weights differ")
    return None


def _best_name(state: State, name: str) -> str:
    return state.step.state_name(name, "best")


def _optimizer(state: State) -> str:
    return "+".join(type(optimizer).__name__ for optimizer, _ in state.step.groups)


def fingerprint(model: Graph, trained: Container[str]) -> str:
    """Of the model's nodes, and of the weights that no state replaces."""
    assert model.source is not None
    digest = hashlib.sha256()
    for node in all_nodes(model.source):
        digest.update(f"{node.op_type}{[x and x.name for x in node.inputs]}".encode())
    for name, x in sorted(model.weights.items()):
        if name not in trained and x.data is not None and x.dtype != DataType.STRING:
            digest.update(f"{name}{zlib.crc32(x.data.tobytes())}".encode())
    return digest.hexdigest()


def _checksum(text: str, tensors: Iterable[tuple[str, Array]]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, array in tensors:
        checksum = zlib.crc32(f"{name}{array.dtype}{list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    return f"{checksum:08x}"
