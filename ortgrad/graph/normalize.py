"""Turning an ONNX model into a `Graph`: functions inlined, and every node in opset 21."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import nested, placeholder, topological
from gradient_builders.core.schemas import canonical_opsets
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.limits import check_constants
from ortgrad.graph.names import Namer, select
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.translate import Differentiate, Frame, ReadNode, Translator, declared_spec

InputShapes = Mapping[str, Sequence[int | str | None]]


def load(
    model: ModelLike,
    rules: RuleBook | None = None,
    input_shapes: InputShapes | None = None,
    differentiate: Differentiate | None = None,
) -> Graph:
    """Read and normalise `model`. A node for which `rules` has a user's rule stays one node.

    `differentiate` computes the model's own Gradient nodes.
    """
    return normalize(read(model), rules, input_shapes, differentiate)


def normalize(
    source: ir.Model,
    rules: RuleBook | None = None,
    input_shapes: InputShapes | None = None,
    differentiate: Differentiate | None = None,
    read_node: ReadNode | None = None,
) -> Graph:
    """`load` for a model that has been read. The graph keeps `source` itself."""
    given = _checked(input_shapes or {})
    declared = {x.name or "": x for x in source.graph.inputs if not x.is_initializer()}
    select(given, declared, "input of the model", globs_over=())
    inputs = {
        name: placeholder(declared_spec(x, given.get(name)), name) for name, x in declared.items()
    }

    rules = rules or RuleBook()
    translator = Translator(
        rules, source.functions, Namer(_value_names(source.graph)), differentiate, read_node
    )
    frame = Frame(canonical_opsets(source.opset_imports))
    results = translator.graph(source.graph, frame, *inputs.values())
    if rules.has_unresolved_names:
        operators = {node.operator for node in nested(topological(frame.values.values()))}
        if _resolve_names(rules, sorted(operators), dict.fromkeys(translator.node_names.values())):
            # Those nodes may have been lowered or inlined.
            return normalize(source, rules, input_shapes, differentiate, read_node)

    nodes = list(nested(topological(results)))
    check_constants(nodes)
    tensors = inputs | translator.weights
    for node in nodes:  # lowerings make weights of attributes
        tensors |= {
            x.name: x for x in node.inputs if x is not None and x.data is not None and x.name
        }
    for value in (y for node in source.graph for y in node.outputs):
        if value.name and (tensor := frame.values.get(value)) is not None:
            tensors[value.name] = tensor
    outputs = {
        y.name or "": tensor for y, tensor in zip(source.graph.outputs, results, strict=True)
    }
    node_origins = {name: node for (_, node), name in translator.node_names.items()}
    metadata = dict(source.metadata_props)
    return Graph(inputs, outputs, tensors, metadata, source, translator.origins, node_origins)


def _resolve_names(rules: RuleBook, operators: Collection[str], nodes: Collection[str]) -> bool:
    """Refuse rules that match nothing. Return whether globs gave rules to further nodes."""
    select(rules.operators, operators, "operator of the model", globs_over=())
    globs = [pattern for pattern in rules.node_names if pattern not in nodes]
    for pattern in globs:
        rules.expand_glob(pattern, select(pattern, nodes, "node of the model"))
    rules.has_unresolved_names = False
    return bool(globs)


def _checked(shapes: InputShapes) -> InputShapes:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(shape, tuple | list) and all(isinstance(n, Integral | str | None) for n in shape)
        for shape in shapes.values()
    ):
        raise OrtgradError('input_shapes gives each name a list of sizes: {"x": ["batch", 64]}.')
    return shapes


def _value_names(graph: ir.Graph) -> list[str]:
    values = [*graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)]
    return [value.name for value in values if value.name]
