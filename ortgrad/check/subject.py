"""The model and its gradient, loaded in the form in which differences are most exact."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import DataType, Node, Rewriter, Tensor, placeholder
from gradient_builders.core.node import site
from gradient_builders.errors import OrtgradError
from gradient_builders.lowerings.kinks import DECISIONS, as_choice
from ortgrad.autodiff.prepare import runnable
from ortgrad.autodiff.request import Request
from ortgrad.check.differences import Evaluate
from ortgrad.check.precision import promote
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.graph.write import to_ir
from ortgrad.runtime import Session

logger = logging.getLogger("ortgrad")


class CheckedModel:
    """`request.of` and `gradient.of`, in the widest type for which the runtime has kernels."""

    def __init__(
        self, request: Request, gradient: Request, session: Callable[..., Session]
    ) -> None:
        self._session, self._rules, self._inputs = session, request.rules, gradient.graph.inputs
        self._model, derived = computing(request, request.of), computing(gradient, gradient.of)
        for self.widened in (DataType.DOUBLE, DataType.FLOAT, None):
            try:
                self.forward, self.backward = self._load(self._model), self._load(derived)
                break
            except OrtgradError as error:
                if self.widened is None:
                    raise
                logger.debug("The check cannot run in %s. %s", self.widened, error)

    def typed(self, name: str, value: Any) -> Any:
        """A value for an input, in the type that it has here."""
        x = self._inputs[name]
        return np.asarray(value, (self.widened or x.dtype).numpy()) if x.is_float else value

    def near(self, point: Mapping[str, Any]) -> Evaluate:
        """The model around `point`, as a function of the inputs that differ from it.

        In float32, a step that rounding does not drown crosses some of a large network's kinks. So
        each ReLU and its like is held on the side that it has at `point`.
        """
        forward = self.forward
        if self.widened != DataType.DOUBLE:
            smooth, decisions = _with_decisions_as_inputs(self._model, self._rules)
            if decisions.outputs:
                forward, point = self._load(smooth), {**point, **self._load(decisions)(point)}
        return lambda moved: forward({**point, **moved})

    def _load(self, graph: Graph) -> Evaluate:
        model = promote(to_ir(graph), self.widened) if self.widened else to_ir(graph)
        return self._session(model, optimize=False).run


def computing(request: Request, names: list[str]) -> Graph:
    """The graph with these tensors as its outputs."""
    outputs = dict(zip(names, request.tensors(names), strict=True))
    graph = replace(request.graph, outputs=outputs, tensors={})
    return request.compiled(runnable(graph, request.rules))


def _with_decisions_as_inputs(graph: Graph, rules: RuleBook) -> tuple[Graph, Graph]:
    """That graph, and one that computes the decisions."""
    graph = graph.rewritten(Rewriter(visit=partial(_choice, rules), exact=True))
    new_name = Namer([*graph.inputs, *graph.outputs])
    deciding = (node for node in graph.nodes if node.operator in DECISIONS)
    decisions = {new_name("decision"): y for n in deciding for y in n.outputs if not y.is_float}
    inputs = {name: placeholder(y.spec, name) for name, y in decisions.items()}
    held = graph.rewritten(Rewriter({decisions[n]: x for n, x in inputs.items()}, exact=True))
    return replace(held, inputs={**graph.inputs, **inputs}), replace(graph, outputs=decisions)


def _choice(rules: RuleBook, node: Node, _original: Node) -> list[Tensor] | None:
    # A decision in a subgraph cannot be held, and a user's rule may settle ties its own way.
    return None if site().body is not None or rules.users_rule(node) else as_choice(node)
