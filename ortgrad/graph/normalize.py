"""Turning an ONNX model into a `Graph`: functions inlined, and every node in opset 21."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import onnx_ir as ir

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import (
    DataType,
    Node,
    Rewriter,
    Spec,
    Tensor,
    constant,
    control,
    dims,
    nested,
    op,
    placeholder,
    schemas,
    topological,
    weight,
)
from gradient_builders.core.node import now
from gradient_builders.core.ops import emit
from gradient_builders.core.registry import canonical_domain
from gradient_builders.core.spec import FLOATS
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph import dialect
from ortgrad.graph.definitions import schema_function
from ortgrad.graph.dialect import Outputs
from ortgrad.graph.graph import Graph, Origin
from ortgrad.graph.limits import check_constants
from ortgrad.graph.names import Namer, select
from ortgrad.graph.ranks import declared_rank, with_implied_ranks, with_pinned_axes
from ortgrad.graph.read import ModelLike, read
from ortgrad.graph.validate import damaged, making_sense_of
from ortgrad.graph.write import LITERAL_PREFIX

InputShapes = Mapping[str, Sequence[int | str | None]]


def load(
    model: ModelLike, rules: RuleBook | None = None, input_shapes: InputShapes | None = None
) -> Graph:
    """Read and normalise `model`. A node for which `rules` has a user's rule stays one node."""
    return normalize(read(model), rules, input_shapes)


def normalize(
    source: ir.Model, rules: RuleBook | None = None, input_shapes: InputShapes | None = None
) -> Graph:
    """`load` for a model that has been read. The graph keeps `source` itself."""
    given = _checked(input_shapes or {})
    declared = {x.name or "": x for x in source.graph.inputs if not x.is_initializer()}
    select(given, declared, "input of the model", globs_over=())
    inputs = {name: placeholder(_spec(x, given.get(name)), name) for name, x in declared.items()}

    rules = rules or RuleBook()
    reader = _Reader(rules, source.functions, Namer(_value_names(source.graph)))
    frame = _Frame(_opsets(source.opset_imports))
    results = reader.graph(source.graph, frame, *inputs.values())
    if rules.has_unresolved_names:
        operators = {node.operator for node in nested(topological(frame.values.values()))}
        if _resolve_names(rules, sorted(operators), dict.fromkeys(reader.node_names.values())):
            return normalize(source, rules, input_shapes)  # they may have been lowered or inlined

    nodes = list(nested(topological(results)))
    check_constants(nodes)
    tensors = inputs | reader.weights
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
    return Graph(inputs, outputs, tensors, dict(source.metadata_props), source, reader.origins)


def _resolve_names(rules: RuleBook, operators: Collection[str], nodes: Collection[str]) -> bool:
    """Refuse rules that match nothing. Return whether globs gave rules to further nodes."""
    select(rules.operators, operators, "operator of the model", globs_over=())
    globs = [pattern for pattern in rules.node_names if pattern not in nodes]
    for pattern in globs:
        rules.expand_glob(pattern, select(pattern, nodes, "node of the model"))
    rules.has_unresolved_names = False
    return bool(globs)


def settler(since: int) -> Rewriter:
    """Brings the nodes made after `since`, in whichever opset, into the dialect."""
    settle = partial(dialect.settled, rules=RuleBook(), expand=expand_schema_function)
    return Rewriter(visit=lambda node, _: settle(node), exact=True, since=since)


def expand_schema_function(node: Node) -> Outputs | None:
    """The outputs of `node` by the definition that ONNX gives its operator, if there is one."""
    return _Reader(RuleBook(), {}, Namer()).expand(node)


@dataclass(frozen=True)
class _Frame:
    """The main graph, or one call of a function."""

    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the call's attributes
    has_weights: bool = True  # otherwise its constants are literals
    values: dict[ir.Value, Tensor | None] = field(default_factory=dict)


