"""Going on from the adapters that an earlier export has left beside its weights."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from ortgrad.graph.traversal import is_standard
from ortgrad.model.edits.branches import Branch, adapter_key, remove_branch
from ortgrad.model.edits.layers import Layer, weight_position
from ortgrad.model.edits.lora import LoRA, is_copy, rank_and_scale
from ortgrad.model.edits.modules import AdaptableLayer, Modules, groups
from ortgrad.model.surgery import array_of, producer, stored


@dataclass(frozen=True)
class Term:
    """`a @ b`, which an adapter adds to a layer's weight. `down` names `a`."""

    down: str
    a: Array
    b: Array


Earlier = Mapping[ir.Node, Sequence[Term]]
"""For the node of each layer, the adapters that it had, over all of its columns."""


def stacked(terms: Sequence[Sequence[Term]], widths: Sequence[int]) -> tuple[Array, list[Array]]:
    """One `A` for several sums of terms, and the `B` that gives each sum with it."""
    downs = {term.down: term.a for own in terms for term in own}

    def block(own: Sequence[Term], width: int, down: str) -> Array:
        zeros = np.zeros((downs[down].shape[1], width), downs[down].dtype)
        return sum((term.b for term in own if term.down == down), zeros)

    sums = zip(terms, widths, strict=True)
    ups = [np.concatenate([block(own, width, down) for down in downs]) for own, width in sums]
    return np.concatenate(list(downs.values()), axis=1), ups


def branch_beside(layer: Layer, kind: str) -> ir.Node | None:
    """The Add by which a branch that `Builder` made joins the layer's result."""
    sums = (x for x in layer.y.consumers() if is_standard(x, "Add") and x.inputs[0] is layer.y)
    return next((x for x in sums if re.search(rf"/{kind}(_\d+)?$", x.name or "")), None)


def take_adapters(modules: Modules) -> Earlier:
    """Remove the unmerged adapters from the model."""
    totals = [(x, total) for x in modules.whole if (total := branch_beside(x, "lora"))]
    found = {x.node: (total, terms) for x, total in totals if (terms := _terms(x, total))}
    for total, _ in found.values():
        remove_branch(total.outputs[0])
    return {node: terms for node, (_, terms) in found.items()}


def with_earlier(
    modules: Modules, lora: LoRA, choices: Sequence[AdaptableLayer], earlier: Earlier
) -> tuple[LoRA, list[AdaptableLayer]]:
    """The layers and the ranks that hold the earlier adapters too."""
    asked = {layer.node: pieces for layer, pieces in choices}
    found: list[AdaptableLayer] = []
    for layer, parts in [*((x, []) for x in modules.embeddings), *modules.layers]:
        pieces = asked.get(layer.node, [])
        if layer not in pieces and _own_terms(layer, earlier):
            downs = {tuple(term.down for term in _own_terms(x, earlier)) for x in parts}
            if pieces or len(downs) > 1 or any(map(is_copy, parts)):
                pieces = [x for x in parts if x in pieces or _own_terms(x, earlier)]
            else:
                pieces = [layer]
        if pieces:
            found.append((layer, pieces))
    ranks: dict[str, int] = {}
    for sharing in _by_adapter(found):
        needed = {term.down: term.a.shape[1] for x in sharing for term in _own_terms(x, earlier)}
        is_asked = any(x in asked.get(x.node, ()) for x in sharing)
        wanted = [rank_and_scale(lora, x)[0] for x in sharing]
        rank = max([sum(needed.values()), *(wanted if is_asked else ())])
        if needed and {*wanted} != {rank}:
            ranks |= {re.escape(x.name): rank for x in sharing}
    if ranks:
        logging.getLogger("ortgrad").info(
            "%d layers keep the rank that their earlier adapters need.", len(ranks)
        )
        # These come first, since the first pattern that matches counts.
        lora = replace(lora, rank_pattern={**ranks, **(lora.rank_pattern or {}), **ranks})
    return lora, found


