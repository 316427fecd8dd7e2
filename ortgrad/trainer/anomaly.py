"""Finding the node at which a step's numbers stop being finite.

The step runs again with a probe on every float tensor. The search then goes back from the loss or
the gradient that is at fault, so that an infinite mask, or a NaN that is masked, is not blamed.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from gradient_builders.core import DataType, Node, Tensor, emitting, op, topological
from gradient_builders.errors import quoted
from gradient_builders.formulas import widened
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import owner
from ortgrad.graph.traversal import reachable
from ortgrad.runtime import Session
from ortgrad.step.step import Step
from ortgrad.trainer.backend import Backend

_TESTS = {"a NaN": "IsNaN", "an infinity": "IsInf"}


class Probed:
    """A step's two passes, made to tell which of their tensors are not finite."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self._task, self._backend = step.task, backend
        self._inputs, self._loss = step.backward.inputs, step.backward.loss
        self._gradients = [*step.dense.values(), *(rows.values for rows in step.sparse.values())]
        nodes = topological([self._loss, *self._gradients])
        tensors = [self._loss, *self._gradients, *(x for node in nodes for x in node.operands)]
        floats = (x for x in tensors if x is not None and x.is_float and x.spec.kind == "tensor")
        self._probes = {
            (x, fault): self._task.unique(f"probe_{position}_{test}")
            for position, x in enumerate(dict.fromkeys(floats))
            for fault, test in _TESTS.items()
        }

    def cause(self, feeds: Mapping[str, Any]) -> str | None:
        """A sentence that names it, or None if the loss and all gradients are finite."""
        counts = self._session.run({name: feeds[name] for name in self._session.inputs})
        found = {probe for probe, name in self._probes.items() if counts[name]}
        for ends in ([self._loss], self._gradients):
            for fault in _TESTS:
                if (origin := _origin(ends, fault, found)) is None:
                    continue
                text = self._blamed(origin, fault)
                if (infinite := _origin(_operands(origin), "an infinity", found)) is not None:
                    text += f", after {self._blamed(infinite, 'an infinity')}"
                return f"{text[0].upper()}{text[1:]}."
        return None

    @cached_property
    def _session(self) -> Session:
        with emitting(name="probe", internal=True):
            counts = {
                name: getattr(op, _TESTS[fault])(widened(x)).cast(DataType.FLOAT).sum()
                for (x, fault), name in self._probes.items()
            }
        graph = Graph(self._inputs, counts)
        return self._backend.session(graph, half=self._task.half, portable=True, optimize=False)

    def _blamed(self, x: Tensor, fault: str) -> str:
        if x.node is None:
            if x.name in self._task.batch_inputs:
                return f"the batch's {quoted(x.name)} holds {fault}"
            return (
                f"the weight {quoted(x.name)} holds {fault}"
                if x.name
                else f"a constant holds {fault}"
            )
        # A node is named after the one that it was made for, which is the model's or the loss's.
        forward = topological([self._loss])
        node: Node = x.node
        for known in (self._task.model.nodes, forward):
            by_name = {candidate.name: candidate for candidate in known}
            if name := owner(x.node.name, by_name):
                node = by_name[name]
                break
        return f"the {'forward' if x.node in forward else 'backward'} pass of {node} made {fault}"


def _operands(x: Tensor) -> list[Tensor]:
    return [y for y in x.node.operands if y is not None] if x.node else []


def _origin(ends: Iterable[Tensor], fault: str, found: set[tuple[Tensor, str]]) -> Tensor | None:
    """The earliest tensor from which the fault has come down to `ends`."""

    def carriers(tensors: Iterable[Tensor]) -> list[Tensor]:
        """Sequences have no probes, so what went into them stands in for them."""
        sources = reachable(tensors, lambda x: _operands(x) if x.spec.kind != "tensor" else ())
        return [x for x in sources if (x, fault) in found]

    def before(x: Tensor) -> list[Tensor]:
        return carriers(_operands(x))

    origins = (x for x in reachable(carriers(ends), before) if not before(x))
    return min(origins, key=lambda x: x.node.serial if x.node else -1, default=None)
