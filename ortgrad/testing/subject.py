"""A model under test, and the ways to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradient_builders.core import Array
from ortgrad.arguments import pick
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.request import Request
from ortgrad.files import as_paths
from ortgrad.function.feeds import conformed
from ortgrad.function.function import Function
from ortgrad.function.passes import LazySession
from ortgrad.graph.read import ModelLike, read
from ortgrad.guard import protect
from ortgrad.runtime import Buffer, session_options
from ortgrad.testing.options import Setup
from ortgrad.testing.probe import Probe
from ortgrad.testing.summary import Kind
from ortgrad.testing.tolerance import jitter_of

Tensors = dict[str, Array]


class Subject:
    def __init__(self, model: ModelLike, setup: Setup) -> None:
        self.model, self.setup = read(model), setup
        protect(*as_paths(setup.custom_ops))
        self.options = pick(session_options, vars(setup))
        how = pick(GradientOptions, vars(setup), target=self.options.device.kind)
        self.request = Request.resolve(self.model, None, None, how, with_inputs=True)
        self.graph = self.request.graph
        self.jitter = jitter_of(
            x.dtype.numpy().name for x in self.graph.tensors.values() if x.is_float
        )

    def weights(self, also: Sequence[str] = ()) -> Tensors:
        """The parameters, and the weights among `also`, in the order of their first use."""
        wanted = {*self.request.parameters, *also}
        read = (x for node in self.graph.nodes for x in node.operands if x is not None)
        used = (x.name for x in (*read, *self.graph.outputs.values()))
        return {
            name: data.numpy()
            for name in dict.fromkeys(used)
            if name and name in wanted and (data := self.graph.tensors[name].data) is not None
        }

    def feeds(self, inputs: Mapping[str, Any]) -> Tensors:
        """The inputs, checked and in the model's own types."""
        return _arrays(conformed(inputs, self.graph.inputs))

    def outputs(self, inputs: Tensors) -> Tensors:
        """Those that are tensors, as users get them."""
        results = _arrays(self._plain(inputs))
        return {n: results[n] for n, y in self.graph.outputs.items() if y.spec.kind == "tensor"}

    def gradients(self, inputs: Tensors, seeds: Tensors, wrt: Sequence[str]) -> Tensors:
        """As users get them."""
        _, backward = Function(self.model, wrt, **vars(self.setup)).vjp(inputs)
        return {name: np.asarray(gradient) for name, gradient in backward(seeds).items()}

    @cached_property
    def _plain(self) -> LazySession:
        return LazySession.plain(self.request, self.options)


class Probed:
    """A `Probe` that is ready to run."""

    def __init__(self, subject: Subject, of: Sequence[str], wrt: Sequence[str]) -> None:
        self._probe = Probe(replace(subject.request, of=list(of), wrt=list(wrt)))
        self.places = self._probe.places
        self._session = LazySession(self._probe.graph, replace(subject.options, kernels="portable"))

    def __call__(self, values: Tensors, seeds: Tensors) -> dict[Kind, Tensors]:
        """`values` are the model's inputs and its `weights`."""
        probe = self._probe
        given = values | {probe.seeds[name]: seed for name, seed in seeds.items()}
        results = _arrays(self._session(given))
        return {
            kind: {name: results[output] for name, output in outputs.items()}
            for kind, outputs in probe.outputs.items()
        }


def _arrays(values: Mapping[str, Any]) -> Tensors:
    return {n: x.numpy(copy=False) if isinstance(x, Buffer) else x for n, x in values.items()}
