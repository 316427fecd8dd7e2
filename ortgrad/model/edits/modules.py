"""A model's layers as PyTorch had them: which module each belongs to, and which hold the tokens."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ortgrad.model.edits import matrices
from ortgrad.model.edits.families import FAMILIES, Family
from ortgrad.model.edits.layers import (
    FUSED,
    Layer,
    Place,
    find_embeddings,
    find_layers,
    float_weight,
    node_path,
    parts_of,
)
from ortgrad.model.surgery import producer
from ortgrad.settings.configs import Configs

_VOCABULARY_HEADS = "lm_head", "proj_out", "embed_out"
_OF_AN_ADAPTER = re.compile(r"\.(lora_[AB]|token_rows)(_\d+)?$")
_OF_THE_BUILDER = re.compile(r"model\.layers\.\d+\.(attn\.|.*\.MatMul$)")
_ORDER = [part for parts in FUSED.values() for part in parts]
_SAMPLED_ROWS = 64
QUANTIZATION_ERROR = 0.2
"""Rounding to 4 bits moves a row by about a tenth of its length."""

AdaptableLayer = tuple[Layer, Sequence[Layer]]
"""A layer, and the pieces of it that get an adapter each: the whole layer, or its parts."""


@dataclass(frozen=True)
class Modules:
    """What can be adapted. A layer in both branches of an If is listed twice.

    Attributes:
        layers: The linear layers and convolutions, each with all of its parts.
        family: None unless onnxruntime-genai's builder made the model.
        is_tied: What the model's config says of its last layer and its embedding.
    """

    model: ir.Model
    layers: Sequence[AdaptableLayer]
    embeddings: Sequence[Layer]
    family: Family | None
    is_tied: bool | None

    @staticmethod
    def of(
        model: ir.Model, configs: Configs, spare: Collection[str] = (), *, per_node: bool = False
    ) -> "Modules":
        """Layers with a weight in `spare` are left out. `Setup` describes `per_node`."""
        layers = [x for x in find_layers(model) if x.weight.name not in spare]
        # A depthwise kernel has one output for each group, so its rank is 1 already.
        layers = [x for x in layers if not (x.is_convolution and 1 < groups(x) == x.shape[0])]
        embeddings = [] if per_node else [x for x in find_embeddings(model) if _is_base(x)]
        if not per_node:
            tables = {table.weight for table in embeddings}
            layers = [_as_head(x) if x.weight in tables else x for x in layers if _is_base(x)]
        kind = configs.genai.get("type", str)
        is_built = kind or any(_OF_THE_BUILDER.match(layer.name) for layer in layers)
        family = FAMILIES.get(kind, Family()) if is_built else None
        placed = _placed([(x, parts_of(x)) for x in (*layers, *embeddings)], family, per_node)
        embeddings = [x for x, _ in placed[len(layers) :]]
        return Modules(model, placed[: len(layers)], embeddings, family, configs.ties_embeddings)

    @property
    def whole(self) -> list[Layer]:
        return [*self.embeddings, *(layer for layer, _ in self.layers)]

    @cached_property
    def tables(self) -> list[Layer]:
        """The embeddings of tokens."""
        if found := [x for x in self.embeddings if _input_of(x).endswith("input_ids")]:
            return found
        shapes = {layer.shape[::-1] for layer, _ in self.layers[-1:]}
        return [x for x in self.embeddings if x.shape in shapes] or list(self.embeddings)

    @cached_property
    def heads(self) -> list[Layer]:
        """The last layer of a language model."""
        return self.tied_heads or [
            x for x in self._fitting if is_named_as_head(x) or x.weight is self.layers[-1][0].weight
        ]

    @cached_property
    def tied_heads(self) -> list[Layer]:
        return [x for x in self._fitting if any(self._are_tied(y, x) for y in self.tables)]

    @property
    def _fitting(self) -> list[Layer]:
        shapes = {table.shape[::-1] for table in self.tables}
        return [layer for layer, _ in self.layers if layer.shape in shapes]

    def _are_tied(self, table: Layer, head: Layer) -> bool:
        if table.weight is head.weight:
            return True
        if self.is_tied is False or table.shape != head.shape[::-1]:
            return False
        if not (matrices.is_readable(table) and matrices.is_readable(head)):
            return bool(self.is_tied) and is_named_as_head(head)
        is_exact = float_weight(table.node) and float_weight(head.node)
        return _distance(table, head) <= (0 if is_exact else QUANTIZATION_ERROR)

    def other_weights(self) -> Iterator[tuple[str, str, int]]:
        """Each bias and norm: its name here and in PyTorch, and what the builder added to it."""
        family, matrices_ = self.family, {x.weight for x in self.whole if not x.is_convolution}
        biases = {f"{x.name.removesuffix('.MatMul')}.Add.bias": x.place for x, _ in self.layers}
        for name, value in self.model.graph.initializers.items():
            if value in matrices_ or not name.endswith((".weight", ".bias")):
                continue
            if name in biases:
                if (place := biases[name]) and place.is_whole and place.is_linear:
                    yield name, f"{place.module}.bias", 0
            elif family is None:
                yield name, name, 0
            elif norm := family.norm(name):
                yield name, *norm


def groups(layer: Layer) -> int:
    return layer.node.attributes.get_int("group", 1)


def is_named_as_head(layer: Layer) -> bool:
    return layer.path.rpartition(".")[2] in _VOCABULARY_HEADS


def is_router(layer: Layer) -> bool:
    return layer.path.endswith(".moe.router")


def _is_base(layer: Layer) -> bool:
    return not _OF_AN_ADAPTER.search(layer.weight.name or "")


def _as_head(layer: Layer) -> Layer:
    """A tied last layer's weight may have the embedding's name."""
    is_named = is_named_as_head(layer)
    return layer if is_named else replace(layer, name=node_path(layer.node) or layer.name)


def _input_of(embedding: Layer) -> str:
    ids = embedding.x
    while (view := producer(ids, "Reshape", "Cast", "Identity")) and view.inputs[0]:
        ids = view.inputs[0]
    return ids.name or ""


def _distance(a: Layer, b: Layer) -> float:
    """Of two matrices of one size, relative to the first, on a sample of their rows."""
    count = matrices.sizes(a)[0]
    ours, theirs = (matrices.rows(x, range(0, count, count // _SAMPLED_ROWS + 1)) for x in (a, b))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours)) if ours.any() else np.inf


def _placed(
    layers: Sequence[AdaptableLayer], family: Family | None, per_node: bool
) -> list[AdaptableLayer]:
    """Each layer and part, with the outputs of a module that it computes."""

    def module(layer: Layer, whole: Layer) -> str:
        return family.module(layer.path) if family else whole.path

    pieces: defaultdict[str, dict[str, Layer]] = defaultdict(dict)
    for whole, parts in layers:
        for x in parts or [whole]:
            pieces[module(x, whole)][x.path] = x

    def placed(x: Layer, whole: Layer) -> Layer:
        name = module(x, whole)
        if family and family.keys_as_values and not per_node and name.endswith(".v_proj"):
            for keys in pieces.get(name.removesuffix("v_proj") + "k_proj", {}).values():
                if keys.shape == x.shape and matrices.is_readable(x) and not _distance(keys, x):
                    place = Place(module(keys, whole), range(x.width), x.width, is_copy=True)
                    return replace(x, name=keys.name, place=place)
        others = [y for path, y in pieces[name].items() if path != x.path]
        start = sum(y.width for y in others if _position(y) < _position(x))
        is_bare = bool(family and family.bare_router and is_router(x))
        width = x.width + sum(y.width for y in others)
        return replace(x, place=Place(name, range(start, start + x.width), width, not is_bare))

    found: list[AdaptableLayer] = []
    for whole, parts in layers:
        own = [placed(part, whole) for part in parts]
        if not own:
            found.append((placed(whole, whole), own))
        elif len({part.module for part in own}) == 1:
            place = Place(own[0].module, range(whole.width), whole.width)
            found.append((replace(whole, place=place), own))
        else:
            found.append((whole, own))
    return found


def _position(piece: Layer) -> int:
    """Among the pieces of its module."""
    return next((n for n, part in enumerate(_ORDER) if piece.path.endswith(part)), 0)
