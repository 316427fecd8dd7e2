"""A model's gradient as an ONNX model."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir

from gradient_builders.catalogue import Rules
from gradient_builders.core import DeviceKind, dims, ones_like, placeholder
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.activity import Activity
from ortgrad.autodiff.options import GradientOptions
from ortgrad.autodiff.request import Request, lifted
from ortgrad.compiler.schedule import schedule
from ortgrad.files import StrPath
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, Patterns
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.graph.save import save
from ortgrad.graph.serde import to_proto
from ortgrad.graph.write import to_ir
from ortgrad.guard import Guard, guarding, innermost
from ortgrad.model.padding import PADDING_KEY, PaddingIdx, with_padding
from ortgrad.model.parameters import PARAMETERS_KEY
from ortgrad.model.repairs import BatchNormMode

# Each order makes a graph some times larger.
MAX_ORDER = 8
MAX_NODES_TO_REPEAT = 100_000


@dataclass(frozen=True)
class GradientGraph:
    """The model's inputs and outputs, followed by seeds and gradients.

    Attributes:
        seeds: For each name in `of`, the input that takes its output gradient (cotangent).
        grads: For each name in `wrt`, its gradient output, or None if it is zero and left out.
    """

    seeds: dict[str, str]
    grads: dict[str, str | None]
    _graph: Graph = field(repr=False)
    _guard: Guard = field(default_factory=innermost, repr=False, compare=False)
    _request: Request | None = field(default=None, repr=False, compare=False)

    @property
    def skipped(self) -> dict[str, Any]:
        """The `nodes` with no backward pass, and the zero `gradients` left out, with their `bytes`.

        Only `gradient_graph` counts them. For any other transformation it is empty.
        """
        if (request := self._request) is None:
            return {}
        nodes, stop = request.graph.nodes, set(request.tensors(request.stop))
        ys, xs = request.tensors(request.of), request.tensors(request.wrt)
        needed = Activity(nodes, ys, xs, stop, request.rules).path
        possible = Activity(nodes, request.graph.outputs.values(), xs, (), request.rules).path
        left_out = [name for name, gradient in self.grads.items() if gradient is None]
        shapes = ((x, dims.static(x.spec.shape)) for x in request.tensors(left_out))
        size = sum(math.prod(s) * x.dtype.bitwidth // 8 for x, s in shapes if s is not None)
        return {"nodes": len(set(possible) - set(needed)), "gradients": left_out, "bytes": size}

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_proto(self.to_ir())

    @collector_paused()
    def to_ir(self) -> ir.Model:
        return to_ir(self._graph, schedule(self._graph.outputs.values()), shapes=True)

    def save(self, path: StrPath) -> None:
        """Write the model, with its weights in a second file if they are too large for one."""
        with guarding(self._guard):
            save(self.to_ir(), path)


@collector_paused()
@guarding()
def gradient_graph(
    model: ModelLike,
    of: Patterns | None = None,
    wrt: Patterns | None = None,
    *,
    materialize_grads: bool = True,
    seed_with_ones: bool = False,
    stop: Patterns = (),
    rules: Rules | None = None,
    node_rules: Rules | None = None,
    order: int = 1,
    weights_as_inputs: bool = False,
    input_shapes: InputShapes | None = None,
    padding_idx: PaddingIdx | None = None,
    tie: bool | Patterns | None = None,
    untie: bool | Patterns | None = None,
    detach: bool | None = None,
    batch_norm: BatchNormMode = "auto",
    target: DeviceKind = "cpu",
) -> GradientGraph:
    """Build the graph that computes the gradients of `of` with respect to `wrt`.

    Args:
        model: A path, bytes, `onnx.ModelProto`, `onnx_ir.Model` or `GradientGraph`. Never changed.
        of: Names or globs of float tensors. By default, every float output.
        wrt: Names or globs of inputs, weights or inner tensors. By default, the parameters.
        materialize_grads: Whether a gradient that is always zero is an output, or None.
        seed_with_ones: Differentiate the sum of `of`, and take no seeds.
        stop: Tensors that no gradient passes.
        rules: Gradient rules for this call, by operator.
        node_rules: Gradient rules for this call, by node name.
        order: How often to differentiate. Each time, `of` is the gradients of the time before.
        weights_as_inputs: Make the parameters, and any other weight in `wrt`, inputs of the graph.
        input_shapes: Shapes for inputs whose shape the model leaves out. A string names a size.
        padding_idx: For embedding tables, the row that gets no gradient. By default, as recorded.
        tie, untie: Join weights that the file stores twice, or part those that it merged. By
            default, as the source model had them.
        detach: With False, the gradient passes a `detach` that the file records.
        batch_norm: "update" normalises by the batch, and "frozen" by the running statistics. By
            default, as each layer did when it was exported.
        target: Where the graph will run. This only chooses between equivalent forms.
    """
    check_order(order)
    repairs = tie, untie, detach, batch_norm
    how = GradientOptions(*repairs, stop, rules, node_rules, input_shapes, padding_idx, target)
    request = first = Request.resolve(model, of, wrt, how)
    seeds: dict[str, str] = {}
    for remaining in reversed(range(order)):
        request, new_seeds, grads = extend(
            request, materialize_grads and not remaining, seed_with_ones
        )
        seeds |= new_seeds
        if remaining and (size := len(request.graph.nodes)) > MAX_NODES_TO_REPEAT:
            raise OrtgradError(
                f"The derivative of order {order - remaining} already has {size:,} nodes, and the "
                f"limit for going on is {MAX_NODES_TO_REPEAT:,}. Ask for a lower order."
            )
        if remaining and PADDING_KEY in request.graph.metadata:  # simplifying dropped the masks
            request = replace(request, graph=with_padding(request.graph))
    graph = request.graph
    if weights_as_inputs:
        graph = lifted(graph, [*request.parameters, *request.wrt])
    return replace(labelled(graph, request.parameters, seeds, grads), _request=first)


def extend(
    request: Request, materialize_grads: bool = True, seed_with_ones: bool = False
) -> tuple[Request, dict[str, str], dict[str, str | None]]:
    """The request for the next order, whose graph has the gradients; its new seeds and outputs."""
    graph, ys = request.graph, request.tensors(request.of)
    new_name = Namer(graph.tensors)
    seed_names = {} if seed_with_ones else {name: new_name(f"{name}_grad") for name in request.of}
    seeds = [
        ones_like(y) if seed_with_ones else placeholder(y.spec, seed_names[name])
        for name, y in zip(request.of, ys, strict=True)
    ]
    forward, gradients = request.gradients(seeds, materialize_grads)
    names = {name: new_name(f"{name}_grad") for name in gradients}
    outputs = {name: forward[y] for name, y in graph.outputs.items()}
    outputs |= {names[name]: gradient for name, gradient in gradients.items()}
    inputs = {**graph.inputs, **dict(zip(seed_names.values(), seeds, strict=False))}
    named = {name: forward[graph.tensors[name]] for name in (*request.wrt, *request.stop)}
    tensors = graph.weights | inputs | outputs | named
    graph = request.compiled(replace(graph, inputs=inputs, outputs=outputs, tensors=tensors))
    grads = {name: names.get(name) for name in request.wrt}
    return replace(request, graph=graph, of=list(names.values())), seed_names, grads


def labelled(
    graph: Graph, parameters: list[str], seeds: dict[str, str], grads: dict[str, str | None]
) -> GradientGraph:
    """A finished graph, whose metadata tells which of its inputs and outputs are which."""
    maps = {PARAMETERS_KEY: parameters, "ortgrad.seeds": seeds, "ortgrad.grads": grads}
    metadata = {**graph.metadata, **{key: json.dumps(value) for key, value in maps.items()}}
    return GradientGraph(seeds, grads, replace(graph, metadata=metadata))


def check_order(order: int) -> None:
    if not isinstance(order, int) or not 1 <= order <= MAX_ORDER:
        raise OrtgradError(f"The order must be a whole number from 1 to {MAX_ORDER}, not {order}.")
