"""A model under test, and the ways to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ortgrad.autodiff.prepare import runnable
from ortgrad.autodiff.request import Request
from ortgrad.files import as_paths
from ortgrad.function.feeds import conformed
from ortgrad.function.function import Function
from ortgrad.function.passes import LazySession
from ortgrad.graph.read import ModelLike
from ortgrad.guard import protect
from ortgrad.model.folder import read_model
from ortgrad.runtime import session_options
from ortgrad.testing.options import Setup
from ortgrad.testing.probe import NodeProbe, as_arrays
from ortgrad.testing.summary import NamedArrays
from ortgrad.testing.tolerance import jitter_of


class ModelUnderTest:
    def __init__(self, model: ModelLike, setup: Setup) -> None:
        self.model, self.setup = read_model(model), setup
        protect(*as_paths(setup.custom_ops))
        self.options = session_options(
            setup.device, None, setup.tf32, setup.threads, setup.custom_ops, setup.kernels
        )
        how = replace(setup, target=self.options.device.kind)
        self.request = Request.resolve(self.model, None, None, how, with_inputs=True)
        self.graph = self.request.graph
        self.jitter = jitter_of(
            x.dtype.numpy().name for x in self.graph.tensors.values() if x.is_float
        )

    def weights(self, also: Sequence[str] = ()) -> NamedArrays:
        """The parameters, and the weights among `also`, in the order of their first use."""
        wanted = {*self.request.parameters, *also}
        read = (x for node in self.graph.nodes for x in node.operands if x is not None)
        used = (x.name for x in (*read, *self.graph.outputs.values()))
        return {
            name: data.numpy()
            for name in dict.fromkeys(used)
            if name and name in wanted and (data := self.graph.tensors[name].data) is not None
        }

    def feeds(self, inputs: Mapping[str, Any]) -> NamedArrays:
        """The inputs, checked and in the model's own types."""
        return as_arrays(conformed(inputs, self.graph.inputs))

    def outputs(self, inputs: NamedArrays) -> NamedArrays:
        """Those that are tensors, as users get them."""
        results = as_arrays(self._plain(inputs))
        return {n: results[n] for n, y in self.graph.outputs.items() if y.spec.kind == "tensor"}

    def gradients(self, inputs: NamedArrays, seeds: NamedArrays, wrt: Sequence[str]) -> NamedArrays:
        """As users get them."""
        _, backward = Function(self.model, wrt, **self.setup.keywords()).vjp(inputs)
        return {name: np.asarray(gradient) for name, gradient in backward(seeds).items()}

    def probe(self, of: Sequence[str], wrt: Sequence[str]) -> NodeProbe:
        return NodeProbe(replace(self.request, of=list(of), wrt=list(wrt)), self.options)

    @cached_property
    def _plain(self) -> LazySession:
        return LazySession(runnable(self.graph, self.request.rules), self.options)
