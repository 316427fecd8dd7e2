"""Running a graph on each batch, as a CUDA graph where a replay gives what a run would."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Spec, Tensor, emitting, placeholder
from gradient_builders.core.node import is_repeatable, random_nodes
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.runtime import CPU, Binding, Buffer, Session, as_buffer, binding
from ortgrad.trainer.uploads import Staging

logger = logging.getLogger("ortgrad")

_MOST_CUDA_GRAPHS = 16  # each is kept for good

_Feed = tuple[Binding, dict[str, Buffer]]
"""A binding, and the buffers that a batch is copied into."""


class Program:
    """A graph that is tied to buffers, and takes its other inputs from each batch.

    `load` makes a session of a graph, and passes on the option `cuda_graph`. `hold` is as for
    `Session.bind`.

    Attributes:
        on_device: The inputs that come from a batch, and that the device reads.
    """

    def __init__(
        self,
        graph: Graph,
        load: Callable[..., Session],
        buffers: Mapping[str, Buffer],
        outputs: Mapping[str, Buffer | None],
        *,
        replay: bool = False,
        hold: Buffer | None = None,
    ) -> None:
        if (device := next(iter(buffers.values())).device).kind == "cuda":
            one = Namer([*graph.inputs, *graph.outputs, *buffers])("one")
            graph = _with_outputs_on_the_device(graph, one)
            buffers = {**buffers, one: Buffer.from_numpy(np.ones((), np.float32), device)}
        self._graph, self._load, self._outputs, self._hold = graph, load, outputs, hold
        self.session = session = _recording_session(graph, load) if replay else load(graph)
        self._tied = {name: buffers[name] for name in session.inputs if name in buffers}
        self._fed = [name for name in session.inputs if name not in buffers]
        self._on_host = {name for name in self._fed if session.reads_in_place(name, CPU)}
        self.on_device = [name for name in self._fed if name not in self._on_host]
        self._staging = {
            name: Staging(CPU if name in self._on_host else device) for name in self._fed
        }
        self._replays = session.cuda_graph
        self._replayed: dict[object, _Feed] = {}
        self._room = _MOST_CUDA_GRAPHS if binding.RECORDINGS_SURVIVE_OTHER_RUNS else 1

    def run(self, batch: Mapping[str, Any]) -> dict[str, Buffer]:
        """Returns the outputs that have no buffer. Copying a batch costs less than binding it."""
        values = [x if isinstance(x := batch[n], np.ndarray) else as_buffer(x) for n in self._fed]
        bound, staged = self._replay_for(values) if self._replays else self._plain
        for name, value in zip(self._fed, values, strict=True):
            buffer = staged.get(name)
            if buffer is None or buffer.shape != value.shape:
                buffer = staged[name] = self._stage(bound, name, value.shape)
            buffer.copy_from(value, wait=False)
        results = bound.run()
        if bound.obstacle:
            self._end_replay(bound.obstacle)
        return results

    def queue(self, batch: Mapping[str, Any]) -> None:
        """As `run`, on the session's stream. What `batch` has on the device is read in turn."""
        assert self.session.stream
        values = [x if isinstance(x := batch[n], np.ndarray) else as_buffer(x) for n in self._fed]
        bound, staged = self._replay_for(values) if self._replays else self._plain
        for name, value in zip(self._fed, values, strict=True):
            if name not in staged or staged[name].shape != value.shape:
                staged[name] = self._stage(bound, name, value.shape)
            if name in self._on_host:  # a run has read it by the time that it is queued
                staged[name].copy_from(value)
            else:
                self.session.stream.copy(staged[name], value)
        bound.queue()
        if bound.obstacle:
            self._end_replay(bound.obstacle)

    def _end_replay(self, obstacle: str) -> None:
        _warn(obstacle)
        self._replays, self._replayed = False, {}

    @cached_property
    def _plain(self) -> _Feed:
        """For the batches that are not replayed. It is made when the first of them comes."""
        session = self.session
        if self._replayed:
            logger.warning("Batches of any further shape or setting run without a CUDA graph.")
            if not binding.RECORDINGS_SURVIVE_OTHER_RUNS:
                session = self._load(self._graph)
        return session.bind(self._tied, self._outputs, replay=False), {}

    def _replay_for(self, values: Sequence[Any]) -> _Feed:
        """A CUDA graph holds addresses, sizes, and whatever the host has read."""
        key = tuple(
            (x.shape, as_buffer(x).numpy().tobytes() if name in self._on_host else None)
            for name, x in zip(self._fed, values, strict=True)
        )
        if key not in self._replayed and len(self._replayed) < self._room:
            self._replayed[key] = self.session.bind(self._tied, self._outputs, hold=self._hold), {}
        return self._replayed.get(key) or self._plain

    def _stage(self, bound: Binding, name: str, shape: Sequence[int]) -> Buffer:
        """Every run fills its inputs anew, so all bindings can share their memory."""
        dtype = self.session.inputs[name]
        assert dtype is not None
        bound.bind_inputs({name: (buffer := self._staging[name].buffer(shape, dtype))})
        return buffer


def _recording_session(graph: Graph, load: Callable[..., Session]) -> Session:
    """One that can record CUDA graphs if there is such a one, and otherwise a plain one."""
    if not (obstacle := next(filter(None, map(_obstacle, graph.nodes)), None)):
        try:
            return load(graph, cuda_graph=True)
        except OrtgradError as error:
            if "graph capture feature" not in str(error):  # the runtime's words for its refusal
                raise
    session = load(graph)
    _warn(obstacle or "some of its nodes run on the host")
    return session


def _warn(obstacle: str) -> None:
    logger.warning("The step runs without a CUDA graph, since %s.", obstacle)


def _obstacle(node: Node) -> str | None:
    if node.bodies:
        return f"the host runs the subgraph of {node}"
    if node.operator in binding.UPLOADING_TEMPORARIES:
        return f"a replay of {node} needs onnxruntime-gpu 1.32"
    if node.operator in traits.SIZED_BY_DATA:  # a capture lets the read of its count pass
        return f"the size that {node} gives depends on the data"
    # A kernel takes its seed as an argument, so a replay would draw the same numbers again.
    is_idle = node.op_type == "Dropout" and not random_nodes([node])
    return None if is_idle or is_repeatable(node) else f"{node} may differ from run to run"


def _with_outputs_on_the_device(graph: Graph, name: str) -> Graph:
    """Multiplies the outputs that depend on sizes alone by a new input, which must hold 1.

    Otherwise the host would make them, and copy them with a call that no CUDA graph records.
    """
    varying: set[Tensor | None] = set(graph.inputs.values())
    for node in graph.nodes:
        if node.operator not in traits.SHAPE_ONLY and not varying.isdisjoint(node.operands):
            varying.update(node.outputs)
    one = placeholder(Spec(DataType.FLOAT, ()), name)
    with emitting(name="outputs", internal=True):
        outputs = {
            n: y if y in varying else y * one.cast(y.dtype) for n, y in graph.outputs.items()
        }
    return replace(graph, inputs={**graph.inputs, name: one}, outputs=outputs)