def continued(
    model: ir.Model, choices: Sequence[AdaptableLayer], branches: Sequence[Branch], earlier: Earlier
) -> dict[str, Array]:
    """The weights with which new adapters compute what the earlier ones did.

    The further columns of a larger `A` stay as they were drawn, and meet zeros in `B`.
    """
    sharing = defaultdict(list)
    for (_, pieces), branch in zip(choices, branches, strict=True):
        for piece, pair in zip(pieces, branch.pairs, strict=True):
            if not is_copy(piece):
                sharing[pair.down].append((piece, pair))
    weights = {}
    for down, own in sharing.items():
        if not any(terms := [_own_terms(piece, earlier) for piece, _ in own]):
            continue
        a, ups = stacked(terms, [piece.width for piece, _ in own])
        for (piece, pair), b in zip(own, ups, strict=True):
            new = [_wide(model.graph.initializers[name]) for name in (down, pair.up)]
            new_a, new_b = _as_matrices(piece, *new)
            new_a[: len(a), : len(b)], new_b[: len(b)] = a, b / pair.scale
            if piece.is_convolution:
                new_a = new_a.reshape(groups(piece), -1, len(new_b)).swapaxes(1, 2)
                new_b = new_b.T
            weights[down], weights[pair.up] = (
                new_a.reshape(new[0].shape),
                new_b.reshape(new[1].shape),
            )
    return weights


def _by_adapter(choices: Sequence[AdaptableLayer]) -> Iterator[list[Layer]]:
    sharing = defaultdict(list)
    for piece in (x for _, pieces in choices for x in pieces if not is_copy(x)):
        sharing[adapter_key(piece)].append(piece)
    return iter(sharing.values())


def _own_terms(piece: Layer, earlier: Earlier) -> list[Term]:
    """Those that change this layer or part. A last layer may have grown since."""
    own = []
    for term in earlier.get(piece.node, ()):
        b = term.b[:, piece.columns] if piece.columns else term.b
        if b.any():
            own.append(replace(term, b=np.pad(b, [(0, 0), (0, piece.width - b.shape[1])])))
    return own


def _terms(layer: Layer, total: ir.Node) -> list[Term]:
    """None, unless the branch is a plain `x @ A * scale @ B` of stored weights."""
    second = producer(total.inputs[1], "MatMul", "Conv")
    scaling = second and producer(second.inputs[0], "Mul")
    inner = scaling or second
    if not (first := inner and producer(inner.inputs[0], "MatMul", "Conv", "Gather")):
        return []
    assert second is not None
    a = first.inputs[weight_position(first)]
    downs = joined.inputs if (joined := producer(a, "Concat")) else [a]
    b, scale = _computed(second.inputs[1]), _computed(scaling.inputs[1]) if scaling else 1
    if b is None or scale is None or any(not x or not x.is_initializer() for x in downs):
        return []
    scales = np.reshape(scale, (-1, 1)) / layer.node.attributes.get_float("alpha", 1.0)
    terms, start = [], 0
    for down in filter(None, downs):
        if down.is_graph_input() and not b.any():  # the empty slot for an .onnx_adapter
            return []
        own_a, all_b = _as_matrices(layer, _wide(down), b)
        scaled, stop = all_b * scales, start + own_a.shape[1]
        terms.append(Term(down.name or "", own_a, scaled[start:stop]))
        start = stop
    return terms


def _computed(value: ir.Value | None) -> Array | None:
    """A factor of a branch, which is put together from the adapters of a fused layer's parts."""
    if value is not None and stored(value) is not None:
        return _wide(value)
    if (node := producer(value, "Concat", "Pad", "Add")) is None:
        return None
    operands = [array for x in node.inputs if (array := _computed(x)) is not None]
    if len(operands) < max(len(node.inputs), 2):
        return None
    if node.op_type == "Pad":
        return np.pad(operands[0], operands[1].astype(int).reshape(2, -1).T)
    return np.concatenate(operands) if node.op_type == "Concat" else np.add(*operands)


def _as_matrices(layer: Layer, a: Array, b: Array) -> tuple[Array, Array]:
    """Copies, as [inputs, rank] and [rank, outputs]. A convolution's groups follow each other."""
    if layer.is_convolution:
        rank = b.shape[1]
        a = a.reshape(groups(layer), rank, -1).swapaxes(1, 2).reshape(-1, rank)
        b = b.reshape(-1, rank).T
    return a.copy(), b.copy()


def _wide(value: ir.Value) -> Array:
    array = array_of(value)
    return array.astype(np.promote_types(array.dtype, np.float32))
