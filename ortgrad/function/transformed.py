"""A model under any stack of `vjp`, `jvp` and `vmap`, as function transforms ask for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from gradient_builders.core import Tensor, placeholder, topological
from gradient_builders.core.node import random_nodes
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.grad import enclosing, pull_back, push_forward
from ortgrad.autodiff.prepare import Scope, runnable
from ortgrad.autodiff.transforms import vectorized
from ortgrad.function.feeds import conformed
from ortgrad.function.passes import MAX_PATTERNS, LazySession
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.runtime import Buffer, SessionOptions

Positions = tuple[int, ...]


class Transformed:
    """A function from buffers to buffers, by position. A derivative repeats the forward pass.

    Derivatives are taken of one example's graph and mapped afterwards, whatever the order in which
    they are asked for, so that `stop` and the user's rules meet the tensors that they name.

    Attributes:
        inputs: Those of one example.
        mapped: For each leading axis of the outputs, outermost first, the inputs that have it.
    """

    def __init__(
        self, graph: Graph, scope: Scope, options: SessionOptions, mapped: Sequence[Positions] = ()
    ) -> None:
        self._graph, self._scope, self._options, self.mapped = graph, scope, options, mapped
        self.inputs = self._graph.inputs
        self._inputs = list(self.inputs.values())
        self._outputs = list(self._graph.outputs.values())
        self.vjp = lru_cache(MAX_PATTERNS)(self._vjp)
        self.jvp = lru_cache(MAX_PATTERNS)(self._jvp)
        self.vmap = lru_cache(MAX_PATTERNS)(self._vmap)

    def __call__(self, values: Sequence[object]) -> list[Buffer]:
        feeds = conformed(dict(zip(self.inputs, values, strict=True)), self._whole.inputs)
        return list(self._session(feeds).values())

    @cached_property
    def is_random(self) -> bool:
        return bool(random_nodes(self._graph.nodes))

    @cached_property
    def _session(self) -> LazySession:
        return LazySession(self._whole, self._options)

    @cached_property
    def _whole(self) -> Graph:
        graph, names = runnable(self._graph, self._scope.rules), list(self.inputs)
        for positions in reversed(self.mapped):
            graph = vectorized(graph, [names[i] for i in positions], keep_shared=False)
        return graph

    def _vmap(self, inputs: Positions) -> Transformed:
        return Transformed(self._graph, self._scope, self._options, (inputs, *self.mapped))

    def _vjp(self, of: Positions, wrt: Positions) -> Transformed:
        """From the inputs and the gradients of `of` to those of `wrt`, for each example."""
        ys = [self._outputs[i] for i in of]
        seeds = [placeholder(y.spec) for y in ys]
        with enclosing(self._scope):
            grads = pull_back(ys, seeds, [self._inputs[i] for i in wrt])
        return self._derived(seeds, grads, [range(len(of)) for _ in self.mapped])

    def _jvp(self, of: Positions, wrt: Positions) -> Transformed:
        """From the inputs and the tangents of `wrt` to those of `of`."""
        xs = [self._inputs[i] for i in wrt]
        tangents = [placeholder(x.spec) for x in xs]
        with enclosing(self._scope):
            found = push_forward([self._outputs[i] for i in of], xs, tangents)
        mapped = [[j for j, i in enumerate(wrt) if i in inputs] for inputs in self.mapped]
        return self._derived(tangents, found, mapped)

    def _derived(
        self, further: Sequence[Tensor], results: Sequence[Tensor], mapped: Sequence[Sequence[int]]
    ) -> Transformed:
        """`mapped` counts among the `further` inputs."""
        for node in random_nodes(topological(results)):
            raise OrtgradError(
                f"This derivative would have to draw the random numbers of {node} a second time. "
                "Make them an input of the model, or put it in inference mode."
            )
        graph, first = self._graph, len(self._inputs)
        new_name = Namer([*graph.inputs, *graph.tensors])
        inputs = {**graph.inputs, **{new_name("direction"): x for x in further}}
        outputs = {new_name("derivative"): y for y in results}
        pairs = zip(self.mapped, mapped, strict=True)
        graph = replace(graph, inputs=inputs, outputs=outputs, tensors={})
        positions = [(*old, *(first + j for j in new)) for old, new in pairs]
        return Transformed(graph, self._scope, self._options, positions)
