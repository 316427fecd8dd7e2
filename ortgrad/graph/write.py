"""Turning a `Graph` into an ONNX model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from gradient_builders.core import Body, DataType, Node, Spec, Tensor, dims, nested, schemas
from gradient_builders.core.spec import type_name
from gradient_builders.errors import OrtgradError
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.version import __version__

LITERAL_PREFIX = "ortgrad_literal"
_MOST_SPELLED = 8  # elements of a literal that its name lists

# Their later outputs cost time, and leaving them out does not change the first.
_OPTIONAL_EXTRAS = frozenset({"MaxPool", "LayerNormalization"})


def to_ir(graph: Graph, order: Sequence[Node] | None = None, *, shapes: bool = False) -> ir.Model:
    """The model, with its nodes in `order` if that is given. Weights are shared, not copied.

    With `shapes`, every inner tensor carries its inferred type and shape, for people to read.
    """
    nodes = graph.nodes if order is None else order
    everything = list(nested(nodes))
    opsets = {"": schemas.OPSET}
    for node in everything:
        version = node.schema.since_version if node.schema and not node.domain else node.version
        opsets[node.domain] = max(opsets.get(node.domain, 1), version)
    writer = _Writer(graph, everything, opsets, shapes)
    main = writer.main(nodes)
    keeps_newer = opsets[""] > schemas.OPSET
    return ir.Model(
        main,
        ir_version=graph.source.ir_version if keeps_newer and graph.source else schemas.IR_VERSION,
        producer_name="ortgrad",
        producer_version=__version__,
        functions=writer.functions,
        metadata_props=dict(graph.metadata),
    )


class _Writer:
    def __init__(
        self, graph: Graph, nodes: list[Node], opsets: dict[str, int], shapes: bool
    ) -> None:
        self._graph, self._opsets, self._shapes = graph, opsets, shapes
        self._outputs = set(graph.outputs.values())
        self._size_name = _size_namer(x.spec for x in graph.inputs.values())
        self.functions: list[ir.Function] = []
        self._values: dict[Tensor, ir.Value] = {}
        self._literals: dict[object, ir.Value] = {}
        self._stored: list[ir.Value] = []  # the initializers of what is being written
        self._overloads: Counter[str] = Counter()
        self._guessed: set[Tensor] = set()  # of unknown operators, and what follows from those
        self._node_name = Namer()
        self._value_name = Namer([*graph.inputs, *graph.outputs])

        results = [
            y
            for node in nodes
            for body in (*node.bodies, node.definition)
            if body
            for y in body.outputs
        ]
        read = [*(x for node in nodes for x in node.inputs if x is not None), *results]
        self._read = {*read, *graph.outputs.values()}
        # Claims to a name go first: outputs, weights, then the file's inner tensors.
        self._names: dict[Tensor, str] = {}
        for name, y in graph.outputs.items():
            if y.node is not None or (y.data is not None and y.name == name):
                self._names.setdefault(y, name)
        weights = (x for x in (*read, *graph.outputs.values()) if x.data is not None)
        for tensor in (*weights, *(y for node in nodes for y in node.outputs)):
            if tensor.name and tensor not in self._names:
                self._names[tensor] = self._value_name(tensor.name)

    def main(self, nodes: Sequence[Node]) -> ir.Graph:
        graph = self._graph
        declared = (
            {v.name: v for v in (*graph.source.graph.inputs, *graph.source.graph.outputs)}
            if graph.source
            else {}
        )
        for name, x in graph.inputs.items():
            self._values[x] = ir.Value(name=name)
            _describe(self._values[x], x.spec, self._size_name, declared.get(name))
        written = [self._node(node) for node in nodes]
        outputs = []
        for name, y in graph.outputs.items():
            value = self._value(y)
            if value.name != name:
                written.append(self._identity(value, name))
                value = written[-1].outputs[0]
            if value.type is None:
                _describe(value, y.spec, _declared_size, declared.get(name))
            outputs.append(value)
        return ir.Graph(
            [self._values[x] for x in graph.inputs.values()],
            outputs,
            nodes=written,
            initializers=self._stored,
            opset_imports=self._opsets,
            name=(graph.source and graph.source.graph.name) or "main",
        )

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor.is_literal:
            key = literal_key(tensor)
            if key not in self._literals:
                self._literals[key] = self._store(tensor, self._value_name(_literal_name(tensor)))
            return self._literals[key]
        if tensor not in self._values:
            if tensor.data is None:
                raise OrtgradError(
                    f"The graph reads {tensor.label}, which is not one of its inputs."
                )
            self._values[tensor] = self._store(tensor, self._names[tensor])
        return self._values[tensor]

    def _store(self, tensor: Tensor, name: str) -> ir.Value:
        data = tensor.data
        assert data is not None
        self._stored.append(ir.Value(name=name, const_value=shared(data, name)))
        return self._stored[-1]

    def _node(self, node: Node) -> ir.Node:
        name = self._node_name(node.name)
        tensors = list(node.outputs)
        if node.op_type in _OPTIONAL_EXTRAS:
            while len(tensors) > 1 and tensors[-1] not in self._read:
                tensors.pop()
        if not self._guessed.isdisjoint(node.operands):
            self._guessed.update(tensors)
        elif node.schema is None:
            self._guessed.update(y for y in tensors if not y.has_rank)
        for y in tensors:
            left_out = y.name == "" and y not in self._read
            value = ir.Value(
                name="" if left_out else self._names.get(y) or self._value_name(f"{name}_out")
            )
            is_opaque = node.schema is None and y.has_rank  # the next reader could not infer it
            is_typed = y.dtype != DataType.UNDEFINED and y not in self._guessed
            is_shown = self._shapes and is_typed and not y.spec.empty
            if (is_opaque or is_shown) and y not in self._outputs:
                _describe(value, y.spec, self._size_name)
            self._values[y] = value
        attributes = [
            ir.AttrGraph(key, self._subgraph(value, f"{name}/{key}"))
            if isinstance(value, Body)
            else schemas.to_attribute(key, value, node.schema)
            for key, value in node.attrs.items()
        ]
        inputs = [None if x is None else self._value(x) for x in node.inputs]
        if node.op_type == "Loop":  # its first two inputs are optional, but must be listed
            inputs += [None] * (2 - len(inputs))
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            outputs=[self._values[y] for y in tensors],
            overload=self._function(node) if node.definition else "",
            name=name,
        )

    def _identity(self, value: ir.Value, name: str) -> ir.Node:
        outputs = [ir.Value(name=name)]
        return ir.Node("", "Identity", [value], outputs=outputs, name=self._node_name(name))

    def _subgraph(self, body: Body, name: str) -> ir.Graph:
        for x in body.inputs:
            self._values[x] = ir.Value(name=self._value_name(f"{name}_in"))
            _describe(self._values[x], x.spec, lambda _: None)
        nodes = [self._node(node) for node in body.nodes]
        outputs: list[ir.Value] = []
        for y in body.outputs:
            value = self._value(y)
            # The runtime wants each output to be made inside, and to be listed once.
            if y.node is None or y.node.serial < body.since or value in outputs:
                nodes.append(self._identity(value, self._value_name(f"{name}_out")))
                value = nodes[-1].outputs[0]
            _describe(value, y.spec, lambda _: None)
            outputs.append(value)
        return ir.Graph([self._values[x] for x in body.inputs], outputs, nodes=nodes, name=name)

    def _function(self, node: Node) -> str:
        """Write the definition of one call, and return its overload."""
        assert node.definition is not None
        outer = self._literals, self._stored
        self._literals, self._stored = {}, []  # a function sees nothing outside itself
        graph = self._subgraph(node.definition, node.op_type)
        for value in self._stored:
            attribute = ir.AttrTensor("value", value.const_value)  # type: ignore[arg-type]
            graph.insert_before(graph[0], ir.Node("", "Constant", [], [attribute], outputs=[value]))
        self._literals, self._stored = outer
        for position, x in enumerate(node.inputs):
            if x is None:
                graph.inputs.insert(position, ir.Value(name=self._value_name("left_out")))
        graph.opset_imports.update(self._opsets)
        overload = str(self._overloads[node.operator] or "")
        self._overloads[node.operator] += 1
        formals = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in node.attrs]
        self.functions.append(
            ir.Function(node.domain, node.op_type, overload, graph=graph, attributes=formals)
        )
        return overload


def _literal_name(literal: Tensor) -> str:
    """Its type and contents, as in `ortgrad_literal_int64[0,-1]`, or else its shape."""
    assert literal.data is not None
    array = literal.data.numpy()
    if array.size > _MOST_SPELLED or literal.dtype == DataType.STRING:
        contents = "_" + "x".join(map(str, array.shape))
    else:
        numbers = ",".join(map(str, array.flat))
        contents = f"[{numbers}]" if array.ndim else f"_{numbers}"
    return f"{LITERAL_PREFIX}_{type_name(literal.dtype)}{contents}"


def literal_key(literal: Tensor) -> object:
    """Equal for literals with the same contents."""
    assert literal.data is not None
    array = literal.data.numpy()
    return (
        literal.dtype,
        array.shape,
        tuple(array.flat) if array.dtype == object else array.tobytes(),
    )


def shared(data: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """`data` under another name. Serialising renames a tensor, and this one may be the user's."""
    if data.dtype == ir.DataType.STRING:
        return ir.StringTensor(data.numpy(), name=name)
    return ir.LazyTensor(lambda: data, data.dtype, ir.Shape(data.shape.numpy()), name=name)


SizeName = Callable[[dims.Symbol], str | None]


def _declared_size(size: dims.Symbol) -> str | None:
    return None if dims.is_vague(size) else repr(size)


def _size_namer(specs: Iterable[Spec]) -> SizeName:
    """Names for the sizes of inputs, so that a later reader still knows which are equal."""
    sizes = Counter(n for spec in specs for n in spec.shape or () if not isinstance(n, int))
    namer = Namer(map(repr, sizes))
    made_up: Mapping[dims.Symbol, str] = {
        size: namer("size") for size, uses in sizes.items() if dims.is_vague(size) and uses > 1
    }
    return lambda size: made_up.get(size) or _declared_size(size)


def _describe(
    value: ir.Value, spec: Spec, size_name: SizeName, declared: ir.Value | None = None
) -> None:
    if spec.kind == "other":
        value.type = declared.type if declared else None
        return
    element: Any = ir.TensorType(spec.dtype)
    value.type = ir.SequenceType(element) if spec.kind == "sequence" else element
    if spec.shape is not None:
        value.shape = ir.Shape([n if isinstance(n, int) else size_name(n) for n in spec.shape])
    elif declared is not None:
        value.shape = declared.shape
