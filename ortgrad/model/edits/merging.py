"""Trained adapters in an exported model: folded into its weights, or as inputs that switch them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.external import Computed
from ortgrad.graph.traversal import all_nodes
from ortgrad.model.edits.branches import Branch, Builder, factor_shapes, remove_branch, result_of
from ortgrad.model.edits.layers import (
    Layer,
    find_embeddings,
    find_layers,
    float_weight,
    weight_position,
)
from ortgrad.model.surgery import Surgeon, remove_if_unused, stored


class _Factors:
    """A branch as one adapter for its whole layer, with the scale in `b`."""

    def __init__(self, branch: Branch, weights: Mapping[str, ir.Value]) -> None:
        def read(name: str) -> Array:
            data = stored(weights[name])
            assert data is not None
            return data.numpy().astype(np.promote_types(data.dtype.numpy(), np.float32))

        ups, self.magnitudes = [], []
        for pair in branch.pairs:
            up, at = pair.scale * read(pair.up), pair.columns
            ups.append(np.pad(up, [(0, 0), (at.start, branch.width - at.stop)]) if at else up)
            if pair.magnitude:
                self.magnitudes.append((at or slice(None), read(pair.magnitude)))
        self.a = np.concatenate([read(pair.down) for pair in branch.pairs], axis=1)
        self.b = np.concatenate(ups)

    def adapted(self, node: ir.Node, weight: Array) -> Array:
        """`W + A @ B`, as [inputs, outputs] or as a kernel."""
        if node.op_type == "Conv":
            groups, rank = node.attributes.get_int("group", 1), self.b.shape[1]
            change = self.b.reshape(groups, -1, rank) @ self.a.reshape(groups, rank, -1)
        else:
            change, weight = self.a @ self.b, _turned(node, weight)
        total: Array = change.reshape(weight.shape)
        total += weight
        return total

    def gain(self, adapted: Array) -> Array:
        """What DoRA multiplies each column by."""
        norms = np.linalg.norm(adapted, axis=0)
        gain: Array = np.ones_like(norms)
        for columns, magnitude in self.magnitudes:
            gain[columns] = magnitude / norms[columns]
        return gain

    def merged(self, node: ir.Node, read: Callable[[], Array]) -> ir.TensorProtocol:
        adapted = self.adapted(node, weight := read())
        if self.magnitudes:
            adapted *= self.gain(adapted)
        return ir.Tensor(_turned(node, adapted).astype(weight.dtype, order="C", copy=False))


def merge(model: ir.Model, branches: Sequence[Branch]) -> None:
    """Fold each branch into its layer's weight, unless that is quantized or tied.

    A merged weight is computed when it is written, so no second copy of the model is ever held.
    """
    surgeon, weights, totals = Surgeon(model), model.graph.initializers, _totals(model, branches)
    linear, tables = find_layers(model), find_embeddings(model)
    layers = {layer.node: layer for layer in (*linear, *tables)}
    tied = {layer.weight for layer in linear} & {table.weight for table in tables}
    merged: dict[object, ir.Value] = {}
    kept = 0
    for branch, total in zip(branches, totals, strict=True):
        node = result_of(total).producer()
        assert node is not None
        read, position = float_weight(node), weight_position(node)
        if read is None or (layers[node].weight in tied and not branch.detached):  # not DoRA
            kept += 1
            continue
        old, layer = node.inputs[position], layers[node]
        assert old is not None
        is_turned = node.attributes.get_int("transB")
        if (key := (old, is_turned, branch.pairs[0].up)) not in merged:
            compute = partial(_Factors(branch, weights).merged, node, read)
            shape = ir.Shape(layer.shape[::-1] if is_turned else layer.shape)
            tensor = Computed(compute, layer.dtype, shape)
            merged[key] = surgeon.weight(f"{branch.layer}.merged", tensor)
        node.replace_input_with(position, merged[key])
        remove_branch(total)
        remove_if_unused([old])
        if not old.uses() and not old.is_graph_output():
            merged[key].name = old.name
    if kept:
        logging.getLogger("ortgrad").info(
            "%d adapters stay beside weights that are quantized or tied.", kept
        )


def make_switchable(model: ir.Model, branches: Sequence[Branch]) -> dict[str, Array]:
    """Turn the adapters into optional inputs of any rank, and return what to feed those.

    Unfed, they are zeros, and the model is the one from before training.
    """
    factors = [_Factors(branch, model.graph.initializers) for branch in branches]
    results = [remove_branch(total) for total in _totals(model, branches)]
    layers = {layer.y: layer for layer in (*find_layers(model), *find_embeddings(model))}
    surgeon, feeds = Surgeon(model), {}
    model.ir_version = max(model.ir_version, 4)  # from which an input can have a default
    slots: dict[object, list[ir.Value]] = {}
    for branch, own, y in reversed(list(zip(branches, factors, results, strict=True))):
        layer, key = layers[y], (branch.layer, branch.pairs[0].up)
        if key not in slots:
            slots[key] = []
            for suffix, (default, array) in _slots(layer, own).items():
                slot = _optional_input(surgeon, f"{layer.name}.{suffix}", default, array)
                slots[key].append(slot)
                feeds[slot.name or ""] = np.ascontiguousarray(array, default.dtype)
        (a, b, *growth), new = slots[key], Builder(surgeon, layer)
        change = new.low_rank(layer.x, a, b)
        new.finish(new.rescaled(layer.x, change, growth[0]) if growth else change)
    model.graph.sort()
    return feeds


def _slots(layer: Layer, factors: _Factors) -> dict[str, tuple[Array, Array]]:
    """Each input's default, and its value."""
    a, b = (np.zeros(shape, layer.dtype.numpy()) for shape in factor_shapes(layer, 1))
    slots = {"lora_A": (a, factors.a), "lora_B": (b, factors.b)}
    if factors.magnitudes and (read := float_weight(layer.node)):
        slots["lora_growth"] = b[0], factors.gain(factors.adapted(layer.node, read())) - 1
    return slots


def _optional_input(surgeon: Surgeon, name: str, default: Array, fed: Array) -> ir.Value:
    value = surgeon.weight(name, default)
    sizes = zip(default.shape, fed.shape, strict=True)
    value.shape = ir.Shape([None if own == 1 or own != other else own for own, other in sizes])
    surgeon.model.graph.inputs.append(value)
    return value


def _totals(model: ir.Model, branches: Sequence[Branch]) -> list[ir.Value]:
    nodes = {node.name: node for node in all_nodes(model)}
    return [nodes[branch.total].outputs[0] for branch in branches]


def _turned(node: ir.Node, weight: Array) -> Array:
    return weight.T if node.attributes.get_int("transB") else weight
