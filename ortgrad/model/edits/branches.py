"""The nodes that apply adapters, written in the model's own opset.

Checkpoints hash these nodes and their names, so those of a plain adapter must stay as they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array, Node, Rewriter, constant, full, op
from gradient_builders.errors import OrtgradError, quoted
from gradient_builders.patterns.quantization import straight_through
from ortgrad.graph.dialect import Outputs, stand_in
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.model.edits.layers import Layer, float_weight, parts_of
from ortgrad.model.edits.lora import AdaptableLayer, LoRA, groups
from ortgrad.model.surgery import Surgeon


@dataclass(frozen=True)
class Pair:
    """The names of one adapter's weights.

    Attributes:
        columns: The columns of a fused layer that the adapter changes. None is all of them.
        modules: Each layer of the source module that it stands for, with its columns of `up`.
    """

    layer: str
    down: str
    up: str
    magnitude: str | None
    columns: range | None
    modules: Mapping[str, range | None]

    @property
    def weights(self) -> list[str]:
        return list(filter(None, [self.down, self.up, self.magnitude]))


@dataclass(frozen=True)
class Branch:
    """The adapters beside one node.

    Attributes:
        total: The Add node in which the layer's result and the branch's meet. Its output's name
            would not do, since both branches of an If may use that.
        dropped, detached: The Identity nodes that become a Dropout and a detach in training.
    """

    layer: str
    total: str
    pairs: Sequence[Pair]
    width: int
    dropped: str | None = None
    detached: str | None = None


def add_lora(
    model: ir.Model, lora: LoRA, choices: Sequence[AdaptableLayer], rng: np.random.Generator
) -> list[Branch]:
    """Add a branch that starts at zero to each layer."""
    surgeon, unique = Surgeon(model), Namer()
    pairs: dict[object, Pair] = {}  # a layer that is called twice has one
    for layer, parts in choices:
        for part in parts:
            if _key(part) not in pairs:
                pairs[_key(part)] = _new_pair(surgeon, unique(part.name), layer, part, lora, rng)
    # Backwards, so that a branch's input is rerouted with its layer's.
    branches = [
        _add_branch(Builder(surgeon, layer), [pairs[_key(part)] for part in parts], lora)
        for layer, parts in reversed(choices)
    ]
    model.graph.sort()
    return branches[::-1]


def in_training(graph: Graph, lora: LoRA, branches: Sequence[Branch]) -> Graph:
    """Add LoRA's dropout and detach DoRA's norms, which not every opset can express."""
    dropped, detached = {b.dropped for b in branches}, {b.detached for b in branches}

    def visit(node: Node, _original: Node) -> Outputs | None:
        if node.name in dropped:
            ratio, on = constant(np.float32(lora.dropout)), constant(True)
            return stand_in(node, lambda: op.Dropout(node.input(), ratio, on))
        if node.name in detached:
            x = node.input()
            return stand_in(node, lambda: straight_through(x, full([x.size(0)], 0, x.dtype)))
        return None

    is_plain = not (lora.dropout or lora.dora)
    return graph if is_plain else graph.rewritten(Rewriter(visit=visit, exact=True))


def without_adapters(graph: Graph, branches: Sequence[Branch]) -> Graph:
    """Each adapted layer gives its own result, so nothing reads its branch."""
    totals = {branch.total for branch in branches}

    def visit(node: Node, _original: Node) -> Outputs | None:
        return stand_in(node, node.input) if node.name in totals else None

    return graph.rewritten(Rewriter(visit=visit, exact=True))


def _key(layer: Layer) -> object:
    return layer.name, layer.weight, layer.shape


def _new_pair(
    surgeon: Surgeon, name: str, whole: Layer, part: Layer, lora: LoRA, rng: np.random.Generator
) -> Pair:
    arrays = dict(zip(["lora_A", "lora_B"], _initial(part, lora.rank, rng), strict=True))
    if lora.dora:
        arrays["lora_magnitude"] = _norms(whole)[part.columns or slice(None)]
    names = [surgeon.weight(f"{name}.{key}", array).name or "" for key, array in arrays.items()]
    inner = parts_of(whole) if part is whole else []
    modules = {x.module: x.columns for x in inner} or {part.module: None}
    magnitude = names[2] if lora.dora else None
    return Pair(part.name, names[0], names[1], magnitude, part.columns, modules)


def factor_shapes(layer: Layer, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if layer.is_convolution:
        outputs, *window = layer.shape
        return (groups(layer) * rank, *window), (outputs, rank, *[1] * (len(window) - 1))
    *window, outputs = layer.shape
    return (*window, rank), (rank, outputs)


def _initial(layer: Layer, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    down, up = factor_shapes(layer, rank)
    bound, dtype = max(math.prod(down) // (groups(layer) * rank), 1) ** -0.5, layer.dtype.numpy()
    return rng.uniform(-bound, bound, down).astype(dtype), np.zeros(up, dtype)


def _norms(layer: Layer) -> Array:
    if layer.is_convolution or (read := float_weight(layer.node)) is None:
        raise OrtgradError(
            f"DoRA needs linear layers with float weights, and {quoted(layer.name)} is none. "
            "Leave it out of the targets, or train without dora."
        )
    weight = read().astype(np.promote_types(layer.dtype.numpy(), np.float32), copy=False)
    norms: Array = np.linalg.norm(weight, axis=layer.node.attributes.get_int("transB", 0))
    return norms.astype(layer.dtype.numpy())


class Builder:
    """Makes the nodes of one layer's branch, and then joins it to the model."""

    def __init__(self, surgeon: Surgeon, layer: Layer) -> None:
        self.surgeon, self.layer, self._attributes = surgeon, layer, layer.node.attributes
        self._readers = set(layer.y.uses())

    def node(self, op_type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        graph = self.layer.node.graph
        assert graph is not None
        return self.surgeon.node(graph, f"{self.layer.name}/lora", op_type, *inputs, **attrs)

    def constant(self, numbers: Any, dtype: Any = None) -> ir.Value:
        array = np.array(numbers, dtype or self.layer.dtype.numpy())
        return self.node("Constant", value=ir.Tensor(array))

    def times(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.node("Mul", x, self.constant(factor))

    def low_rank(self, x: ir.Value, a: ir.Value, b: ir.Value, scale: float = 1) -> ir.Value:
        if self.layer.is_convolution:
            inner = self.times(self.node("Conv", x, a, **self._attributes), scale)
            return self.node("Conv", inner, b, group=groups(self.layer))
        inner = self.node("MatMul", self._rows(x), a)
        return self.node("MatMul", self.times(inner, scale * self._factor("alpha")), b)

    def rescaled(self, x: ir.Value, change: ir.Value, growth: ir.Value) -> ir.Value:
        """`change`, and what it adds when the adapted weight's columns grow by that share."""
        _, weight, bias = (*self.layer.node.inputs, None)[:3]
        if x is not self.layer.x:
            if self._attributes.get_int("transB"):
                weight = self.node("Transpose", weight)
            base = self.times(self.node("MatMul", self._rows(x), weight), self._factor("alpha"))
        elif bias is None:
            base = self.layer.y
        else:
            base = self.node("Sub", self.layer.y, self.times(bias, self._factor("beta")))
        return self.node("Add", change, self.node("Mul", self.node("Add", base, change), growth))

    def column_norms(self, a: ir.Value, b: ir.Value, scale: float) -> ir.Value:
        change = self.node("MatMul", self.times(a, scale), b)
        if axis := self._attributes.get_int("transB", 0):
            change = self.node("Transpose", change)
        adapted = self.node("Add", self.layer.node.inputs[1], change)
        if self.surgeon.opset < 18:
            return self.node("ReduceL2", adapted, axes=[axis], keepdims=0)
        return self.node("ReduceL2", adapted, self.constant([axis], np.int64), keepdims=0)

    def widened(self, x: ir.Value, columns: range | None, rank: int) -> ir.Value:
        """`x`, padded with zeros in the other columns of the fused layer."""
        if columns is None:
            return x
        none = [0] * (rank - 1)
        pads = [*none, columns.start, *none, self.layer.shape[-1] - columns.stop]
        return self.node("Pad", x, self.constant(pads, np.int64))

    def joined(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=axis)

    def finish(self, change: ir.Value) -> ir.Value:
        """Add `change` to the layer's result, for all that read it before."""
        y = self.layer.y
        total = self.node("Add", y, change)
        own = [use for use in y.uses() if use not in self._readers]
        take_place_of(y, total)
        for node, position in own:
            node.replace_input_with(position, y)
        return total

    def _rows(self, x: ir.Value) -> ir.Value:
        return self.node("Transpose", x) if self._attributes.get_int("transA") else x

    def _factor(self, name: str) -> float:
        return self._attributes.get_float(name, 1.0)


def _add_branch(new: Builder, pairs: Sequence[Pair], lora: LoRA) -> Branch:
    """The parts of a fused layer share two matmuls, whose second factor is block diagonal."""
    layer, weights = new.layer, new.surgeon.model.graph.initializers
    branch, x = Branch(layer.name, "", pairs, layer.shape[-1]), layer.x
    if lora.dropout:
        x = new.node("Identity", x)
        branch = replace(branch, dropped=_node_name(x))
    a = new.joined([weights[pair.down] for pair in pairs], axis=1)
    b = new.joined([new.widened(weights[pair.up], pair.columns, 2) for pair in pairs], axis=0)
    change = new.low_rank(x, a, b, lora.scale)
    if lora.dora:
        norms = new.node("Identity", new.column_norms(a, b, lora.scale))
        shares = [
            _growth(new, weights[pair.magnitude or ""], norms, pair.columns) for pair in pairs
        ]
        change = new.rescaled(x, change, reduce(lambda p, q: new.node("Add", p, q), shares))
        branch = replace(branch, detached=_node_name(norms))
    return replace(branch, total=_node_name(new.finish(change)))


def _growth(new: Builder, magnitude: ir.Value, norms: ir.Value, columns: range | None) -> ir.Value:
    if columns is not None:
        ends = (new.constant([end], np.int64) for end in (columns.start, columns.stop))
        norms = new.node("Slice", norms, *ends)
    return new.widened(new.node("Div", new.node("Sub", magnitude, norms), norms), columns, 1)


def _node_name(y: ir.Value) -> str:
    node = y.producer()
    assert node is not None and node.name is not None
    return node.name


def take_place_of(old: ir.Value, new: ir.Value) -> None:
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
