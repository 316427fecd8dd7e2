"""A model's gradient as an ONNX model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx
import onnx_ir as ir

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import (
    Rewriter,
    Target,
    Tensor,
    emitting,
    ones_like,
    placeholder,
    zeros_like,
)
from gradient_builders.errors import OrtgradError
from ortgrad.autodiff.simplify import simplifier
from ortgrad.autodiff.walk import differentiate
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer, Patterns, select
from ortgrad.graph.normalize import InputShapes, load
from ortgrad.graph.parameters import PARAMETERS_KEY, find_parameters
from ortgrad.graph.read import ModelLike
from ortgrad.graph.save import save
from ortgrad.graph.write import to_ir


@dataclass(frozen=True)
class GradientGraph:
    """The model's inputs and outputs, followed by seeds and gradients.

    Attributes:
        seeds: For each name in `of`, the input that takes its incoming gradient.
        grads: For each name in `wrt`, its gradient output, or None if it is zero and left out.
    """

    seeds: dict[str, str]
    grads: dict[str, str | None]
    _graph: Graph = field(repr=False)

    @cached_property
    def model(self) -> onnx.ModelProto:
        return ir.serde.serialize_model(self.to_ir())

    def to_ir(self) -> ir.Model:
        return to_ir(self._graph)

    def save(self, path: StrPath) -> None:
        """Write the model, with its weights in a second file if they are too large for one."""
        save(self.to_ir(), path)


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
    weights_as_inputs: bool = False,
    input_shapes: InputShapes | None = None,
    target: Target = "cpu",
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
        weights_as_inputs: Make the parameters, and any other weight in `wrt`, inputs of the graph.
        input_shapes: Shapes for inputs whose shape the model leaves out. A string names a size.
        target: Where the graph will run. This only chooses between equivalent forms.
    """
    book = RuleBook(rules, node_rules)
    with emitting(target=target):
        graph = load(model, book, input_shapes)
        parameters = find_parameters(graph)
        ys = float_outputs(graph) if of is None else float_tensors(graph, of)
        xs = float_tensors(graph, parameters if wrt is None else wrt)
        if not xs:
            raise OrtgradError("The model has no parameters. Name what to differentiate with wrt.")
        new_name = Namer(graph.tensors)
        seed_names = {} if seed_with_ones else {name: new_name(f"{name}_grad") for name in ys}
        seeds = [
            ones_like(y) if seed_with_ones else placeholder(y.spec, seed_names[name])
            for name, y in ys.items()
        ]
        derivative = differentiate(
            list(ys.values()),
            seeds,
            list(xs.values()),
            stop=float_tensors(graph, stop).values(),
            keep=graph.outputs.values(),
            rules=book,
        )

        outputs = {name: derivative.forward[y] for name, y in graph.outputs.items()}
        grads: dict[str, str | None] = dict.fromkeys(xs)
        for (name, x), gradient in zip(xs.items(), derivative.grads, strict=True):
            if gradient is not None or materialize_grads:
                grads[name] = output = new_name(f"{name}_grad")
                outputs[output] = (
                    zeros_like(derivative.forward[x]) if gradient is None else gradient
                )
        metadata = {PARAMETERS_KEY: parameters, "ortgrad.seeds": seed_names, "ortgrad.grads": grads}
        built = replace(
            graph,
            inputs={**graph.inputs, **dict(zip(seed_names.values(), seeds, strict=False))},
            outputs=outputs,
            tensors={},
            metadata={**graph.metadata, **{key: json.dumps(v) for key, v in metadata.items()}},
        )
        if weights_as_inputs:
            chosen = {*parameters, *xs}
            built = lifted(built, {n: x for n, x in graph.weights.items() if n in chosen})
        return GradientGraph(seed_names, grads, built.rewritten(simplifier(keep_named=True)))


def lifted(graph: Graph, weights: Mapping[str, Tensor]) -> Graph:
    """`graph` with `weights` as further inputs."""
    inputs = {name: placeholder(x.spec, name) for name, x in weights.items()}
    rewrite = Rewriter({weights[name]: x for name, x in inputs.items()}, exact=True)
    return replace(graph.rewritten(rewrite), inputs={**graph.inputs, **inputs})


def float_outputs(graph: Graph) -> dict[str, Tensor]:
    outputs = {name: y for name, y in graph.outputs.items() if _is_float_tensor(y)}
    if not outputs:
        raise OrtgradError("The model has no float output. Name an inner float tensor with of.")
    return outputs


def float_tensors(graph: Graph, patterns: Patterns) -> dict[str, Tensor]:
    floats = [name for name, x in graph.tensors.items() if _is_float_tensor(x)]
    names = select(patterns, graph.tensors, "float tensor of the model", globs_over=floats)
    for x in (graph.tensors[name] for name in names):
        if not _is_float_tensor(x):
            raise OrtgradError(
                f"{x.label} is {x.spec}, which has no gradient. Name a float tensor."
            )
    return {name: graph.tensors[name] for name in names}


def _is_float_tensor(x: Tensor) -> bool:
    return x.is_float and x.spec.kind == "tensor"
