"""Translating the nodes of an onnx-ir graph into symbolic ones, with functions inlined."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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
    emitting,
    op,
    schemas,
    weight,
)
from gradient_builders.core.node import now
from gradient_builders.core.ops import emit
from gradient_builders.core.schemas import canonical_domain, canonical_opsets
from gradient_builders.core.spec import FLOATS
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph import dialect
from ortgrad.graph.definitions import schema_function
from ortgrad.graph.dialect import Outputs
from ortgrad.graph.graph import Origin
from ortgrad.graph.names import Namer, listing
from ortgrad.graph.ranks import as_declared_scalar, with_implied_ranks, with_pinned_axes
from ortgrad.graph.validate import damaged, node_errors
from ortgrad.graph.write import LITERAL_PREFIX

Differentiate = Callable[[Tensor, Sequence[Tensor], RuleBook, Collection[Tensor]], list[Tensor]]
"""The gradients of the sum of a tensor by some others, given the rules and the model's weights."""

ReadNode = Callable[[Node, Callable[[Node], Outputs | None]], Outputs | None]
"""Given a file's node, and the function that lowers it, what stands for it. None keeps it."""

_GRADIENT = ("ai.onnx.preview.training", "Gradient")


def settler(since: int) -> Rewriter:
    """Brings the nodes made after `since`, in whichever opset, into the dialect."""
    canonical = partial(dialect.canonicalize, rules=RuleBook(), expand=expand_schema_function)
    return Rewriter(visit=lambda node, _: canonical(node), exact=True, since=since)


def expand_schema_function(node: Node) -> Outputs | None:
    """The outputs of `node` by the definition that ONNX gives its operator, if there is one."""
    return Translator(RuleBook(), {}, Namer()).expand(node)


@dataclass(frozen=True)
class Frame:
    """The main graph, or one call of a function."""

    opsets: Mapping[str, int]
    prefix: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the call's attributes
    has_weights: bool = True  # otherwise its constants are literals
    values: dict[ir.Value, Tensor | None] = field(default_factory=dict)


@dataclass
class Translator:
    """Gathers the weights and the names of nodes as it goes."""

    rules: RuleBook
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    weight_name: Namer
    differentiate: Differentiate | None = None  # without it, a Gradient node stays as it is
    read_node: ReadNode | None = None
    node_name: Namer = field(default_factory=Namer)
    weights: dict[str, Tensor] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    # A loop's body is traced more than once, and must find the same weights and names each time.
    _stored: dict[Origin, Tensor] = field(default_factory=dict)
    node_names: dict[tuple[str, ir.Node], str] = field(default_factory=dict)

    def graph(self, graph: ir.Graph, frame: Frame, *inputs: Tensor | None) -> list[Tensor]:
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
            with node_errors(node.op_type, node.name):
                frame.values.update(zip(node.outputs, self._node(node, frame), strict=False))
        return [self._lookup(y, frame) for y in graph.outputs]  # type: ignore[misc]

    def _lookup(self, value: ir.Value, frame: Frame) -> Tensor | None:
        if value not in frame.values:
            raise damaged(f"The model reads {quoted(value.name)}, which nothing in it makes")
        return frame.values[value]

    def _stored_tensor(
        self, value: ir.Value, origin: Origin, data: ir.TensorProtocol, frame: Frame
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

    def _node(self, source: ir.Node, frame: Frame) -> Outputs:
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
        elif (domain, op_type) == _GRADIENT and self.differentiate:
            with emitting(name=name, internal=True):
                outputs = self._gradient(self.differentiate, name, inputs, attrs, frame)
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
            lower = partial(dialect.canonicalize, rules=self.rules, expand=self.expand)
            outputs = (self.read_node(node, lower) if self.read_node else lower(node)) or outputs
        _adopt(source, outputs, start, frame)
        return list(map(as_declared_scalar, source.outputs, outputs))

    def _constant(self, source: ir.Node, attrs: Mapping[str, Any], frame: Frame) -> Tensor:
        ((key, value),) = attrs.items()
        if key != "value":
            dtype = np.float32 if "float" in key else np.int64 if "int" in key else None
            value = ir.Tensor(np.asarray(value, dtype))
        if value.dtype not in FLOATS or source.attributes[key].is_ref():
            return constant(value.numpy())
        return self._stored_tensor(source.outputs[0], (source, key), value, frame)

    def _call(
        self,
        function: ir.Function,
        inputs: list[Tensor | None],
        attrs: Mapping[str, Any],
        frame: Frame,
        identity: dict[str, Any],
    ) -> Outputs:
        defaults = {
            a.name: schemas.attribute_value(a)
            for a in function.attributes.values()
            if a.value is not None
        }
        opsets = {**frame.opsets, **canonical_opsets(function.opset_imports)}
        inner = Frame(opsets, f"{identity['name']}/", {**defaults, **attrs}, frame.has_weights)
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

    def _gradient(
        self,
        differentiate: Differentiate,
        name: str,
        inputs: list[Tensor | None],
        attrs: Mapping[str, Any],
        frame: Frame,
    ) -> Outputs:
        """ONNX's Gradient: that of `y` by `xs`, where `xs` and `zs` have the inputs' values."""
        known = {value.name: x for value, x in frame.values.items() if x is not None}
        variables = [*attrs["xs"], *attrs.get("zs", ())]
        if absent := [tensor for tensor in (*variables, attrs["y"]) if tensor not in known]:
            raise OrtgradError(
                f"The Gradient node {quoted(name)} names {listing(absent)}, which nothing before "
                "it makes. Check the name, or move the node to the end of the graph."
            )
        y, xs = known[attrs["y"]], [known[variable] for variable in variables]
        if xs != inputs:  # Each gets a tensor of its own, since one input may be given twice.
            values = [op.Identity(x) for x in inputs]
            (y,), xs = Rewriter(dict(zip(xs, values, strict=True)))([y]), values
        grads = differentiate(y, xs[: len(attrs["xs"])], self.rules, self.weights.values())
        return [op.Identity(gradient) for gradient in grads]

    def expand(self, node: Node) -> Outputs | None:
        function = schema_function(node)
        if function is None:
            return None
        arguments = {**schemas.defaults(node.op_type, node.domain, node.version), **node.attrs}
        frame = Frame(
            canonical_opsets(function.opset_imports), f"{node.name}/", arguments, has_weights=False
        )
        return dialect.stand_in(node, lambda: self.graph(function.graph, frame, *node.inputs))


def _attributes(node: ir.Node, frame: Frame) -> dict[str, Any]:
    found = {
        name: frame.arguments.get(a.ref_attr_name)
        if a.ref_attr_name
        else schemas.attribute_value(a)
        for name, a in node.attributes.items()
    }
    return {name: value for name, value in found.items() if value is not None}


def _adopt(source: ir.Node, outputs: Outputs, start: int, frame: Frame) -> None:
    """Give new tensors their names, and what the file declares where inference found nothing."""
    for value, y in zip(source.outputs, outputs, strict=False):
        if y is None or y.node is None or y.node.serial < start:
            continue
        y.name = value.name and frame.prefix + value.name
        if y.node.schema is None and value.type is not None:
            declared = declared_spec(value)
            y.spec = replace(y.spec, dtype=declared.dtype, kind=declared.kind)
        # Exporters declare the sizes that they happened to trace, so only the rank is believed.
        if not y.has_rank and value.shape and y.spec.kind == "tensor":
            y.spec = replace(y.spec, shape=dims.unknown(len(value.shape)))


def declared_spec(value: ir.Value, shape: Sequence[Any] | None = None) -> Spec:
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
