"""Training some rows of an embedding and of the last layer, such as those of new tokens.

The weight `<layer>.token_rows` holds what is added to those rows. It is applied by a branch beside
the layer, so the layer itself stays frozen, and may be quantized.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.traversal import all_nodes, reachable
from ortgrad.model.edits import matrices
from ortgrad.model.edits.branches import Builder, node_name, remove_branch
from ortgrad.model.edits.layers import Layer, find_embeddings, find_layers, float_weight
from ortgrad.model.edits.modules import Modules
from ortgrad.model.edits.rounds import branch_beside
from ortgrad.model.surgery import Surgeon, array_of

_ROWS, _SLOTS = "token_rows", "token_slots"


@dataclass(frozen=True)
class TokenRows:
    """Trained rows of one matrix, which a tied last layer shares with the embedding.

    Attributes:
        modules, nodes, totals: Of each layer, with the Add node that joins its branch.
    """

    weight: str
    indices: Sequence[int]
    modules: Sequence[str]
    nodes: Sequence[str]
    totals: Sequence[str]


def add_rows(surgeon: Surgeon, layers: Sequence[Layer], indices: Sequence[int]) -> TokenRows:
    """Add branches that start at zero."""
    first, count = layers[0], len(indices)
    (size, length), name = matrices.sizes(first), first.name.removesuffix(".Gather")
    rows = surgeon.weight(f"{name}.{_ROWS}", np.zeros((count, length), first.dtype.numpy()))
    places = np.full(size, count, np.int32)  # which of `rows` each token has; past them, none
    places[list(indices)] = np.arange(count)
    slots, totals = surgeon.weight(f"{name}.{_SLOTS}", places), []
    for layer in layers:
        new = Builder(surgeon, layer, "tokens")
        own = rows if layer.dtype == first.dtype else new.node("Cast", rows, to=int(layer.dtype))
        if layer.is_embedding:
            table = new.joined([own, new.constant(np.zeros((1, length)))], axis=0)
            change = new.node("Gather", table, new.node("Gather", slots, layer.x))
        else:  # as an adapter whose second factor is one-hot, which the last layer's kernel takes
            is_own = new.node("Equal", new.constant(np.arange(count)[:, None], np.int32), slots)
            one_hot = new.node("Cast", is_own, to=int(layer.dtype))
            change = new.low_rank(layer.x, new.node("Transpose", own), one_hot)
        totals.append(node_name(new.finish(change)))
        layer.node.name = layer.node.name or surgeon.name(layer.name)
    surgeon.model.graph.sort()
    nodes = [layer.node.name or "" for layer in layers]
    return TokenRows(rows.name or "", indices, [x.module for x in layers], nodes, totals)


def merge_rows(model: ir.Model, trained: Sequence[TokenRows]) -> None:
    """Add the rows to their matrices, unless one is quantized or another layer reads it too."""
    for rows in trained:
        every = [*find_embeddings(model), *find_layers(model)]
        layers = [layer for layer in every if layer.node.name in rows.nodes]
        weights = {layer.weight: layer for layer in layers}
        is_shared = any(x.weight in weights and x not in layers for x in every)
        if is_shared or not all(float_weight(layer.node) for layer in layers):
            continue
        for layer in weights.values():
            change = array_of(model.graph.initializers[rows.weight])
            matrices.add_to_rows(layer, rows.indices, change)
        for node in (node for node in all_nodes(model) if node.name in rows.totals):
            remove_branch(node.outputs[0])


def take_rows(modules: Modules) -> dict[str, dict[int, Array]]:
    """Remove the rows that an export has left unmerged, and give them by module and token."""

    def within_branch(node: ir.Node) -> list[ir.Node]:
        makers = (x.producer() for x in node.inputs if x is not None)
        return [maker for maker in makers if maker and "/tokens" in (maker.name or "")]

    found, totals = {}, []
    for layer in (*modules.embeddings, *modules.heads):
        adapted = branch_beside(layer, "lora")
        if total := branch_beside(
            replace(layer, y=adapted.outputs[0]) if adapted else layer, "tokens"
        ):
            read = (x for node in reachable([total], within_branch) for x in node.inputs)
            own = {(x.name or "").rpartition(".")[2]: x for x in read if x and x.is_initializer()}
            if {_ROWS, _SLOTS} <= own.keys():
                change, slots = array_of(own[_ROWS]), array_of(own[_SLOTS])
                indices = np.argsort(slots)[: len(change)].tolist()
                rows = matrices.rows(layer, indices) + change
                found[layer.module] = dict(zip(indices, rows, strict=True))
                totals.append(total)
    for total in totals:
        remove_branch(total.outputs[0])
    return found


def mean_row(layer: Layer, count: int) -> Array:
    """Of the first `count`. A new token that starts there hardly changes any prediction."""
    sums = [block.sum(0) for _, block in matrices.in_blocks(layer, count)]
    mean: Array = np.sum(sums, axis=0) / count
    return mean


def changes(layer: Layer, indices: Sequence[int], values: Mapping[int, Array]) -> Array:
    """What to add to these rows, so that they have `values` where any are given."""
    rows = matrices.rows(layer, indices)
    return np.stack(
        [values.get(index, row) - row for index, row in zip(indices, rows, strict=True)]
    )
