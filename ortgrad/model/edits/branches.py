"""The nodes that apply adapters, written in the model's own opset.

Checkpoints hash these nodes and their names, so those of a plain adapter must stay as they are.
"""

import math
from collections.abc import Sequence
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
from ortgrad.model.edits.layers import Layer, Place, float_weight
from ortgrad.model.edits.lora import LoRA, is_copy, rank_and_scale
from ortgrad.model.edits.modules import AdaptableLayer, Modules, groups
from ortgrad.model.surgery import Surgeon, remove_if_unused

Scale = float | Array
"""One factor, or one for each column of `A`."""


@dataclass(frozen=True)
class Pair:
    """The names of one adapter's weights. The pieces of a split module share their `down`.

    Attributes:
        columns: The columns of a fused layer that the adapter changes. None is all of them.
        places: The outputs of PyTorch's modules that it changes, in the order of `up`'s columns.
    """

    layer: str
    down: str
    up: str
    magnitude: str | None
    columns: range | None
    scale: float
    places: Sequence[Place]
    of_embedding: bool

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
    modules: Modules,
    lora: LoRA,
    choices: Sequence[AdaptableLayer],
    rng: np.random.Generator,
    *,
    per_node: bool = False,
) -> list[Branch]:
    """Add a branch that starts at zero to each layer."""
    surgeon, unique = Surgeon(modules.model), Namer()
    parts_of = {layer.node: parts for layer, parts in modules.layers}
    pairs: dict[object, Pair] = {}  # a layer that is called twice has one
    firsts: dict[object, Pair] = {}  # of each module

    def pair_of(layer: Layer, part: Layer) -> Pair:
        module, key = adapter_key(part, per_node=per_node), _key(part)
        if is_copy(part):
            original = next(pair for pair in pairs.values() if pair.layer == part.name)
            return replace(original, columns=part.columns, places=[])
        if key not in pairs:
            inner = parts_of.get(layer.node) if part is layer else None
            places = [x.place for x in inner or [part] if x.place]
            name, first = unique(part.name), firsts.get(module)
            pairs[key] = _new_pair(surgeon, name, (layer, part), places, first, lora, rng)
            firsts.setdefault(module, pairs[key])
        return pairs[key]

    # A copy may come before its original.
    for layer, part in ((x, y) for x, parts in choices for y in parts if not is_copy(y)):
        pair_of(layer, part)
    # Backwards, so that a branch's input is rerouted with its layer's.
    branches = [
        _add_branch(Builder(surgeon, layer), [pair_of(layer, part) for part in parts], lora)
        for layer, parts in reversed(choices)
    ]
    modules.model.graph.sort()
    return branches[::-1]


def adapter_key(piece: Layer, *, per_node: bool = False) -> object:
    """What is equal for the pieces of one module, which share their `A` as they do in PEFT."""
    return piece.module if piece.place and not (piece.place.is_whole or per_node) else _key(piece)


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
    surgeon: Surgeon,
    name: str,
    piece: tuple[Layer, Layer],
    places: Sequence[Place],
    first: Pair | None,
    lora: LoRA,
    rng: np.random.Generator,
) -> Pair:
    """`first` is the adapter of another piece of the module, whose `A` and scale this one takes."""
    whole, part = piece
    rank, scale = rank_and_scale(lora, part)
    weights = surgeon.model.graph.initializers
    if first and (_rank(weights[first.down]), first.scale) != (rank, scale):
        first = None  # a pattern has set them apart
    a, b = _initial(part, rank, rng)
    arrays = {"lora_B": b} if first else {"lora_A": a, "lora_B": b}
    if lora.dora:
        arrays["lora_magnitude"] = _norms(whole)[part.columns or slice(None)]
    names = {key: surgeon.weight(f"{name}.{key}", x).name or "" for key, x in arrays.items()}
    down, up = first.down if first else names["lora_A"], names["lora_B"]
    magnitude = names.get("lora_magnitude")
    return Pair(part.name, down, up, magnitude, part.columns, scale, places, part.is_embedding)