@dataclass
class _Reader:
    rules: RuleBook
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    weight_name: Namer
    node_name: Namer = field(default_factory=Namer)
    weights: dict[str, Tensor] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    # A loop's body is traced more than once, and must find the same weights and names each time.
    _stored: dict[Origin, Tensor] = field(default_factory=dict)
    node_names: dict[tuple[str, ir.Node], str] = field(default_factory=dict)

    def graph(self, graph: ir.Graph, frame: _Frame, *inputs: Tensor | None) -> list[Tensor]:
        formals = [x for x in graph.inputs if not x.is_initializer()]
        frame.values.update(dict.fromkeys(formals) | dict(zip(formals, inputs, strict=False)))
        for x, given in zip(formals, inputs, strict=False):
            # A Loop hands its body the index and the condition as vectors, if it asks for those.
            if given is not None and given.spec.shape == () and x.shape == [1]:
                frame.values[x] = given.unsqueeze(0)
        for x in graph.initializers.values():
            assert x.const_value is not None
            frame.values[x] = self._stored_tensor(x, x, x.const_value, frame)
        for node in graph:
            with making_sense_of(node.op_type, node.name):
                frame.values.update(zip(node.outputs, self._node(node, frame), strict=False))
        return [self._lookup(y, frame) for y in graph.outputs]  # type: ignore[misc]

    def _lookup(self, value: ir.Value, frame: _Frame) -> Tensor | None:
        if value not in frame.values:
            raise damaged(f"The model reads {quoted(value.name)}, which nothing in it makes")
        return frame.values[value]

    def _stored_tensor(
        self, value: ir.Value, origin: Origin, data: ir.TensorProtocol, frame: _Frame
    ) -> Tensor:
        name = value.name or ""
        if not frame.has_weights or name.startswith(LITERAL_PREFIX):
            return constant(data.numpy())
        if origin not in self._stored:
            if name in self.weights or frame.prefix:
                name = self.weight_name(frame.prefix + name)
            self._stored[origin] = self.weights[name] = weight(name, data)
            self.origins[name] = origin
        return self._stored[origin]

    def _node(self, source: ir.Node, frame: _Frame) -> Outputs:
        domain, op_type = canonical_domain(source.domain), source.op_type
        attrs = _attributes(source, frame)
        if (domain, op_type) == ("", "Constant"):
            return [self._constant(source, attrs, frame)]
        if (frame.prefix, source) not in self.node_names:
            self.node_names[frame.prefix, source] = self.node_name(
                frame.prefix + (source.name or op_type)
            )
        name = self.node_names[frame.prefix, source]
        inputs = [None if x is None else self._lookup(x, frame) for x in source.inputs]
        identity: dict[str, Any] = {
            "domain": domain,
            "name": name,
            "version": frame.opsets.get(domain, 1),
        }
        start = now()

        if function := self.functions.get(source.op_identifier()):
            outputs = self._call(function, inputs, attrs, frame, identity)
        elif graphs := {key: value for key, value in attrs.items() if isinstance(value, ir.Graph)}:
            bodies: Any = {key: partial(self.graph, graph, frame) for key, graph in graphs.items()}
            outputs = control.with_bodies(op_type, inputs, attrs, bodies, **identity).outputs
        else:
            if not domain:
                inputs = with_implied_ranks(op_type, inputs, attrs)
                if op_type == "Squeeze" and len(inputs) == 1 and identity["version"] >= 13:
                    inputs = with_pinned_axes(source, inputs)
            outputs = emit(op_type, inputs, attrs, len(source.outputs), **identity).outputs
        if not function and outputs and (y := outputs[0]) is not None and (node := y.node):
            _adopt(source, outputs, start, frame)
            if domain:
                self.origins |= {f"{name}.{key}": (source, key) for key in attrs}
            for value, result in zip(source.outputs, node.outputs, strict=False):
                if value.name and not value.uses() and not value.is_graph_output():
                    result.name = None  # so that a lowering need not compute it
            outputs = dialect.settled(node, self.rules, self.expand) or outputs
        _adopt(source, outputs, start, frame)
        return outputs

    def _constant(self, source: ir.Node, attrs: Mapping[str, Any], frame: _Frame) -> Tensor:
        ((key, value),) = attrs.items()
        if key != "value":
            value = ir.Tensor(np.asarray(value, np.float32 if "float" in key else None))
        if value.dtype not in FLOATS or source.attributes[key].is_ref():
            return constant(value.numpy())
        return self._stored_tensor(source.outputs[0], (source, key), value, frame)

    def _call(
        self,
        function: ir.Function,
        inputs: list[Tensor | None],
        attrs: Mapping[str, Any],
        frame: _Frame,
        identity: dict[str, Any],
    ) -> Outputs:
        defaults = {
            a.name: schemas.attribute_value(a)
            for a in function.attributes.values()
            if a.value is not None
        }
        opsets = {**frame.opsets, **_opsets(function.opset_imports)}
        inner = _Frame(opsets, f"{identity['name']}/", {**defaults, **attrs}, frame.has_weights)
        if not self.rules.users_rule_for(identity["domain"], function.name, identity["name"]):
            start = now()
            results = self.graph(function.graph, inner, *inputs)
            is_own = len(results) == 1 and results[0].node and results[0].node.serial > start
            return results if is_own else [op.Identity(y) for y in results]

        def definition(*present: Tensor) -> list[Tensor]:
            formals = iter(present)
            arguments = [None if x is None else next(formals) for x in inputs]
            return self.graph(function.graph, replace(inner, has_weights=False), *arguments)

        return control.call(function.name, inputs, inner.arguments, definition, **identity).outputs

    def expand(self, node: Node) -> Outputs | None:
        function = schema_function(node)
        if function is None:
            return None
        arguments = {**schemas.defaults(node.op_type, node.domain, node.version), **node.attrs}
        frame = _Frame(
            _opsets(function.opset_imports), f"{node.name}/", arguments, has_weights=False
        )
        return dialect.stand_in(node, lambda: self.graph(function.graph, frame, *node.inputs))


