"""A graph that gives every inner tensor of a model, and every gradient that a node hands back.

It is differentiated and run node by node, with nothing fused, so it can locate a difference, but
not decide whether there is one as users run the model. Its weights are inputs, to be jittered.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.catalogue import Rule
from gradient_builders.core import Context, DataType, Node, Partial, Tensor, placeholder, zeros_like
from gradient_builders.core.partial import add_all
from gradient_builders.core.spec import QUANTIZED
from ortgrad.autodiff.prepare import runnable
from ortgrad.autodiff.request import Request, lifted
from ortgrad.autodiff.reverse import ReversePass, differentiate
from ortgrad.function.passes import LazySession
from ortgrad.graph.names import Namer, owner
from ortgrad.runtime import Buffer, SessionOptions
from ortgrad.testing.summary import NamedArrays, TensorKind


@dataclass(frozen=True)
class Place:
    """Where in the model an inner tensor is made."""

    node: str
    operator: str
    reads: Sequence[str]  # the inner tensors of the same pass, and the weights, that it is made of
    wrt: str | None = None  # in the backward pass: the tensor to whose gradient it is added


class NodeProbe:
    """With an empty `request.wrt`, it has only the forward pass.

    Attributes:
        places: Of the inner tensors, in the order of their pass.
    """

    def __init__(self, request: Request, options: SessionOptions) -> None:
        graph = request.graph
        assert graph.source is not None
        self._request = request
        self._nodes = {n: x for n, x in graph.node_origins.items() if x.graph is graph.source.graph}
        self._new_name = Namer(graph.tensors)
        self._seeds = {name: self._new_name(f"{name}_grad") for name in request.of}
        self.places: dict[TensorKind, dict[str, Place]] = {"forward": {}, "backward": {}}
        seeds = {new: placeholder(graph.tensors[y].spec, new) for y, new in self._seeds.items()}

        inner = self._forward()
        tensors: dict[TensorKind, Mapping[str, Tensor]] = {
            "output": {name: y for name, y in graph.outputs.items() if _is_watched(y)},
            "forward": inner,
        }
        if request.wrt:
            tensors["gradient"], tensors["backward"] = self._backward(list(seeds.values()), inner)
        self._outputs: dict[TensorKind, dict[str, str]] = {
            kind: {name: self._new_name(f"{kind}:{name}") for name in named}
            for kind, named in tensors.items()
        }
        outputs = {self._outputs[k][n]: y for k, named in tensors.items() for n, y in named.items()}
        whole = replace(graph, inputs={**graph.inputs, **seeds}, outputs=outputs)
        whole = lifted(replace(whole, tensors=graph.weights), [*request.parameters, *request.wrt])
        whole = runnable(replace(whole, tensors={}), request.rules)
        self._session = LazySession(whole, replace(options, kernels="portable"))

    def __call__(self, values: NamedArrays, seeds: NamedArrays) -> dict[TensorKind, NamedArrays]:
        """`values` are the model's inputs and weights, and `seeds` its output gradients."""
        given = values | {self._seeds[name]: seed for name, seed in seeds.items()}
        results = as_arrays(self._session(given))
        return {
            kind: {name: results[output] for name, output in outputs.items()}
            for kind, outputs in self._outputs.items()
        }

    def _forward(self) -> dict[str, Tensor]:
        graph, places = self._request.graph, self.places["forward"]
        live = {*graph.outputs.values(), *(x for node in graph.nodes for x in node.operands)}
        behind: dict[str, list[str]] = {}  # for a tensor that is not watched, what it is made of
        for name, node in self._nodes.items():
            direct = [] if node.op_type in traits.SHAPE_ONLY else _names(node.inputs)
            reads = list(dict.fromkeys(x for read in direct for x in behind.get(read, [read])))
            for output in _names(node.outputs):
                if (y := graph.tensors.get(output)) is not None and y in live and _is_watched(y):
                    places[output] = Place(name, node.op_type, reads)
                else:
                    behind[output] = reads
        return {name: graph.tensors[name] for name in places}

    def _backward(
        self, seeds: list[Tensor], inner: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The gradients of `wrt`, and what each node adds to the gradient of each of its inputs."""
        grads, handed = _differentiated(self._request, seeds, list(inner.values()))
        by_node: defaultdict[str | None, list[tuple[Tensor, Tensor | Partial]]] = defaultdict(list)
        for made_for, x, part in handed:
            by_node[owner(made_for.name, self._nodes)].append((x, part))

        tensors, parts = self._request.graph.tensors, {}
        added_to: defaultdict[str | None, list[str]] = defaultdict(list)
        for name, node in reversed(self._nodes.items()):
            outputs = [y for y in _names(node.outputs) if y in tensors]
            reads = [part for y in outputs for part in added_to[tensors[y].name]]
            # A node that has been decomposed also hands gradients to its own inner tensors.
            pairs = [
                (x, p) for x, p in by_node[name] if x.name in tensors and x.name not in outputs
            ]
            for wrt, x in {x.name: x for x, _ in pairs if _is_watched(x)}.items():
                key = f"{outputs[0]} -> {wrt}"
                parts[key] = add_all(x, [part for of, part in pairs if of.name == wrt])
                self.places["backward"][key] = Place(name, node.op_type, reads, wrt)
                added_to[wrt].append(key)
        return grads, parts


def as_arrays(values: Mapping[str, Any]) -> NamedArrays:
    return {n: x.numpy(copy=False) if isinstance(x, Buffer) else x for n, x in values.items()}


def _differentiated(
    request: Request, seeds: list[Tensor], inner: list[Tensor]
) -> tuple[dict[str, Tensor], list[tuple[Node, Tensor, Tensor | Partial]]]:
    """The gradients, and each result of each rule with its node and its input."""
    handed: list[tuple[Node, Tensor, Tensor | Partial]] = []

    class Tapped(ReversePass):
        def call(
            self, rule: Rule, ctx: Context, seeds: Sequence[Tensor | None]
        ) -> list[Tensor | Partial | None]:
            parts = super().call(rule, ctx, seeds)
            pairs = zip(ctx.node.operands, parts, strict=True)
            handed.extend((ctx.node, x, p) for x, p in pairs if x is not None and p is not None)
            return parts

    # No pattern bypasses a parameter. But only patterns take a gradient through quantization.
    unfused = [] if any(x.dtype in QUANTIZED for x in inner) else inner
    xs = request.tensors(request.wrt)
    scope = replace(request.scope, parameters=[*request.scope.parameters, *unfused])
    derivative = differentiate(request.tensors(request.of), seeds, xs, scope, pass_type=Tapped)
    found = zip(request.wrt, xs, derivative.grads, strict=True)
    return {name: zeros_like(x) if g is None else g for name, x, g in found}, handed


def _is_watched(y: Tensor) -> bool:
    """Numbers that an array can hold, and that are not arithmetic on shapes."""
    is_whole = y.dtype == DataType.BOOL or (y.dtype.is_integer() and y.dtype.bitwidth >= 8)
    return y.spec.kind == "tensor" and (y.is_float or (is_whole and y.spec.value is None))


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [value.name for value in values if value is not None and value.name]
