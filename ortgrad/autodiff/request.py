"""What a caller asks to have differentiated, with every name resolved."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import Rewriter, Tensor, placeholder, zeros_like
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.prepare import Scope
from ortgrad.autodiff.reverse import ReversePass, differentiate
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.pipeline import compile
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns, select
from ortgrad.graph.read import ModelLike
from ortgrad.model.detach import with_detaches
from ortgrad.model.padding import with_padding
from ortgrad.model.parameters import find_parameters
from ortgrad.model.tie import Copy
from ortgrad.model.untie import merging_objection


@dataclass(frozen=True)
class Request:
    """`of`, `wrt` and `stop` are exact names in `graph.tensors`, so they survive its rewriting."""

    graph: Graph
    rules: RuleBook
    parameters: list[str]
    of: list[str]
    wrt: list[str]
    stop: list[str]
    tied: Sequence[Copy]  # the weights that were joined to their originals

    @staticmethod
    def resolve(
        model: ModelLike,
        of: Patterns | None,
        wrt: Patterns | None,
        options: GradientOptions,
        *,
        with_inputs: bool = False,
        statistics: bool = False,
    ) -> Request:
        """`wrt` is by default the parameters, and `with_inputs` the float inputs too."""
        loaded = options.load(model, statistics=statistics)
        graph = loaded.graph
        graph, detached = (graph, []) if options.detach is False else with_detaches(graph)
        graph = with_padding(graph, options.padding_idx)
        parameters = find_parameters(graph)
        if wrt is None:
            wrt = [*floats_among(graph.inputs if with_inputs else {}), *parameters]
        ys = floats_among(graph.outputs) if of is None else list(float_tensors(graph, of))
        if not ys:
            raise OrtgradError("There is no float output. Name an inner float tensor with of.")
        if not (xs := list(float_tensors(graph, wrt))):
            raise OrtgradError(
                "There is no parameter to differentiate by. Name an input or a weight with wrt."
            )
        assert graph.source is not None
        if options.untie is None and (objection := merging_objection(graph.source, xs)):
            raise OrtgradError(objection)
        stop = list(dict.fromkeys([*float_tensors(graph, options.stop), *detached]))
        return Request(graph, options.book, parameters, ys, xs, stop, loaded.tied)

    def tensors(self, names: Collection[str]) -> list[Tensor]:
        return [self.graph.tensors[name] for name in names]

    @property
    def scope(self) -> Scope:
        present = [name for name in self.parameters if name in self.graph.tensors]
        return Scope(self.rules, self.tensors(self.stop), self.tensors(present))

    def gradients(
        self, seeds: Sequence[Tensor], materialize: bool, pass_type: type[ReversePass] = ReversePass
    ) -> tuple[Mapping[Tensor, Tensor], dict[str, Tensor]]:
        """`Derivative.forward`, and the gradients of `wrt`. Only `materialize` keeps the zeros."""
        ys, xs, keep = self.tensors(self.of), self.tensors(self.wrt), self.graph.outputs.values()
        found = differentiate(ys, seeds, xs, self.scope, keep=keep, pass_type=pass_type)
        return found.forward, {
            name: zeros_like(found.forward[x]) if gradient is None else gradient
            for name, x, gradient in zip(self.wrt, xs, found.grads, strict=True)
            if gradient is not None or materialize
        }

    def compiled(self, graph: Graph) -> Graph:
        """`graph` for the target, in a form that can be written or differentiated again."""
        return compile(graph, CompileOptions(self.rules.target, keep_named=True)).graph

    def lifted(self, names: Collection[str]) -> Request:
        """The same request, of a graph in which the weights among `names` are inputs."""
        return replace(self, graph=lifted(self.graph, names))


def lifted(graph: Graph, names: Collection[str]) -> Graph:
    """`graph` with the weights among `names` as further inputs."""
    chosen = set(names)
    weights = {name: x for name, x in graph.weights.items() if name in chosen}
    inputs = {name: placeholder(x.spec, name) for name, x in weights.items()}
    rewrite = Rewriter({weights[name]: x for name, x in inputs.items()}, exact=True)
    return replace(graph.rewritten(rewrite), inputs={**graph.inputs, **inputs})


def floats_among(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name for name, x in tensors.items() if x.is_float and x.spec.kind == "tensor"]


def float_tensors(graph: Graph, patterns: Patterns) -> dict[str, Tensor]:
    floats = dict.fromkeys(floats_among(graph.tensors))
    names = select(patterns, graph.tensors, "float tensor of the model", globs_over=floats)
    for x in (graph.tensors[name] for name in names if name not in floats):
        raise OrtgradError(f"{x.label} is {x.spec}, which has no gradient. Name a float tensor.")
    return {name: graph.tensors[name] for name in names}