def _attributes(node: ir.Node, frame: _Frame) -> dict[str, Any]:
    found = {
        name: frame.arguments.get(a.ref_attr_name)
        if a.ref_attr_name
        else schemas.attribute_value(a)
        for name, a in node.attributes.items()
    }
    return {name: value for name, value in found.items() if value is not None}


def _adopt(source: ir.Node, outputs: Outputs, start: int, frame: _Frame) -> None:
    """Give new tensors their names, and what the file declares where inference found nothing."""
    for value, y in zip(source.outputs, outputs, strict=False):
        if y is None or y.node is None or y.node.serial < start:
            continue
        y.name = value.name and frame.prefix + value.name
        if y.node.schema is None and value.type is not None:
            declared = _spec(value)
            y.spec = replace(y.spec, dtype=declared.dtype, kind=declared.kind)
        # Exporters declare the sizes that they happened to trace, so only the rank is believed.
        if (
            not y.has_rank
            and y.spec.kind == "tensor"
            and (rank := declared_rank(value, y)) is not None
        ):
            y.spec = replace(y.spec, shape=dims.unknown(rank))


def _checked(shapes: InputShapes) -> InputShapes:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(shape, tuple | list) and all(isinstance(n, Integral | str | None) for n in shape)
        for shape in shapes.values()
    ):
        raise OrtgradError('input_shapes gives each name a list of sizes: {"x": ["batch", 64]}.')
    return shapes


def _spec(value: ir.Value, shape: Sequence[Any] | None = None) -> Spec:
    if shape is None and value.shape is not None:
        shape = [n if isinstance(n, int) else n.value for n in value.shape]
    sizes = None if shape is None else tuple(map(_dim, shape))
    if isinstance(value.type, ir.TensorType):
        return Spec(value.dtype or DataType.UNDEFINED, sizes)
    if isinstance(value.type, ir.SequenceType):
        return Spec(value.dtype or DataType.UNDEFINED, sizes, kind="sequence")
    return Spec(value.dtype or DataType.UNDEFINED, sizes, kind="other")


def _dim(size: int | str | None) -> dims.Dim:
    if size is None or isinstance(size, str):
        return dims.named(size)
    return int(size) if size >= 0 else dims.fresh()


def _opsets(imports: Mapping[str, int]) -> dict[str, int]:
    return {canonical_domain(domain): version for domain, version in imports.items()}


def _value_names(graph: ir.Graph) -> list[str]:
    values = [*graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)]
    return [value.name for value in values if value.name]
