"""The dense gradients in buckets, which another thread may take while the backward pass goes on.

Every rank has the same buckets in the same order, whether or not its run can signal them. So
neither timing nor the choice of kernels changes what is summed with what.
"""

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, NamedTuple, TypeVar

from gradient_builders.core import DataType, Spec, Tensor, emitting
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.flatten import flatten
from ortgrad.graph.graph import Graph
from ortgrad.runtime import Buffer, Event, cudart
from ortgrad.step.layout import GRADIENTS
from ortgrad.step.step import GradientOutputs
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.state import State

BUCKET_ELEMENTS = 1 << 22
_SIGNAL, _DONE, _FAILED = b"\0", b".", b"!"  # what the pipe carries

_Result = TypeVar("_Result")


class Bucket(NamedTuple):
    """A range of the flat buffer of gradients, and the room that each parameter has in it."""

    start: int
    padded_sizes: Mapping[str, int]

    @property
    def size(self) -> int:
        return sum(self.padded_sizes.values())


Consumer = Callable[[float, float, Iterator[Bucket]], None]
"""Takes the loss, its weight, and the buckets as they become complete."""


@dataclass(frozen=True)
class _EventRecord:
    uses_cuda: ClassVar[bool] = True

    def addresses(self) -> list[int]:
        return [cudart.address_of("cudaEventRecord")]


class Buckets:
    """Sees to it that a consumer gets the loss, and then each bucket, as soon as it is complete.

    Attributes:
        order: The buckets, as the backward pass is expected to finish them.
        signals: Whether a run announces them. Otherwise the consumer starts when it has ended.
    """

    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self.order = state, _in_backward_order(state)
        # A recording runs several times, and would signal in each.
        self.signals = (
            len(self.order) > 1 and not backend.cuda_graph and backend.flattens(state.dense)
        )
        if not self.signals:
            return
        self._early_report = Buffer.zeros([2], state.dtype, state.device)
        on_cuda = state.device.kind == "cuda"
        self._events = [
            Event(state.device) if on_cuda else None for _ in range(len(self.order) + 1)
        ]
        self._reader, self._writer = os.pipe()
        for end in (self._reader, self._writer):
            weakref.finalize(self, os.close, end)
        self._thread = ThreadPoolExecutor(1, "ortgrad-reduce")

    def signalling(self, graph: Graph, names: GradientOutputs) -> tuple[Graph, dict[str, Buffer]]:
        """The graph with buckets in place of its dense gradients, and its new outputs' buffers.

        A bucket is a copy that no node reads, since the consumer overwrites it during the run.
        """
        state, found = self._state, dict(graph.outputs)
        parts = [([found[names.loss], found[names.weight]], [1, 1], self._early_report)]
        for bucket in self.order:
            gradients = [found.pop(names.dense[name]) for name in bucket.padded_sizes]
            place = state.dense.view([bucket.size], bucket.start)
            parts.append((gradients, [*bucket.padded_sizes.values()], place))
        buffers: dict[str, Buffer] = {}
        previous: Sequence[Tensor] = ()
        with emitting(name="buckets", internal=True):
            for i, (tensors, sizes, place) in enumerate(parts):
                flat, _ = flatten(tensors, sizes, after=previous)
                previous = self._signal(flat, self._events[i])
                name = state.step.task.unique(f"bucket {i}")
                found[name], buffers[name] = flat, place
        name = state.step.task.unique("last signal")
        found[name], buffers[name] = previous[0], Buffer.zeros([1], state.dtype, state.device)
        return replace(graph, outputs=found), buffers

    def overlap(self, passes: Callable[[], _Result], consume: Consumer) -> _Result:
        """Run the `passes`, and `consume` their results, on another thread if they signal.

        If the passes fail once `consume` has begun, it still gets every bucket, with any contents.
        """
        if not self.signals:
            result = passes()
            consume(*_loss_and_weight(self._state.report), iter(self.order))
            return result
        consuming = self._thread.submit(self._consume, consume)
        ending = _FAILED
        try:
            result, ending = passes(), _DONE
        finally:
            os.write(self._writer, ending)
            wait([consuming])
        consuming.result()
        return result

    def _consume(self, consume: Consumer) -> None:
        with closing(self._messages()) as messages:
            if (first := next(messages)) != _FAILED:
                report = self._early_report if first == _SIGNAL else self._state.report
                with self._state.device.current():
                    consume(*_loss_and_weight(report), self._arriving(messages))

    def _arriving(self, messages: Iterator[bytes]) -> Iterator[Bucket]:
        for bucket in self.order:
            next(messages, None)
            yield bucket

    def _messages(self) -> Generator[bytes, None, None]:
        """Each signal, once the device has come as far, and at last how the run has ended."""
        events, message = iter(self._events), _DONE
        try:
            while (message := os.read(self._reader, 1)) == _SIGNAL:
                if event := next(events):
                    event.wait()
                yield message
        finally:
            while message == _SIGNAL:  # leave the pipe empty
                message = os.read(self._reader, 1)
        yield message

    def _signal(self, complete: Tensor, event: Event | None) -> tuple[Tensor, ...]:
        helpers = _EventRecord() if event else None
        kernel = kernels.Kernel(kernels.source("signal.c"), "send_signal", helpers)
        arguments = {"pipe": self._writer, "event": event.handle if event else None}
        return kernels.launch(kernel, [complete], [Spec(DataType.FLOAT, (1,))], arguments)


def _loss_and_weight(report: Buffer) -> tuple[float, float]:
    loss, weight = report.view([2]).numpy().tolist()
    return loss, weight


def _in_backward_order(state: State) -> list[Bucket]:
    """A gradient is complete when the backward pass has reached its parameter's first use."""
    step, layout = state.step, state.layout
    starts = {name: layout.entries[step.gradient_name(name)].offset for name in step.dense}
    bounds = pairwise([*starts.values(), layout.sizes[GRADIENTS]])
    buckets: list[Bucket] = []
    sizes: dict[str, int] = {}
    for name, (start, end) in reversed([*zip(starts, bounds, strict=True)]):
        sizes = {name: end - start, **sizes}
        if sum(sizes.values()) >= BUCKET_ELEMENTS or name == next(iter(starts)):
            buckets.append(Bucket(start, sizes))
            sizes = {}
    nodes = [*enumerate(step.task.model.nodes)]
    first_use = {x: i for i, node in reversed(nodes) for x in node.operands}
    uses = {name: first_use.get(step.task.model.weights[name], 0) for name in starts}
    return sorted(buckets, key=lambda bucket: -min(uses[name] for name in bucket.padded_sizes))
