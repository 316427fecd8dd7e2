"""Low-rank adapters, written in the model's own opset."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import require, require_positive
from ortgrad.graph.names import Namer, Patterns, select
from ortgrad.graph.traversal import all_values
from ortgrad.model.edits.layers import Layer, find_layers, float_weight
from ortgrad.model.surgery import Surgeon, remove_if_unused, stored


@dataclass(frozen=True)
class LoRA:
    """Train `W + alpha / rank * A @ B` with `W` frozen.

    Attributes:
        rank: The inner size of `A @ B`.
        alpha: By default `rank`, which makes the factor 1.
        targets: Names or globs of layers, of their nodes or of their weights.
    """

    rank: int = 8
    alpha: float | None = None
    targets: Patterns = "*"

    def __post_init__(self) -> None:
        is_count = isinstance(self.rank, int | np.integer) and self.rank > 0
        require(is_count, "rank", self.rank, "a positive whole number")
        if self.alpha is not None:
            require_positive("alpha", self.alpha)

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


@dataclass(frozen=True)
class Branch:
    """The adapter beside one node, by the names of its tensors."""

    layer: str
    total: str
    down: str
    up: str


def add_lora(
    model: ir.Model, lora: LoRA, rng: np.random.Generator, *, spare: Collection[str] = ()
) -> list[Branch]:
    """Add a branch that starts at zero to each target. Layers with `spare` weights get none."""
    surgeon, unique = Surgeon(model), Namer()
    layers = _chosen([x for x in find_layers(model) if x.weight.name not in spare], lora)
    adapters: dict[object, list[ir.Value]] = {}  # a layer that is called twice has one
    for layer in layers:
        if (key := (layer.name, layer.weight, layer.shape)) not in adapters:
            name, arrays = unique(layer.name), _initial(layer, lora.rank, rng)
            adapters[key] = list(map(surgeon.weight, [f"{name}.lora_A", f"{name}.lora_B"], arrays))
    branches = []
    for layer in reversed(layers):  # so that a branch's input is rerouted with its layer's
        a, b = adapters[layer.name, layer.weight, layer.shape]
        total = _add_branch(surgeon, layer, a, b, lora.scale)
        branches.append(Branch(layer.name, total.name or "", a.name or "", b.name or ""))
    model.graph.sort()
    return branches[::-1]


def _chosen(layers: list[Layer], lora: LoRA) -> list[Layer]:
    # A depthwise kernel has one output for each group, so its rank is 1 already.
    layers = [x for x in layers if not (x.is_convolution and 1 < _groups(x) == x.shape[0])]
    if not layers:
        raise OrtgradError(
            "The model has no MatMul, Gemm or Conv with a stored weight outside of functions, so "
            "LoRA has nothing to adapt. Train its parameters directly."
        )
    aliases = [(x.name, x.node.name or x.name, x.weight.name or x.name) for x in layers]
    names = dict.fromkeys(name for column in zip(*aliases, strict=True) for name in column)
    picked = set(select(lora.targets, names, "layer that LoRA can adapt"))
    return [x for x, known in zip(layers, aliases, strict=True) if not picked.isdisjoint(known)]


def _groups(layer: Layer) -> int:
    return layer.node.attributes.get_int("group", 1)


def _initial(layer: Layer, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    if layer.is_convolution:
        outputs, *window = layer.shape
        down, up = (_groups(layer) * rank, *window), (outputs, rank, *[1] * (len(window) - 1))
    else:
        *window, outputs = layer.shape
        down, up = (*window, rank), (rank, outputs)
    bound, dtype = max(math.prod(window), 1) ** -0.5, layer.dtype.numpy()
    return rng.uniform(-bound, bound, down).astype(dtype), np.zeros(up, dtype)


def _add_branch(surgeon: Surgeon, layer: Layer, a: ir.Value, b: ir.Value, scale: float) -> ir.Value:
    graph, x, y, attributes = layer.node.graph, layer.x, layer.y, layer.node.attributes
    assert graph is not None
    node = partial(surgeon.node, graph, f"{layer.name}/lora")
    if layer.is_convolution:
        inner = node("Conv", x, a, **attributes)
    else:
        inner = node("MatMul", node("Transpose", x) if attributes.get_int("transA") else x, a)
    if (factor := scale * attributes.get_float("alpha", 1.0)) != 1:
        number = ir.Tensor(np.array(factor, layer.dtype.numpy()))
        inner = node("Mul", inner, node("Constant", value=number))
    if layer.is_convolution:
        change = node("Conv", inner, b, group=_groups(layer))
    else:
        change = node("MatMul", inner, b)
    total = node("Add", None, change)
    _take_place_of(y, total)
    graph[-1].replace_input_with(0, y)
    return total


def _take_place_of(old: ir.Value, new: ir.Value) -> None:
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def merge(model: ir.Model, lora: LoRA, branches: Sequence[Branch]) -> None:
    """Fold each branch into its layer's weight. Beside a quantized weight it stays a branch."""
    surgeon, values = Surgeon(model), {value.name: value for value in all_values(model)}
    kept = 0
    for branch in branches:
        total = values[branch.total]
        add = total.producer()
        assert add is not None and add.inputs[0] is not None
        node, a, b = (
            add.inputs[0].producer(),
            stored(values[branch.down]),
            stored(values[branch.up]),
        )
        assert node is not None and a is not None and b is not None
        if (weight := float_weight(node)) is None:
            kept += 1
            continue
        change = lora.scale * _product(node, a.numpy(), b.numpy())
        old = node.inputs[1]
        assert old is not None
        merged = (weight + change.reshape(weight.shape)).astype(weight.dtype)
        node.replace_input_with(1, new := surgeon.weight(f"{branch.layer}.merged", merged))
        _take_place_of(total, node.outputs[0])
        remove_if_unused([total, old])
        if not old.uses() and not old.is_graph_output():
            new.name = old.name
    if kept:
        logging.getLogger("ortgrad").info(
            "%d adapters stay beside their quantized weights, which could not hold them.", kept
        )


def _product(node: ir.Node, a: Array, b: Array) -> Array:
    """The change of the weight, in its own layout."""
    wide = np.promote_types(a.dtype, np.float32)
    a, b = a.astype(wide), b.astype(wide)
    if node.op_type == "Conv":
        groups, rank = node.attributes.get_int("group", 1), b.shape[1]
        return b.reshape(groups, -1, rank) @ a.reshape(groups, rank, -1)
    return b.T @ a.T if node.attributes.get_int("transB") else a @ b