def factor_shapes(layer: Layer, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if layer.is_convolution:
        outputs, *window = layer.shape
        return (groups(layer) * rank, *window), (outputs, rank, *[1] * (len(window) - 1))
    *window, outputs = layer.shape
    return (*window, rank), (rank, outputs)


def _initial(layer: Layer, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    down, up = factor_shapes(layer, rank)
    bound, dtype = max(math.prod(down) // (groups(layer) * rank), 1) ** -0.5, layer.dtype.numpy()
    if layer.is_embedding:  # as in PEFT, so that a token changes only once it has been seen
        return np.zeros(down, dtype), rng.standard_normal(up).astype(dtype)
    return rng.uniform(-bound, bound, down).astype(dtype), np.zeros(up, dtype)


def _norms(layer: Layer) -> Array:
    if layer.is_convolution or layer.is_embedding or (read := float_weight(layer.node)) is None:
        raise OrtgradError(
            f"DoRA needs linear layers with float weights, and {quoted(layer.name)} is none. "
            "Leave it out of the targets, or train without dora."
        )
    weight = read().astype(np.promote_types(layer.dtype.numpy(), np.float32), copy=False)
    norms: Array = np.linalg.norm(weight, axis=layer.node.attributes.get_int("transB", 0))
    return norms.astype(layer.dtype.numpy())


class Builder:
    """Makes the nodes of one layer's branch, and then joins it to the model."""

    def __init__(self, surgeon: Surgeon, layer: Layer, kind: str = "lora") -> None:
        self.surgeon, self.layer, self._attributes = surgeon, layer, layer.node.attributes
        self._readers, self._name = set(layer.y.uses()), f"{layer.name}/{kind}"

    def node(self, op_type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        graph = self.layer.node.graph
        assert graph is not None
        return self.surgeon.node(graph, self._name, op_type, *inputs, **attrs)

    def constant(self, numbers: Any, dtype: Any = None) -> ir.Value:
        array = np.array(numbers, dtype or self.layer.dtype.numpy())
        return self.node("Constant", value=ir.Tensor(array))

    def times(self, x: ir.Value, factor: Scale) -> ir.Value:
        return x if np.all(factor == 1) else self.node("Mul", x, self.constant(factor))

    def low_rank(self, x: ir.Value, a: ir.Value, b: ir.Value, scale: Scale = 1) -> ir.Value:
        if self.layer.is_convolution:
            inner = self.times(self.node("Conv", x, a, **self._attributes), scale)
            return self.node("Conv", inner, b, group=groups(self.layer))
        if self.layer.is_embedding:
            inner = self.node("Gather", a, x)
        else:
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

    def column_norms(self, a: ir.Value, b: ir.Value, scale: Scale) -> ir.Value:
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

    def sum(self, terms: Sequence[ir.Value]) -> ir.Value:
        return reduce(lambda p, q: self.node("Add", p, q), terms)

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
    if lora.dropout and not layer.is_embedding:
        x = new.node("Identity", x)
        branch = replace(branch, dropped=node_name(x))
    sharing = {pair.down: [p for p in pairs if p.down == pair.down] for pair in pairs}
    a = new.joined([weights[down] for down in sharing], axis=1)
    blocks = [
        new.sum([new.widened(weights[pair.up], pair.columns, 2) for pair in own])
        for own in sharing.values()
    ]
    b, scales = new.joined(blocks, axis=0), [own[0].scale for own in sharing.values()]
    scale: Scale = scales[0]
    if len({*scales}) > 1:
        scale = np.repeat(scales, [_rank(weights[down]) for down in sharing])
    change = new.low_rank(x, a, b, scale)
    if lora.dora:
        norms = new.node("Identity", new.column_norms(a, b, scale))
        shares = [
            _growth(new, weights[pair.magnitude or ""], norms, pair.columns) for pair in pairs
        ]
        change = new.rescaled(x, change, new.sum(shares))
        branch = replace(branch, detached=node_name(norms))
    return replace(branch, total=node_name(new.finish(change)))


def _rank(down: ir.Value) -> int:
    assert down.const_value is not None
    return down.const_value.shape.numpy()[1]


def _growth(new: Builder, magnitude: ir.Value, norms: ir.Value, columns: range | None) -> ir.Value:
    if columns is not None:
        ends = (new.constant([end], np.int64) for end in (columns.start, columns.stop))
        norms = new.node("Slice", norms, *ends)
    return new.widened(new.node("Div", new.node("Sub", magnitude, norms), norms), columns, 1)


def node_name(y: ir.Value) -> str:
    node = y.producer()
    assert node is not None and node.name is not None
    return node.name


def take_place_of(old: ir.Value, new: ir.Value) -> None:
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def result_of(total: ir.Value) -> ir.Value:
    """The layer's own result, to which `total` adds the branch's."""
    add = total.producer()
    assert add is not None and add.inputs[0] is not None
    return add.inputs[0]


def remove_branch(total: ir.Value) -> ir.Value:
    take_place_of(total, y := result_of(total))
    remove_if_unused([total])
    return y
