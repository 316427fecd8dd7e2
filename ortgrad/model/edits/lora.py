"""LoRA's options, and the layers that they choose."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_number, require, require_positive
from ortgrad.graph.names import Patterns, as_patterns, select
from ortgrad.model.edits.layers import Layer, find_layers, parts_of

ALL_LINEAR = "all-linear"
_VOCABULARY_HEADS = "lm_head", "proj_out", "embed_out"
_WHAT = "layer that LoRA can adapt"


@dataclass(frozen=True)
class LoRA:
    """Train `W + alpha / rank * A @ B` with `W` frozen.

    Attributes:
        rank: The inner size of `A @ B`.
        alpha: By default `rank`, which makes the factor 1.
        targets: Names or globs of layers, of their nodes or of their weights. As in PEFT, the end
            of a layer's name will do, and "all-linear" leaves out a language model's last layer.
        dropout: The share of a layer's input that its adapter does not see in training.
        rslora: Divide `alpha` by the root of `rank` instead.
        dora: Normalise the weights of each output, and train their length apart.
    """

    rank: int = 8
    alpha: float | None = None
    targets: Patterns = "*"
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False

    def __post_init__(self) -> None:
        is_count = isinstance(self.rank, int | np.integer) and self.rank > 0
        require(is_count, "rank", self.rank, "a positive whole number")
        if self.alpha is not None:
            require_positive("alpha", self.alpha)
        check_number("dropout", self.dropout, below=1)
        for name in ("rslora", "dora"):
            value = getattr(self, name)
            require(isinstance(value, bool), name, value, "True or False")

    @property
    def scale(self) -> float:
        alpha = self.rank if self.alpha is None else self.alpha
        return alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


AdaptableLayer = tuple[Layer, Sequence[Layer]]
"""A layer, and the pieces of it that get an adapter each: the whole layer, or its parts."""


def adaptable(model: ir.Model, spare: Collection[str] = ()) -> list[AdaptableLayer]:
    """Each layer with all of its parts. Layers with a weight in `spare` are left out."""
    layers = [x for x in find_layers(model) if x.weight.name not in spare]
    # A depthwise kernel has one output for each group, so its rank is 1 already.
    layers = [x for x in layers if not (x.is_convolution and 1 < groups(x) == x.shape[0])]
    if not layers:
        raise OrtgradError(
            "The model has no MatMul, Gemm or Conv with a stored weight outside of functions, so "
            "LoRA has nothing to adapt. Train its parameters directly."
        )
    return [(layer, parts_of(layer)) for layer in layers]


def chosen(layers: Sequence[AdaptableLayer], patterns: Patterns) -> list[AdaptableLayer]:
    """A fused layer that matches as a whole gets one adapter, even if its parts match too."""
    aliases = [_aliases(x) for layer, parts in layers for x in (layer, *parts)]
    names = dict.fromkeys(name for column in zip(*aliases, strict=True) for name in column)
    picked: set[str] = set()
    for pattern in as_patterns(patterns, _WHAT):
        endings = [name for name in names if name.endswith(f".{pattern}")]
        if pattern == ALL_LINEAR:
            endings = [x.name for layer, parts in layers for x in parts or [layer] if _is_inner(x)]
        picked.update(
            endings if endings and pattern not in names else select(pattern, names, _WHAT)
        )
    found: list[AdaptableLayer] = []
    for layer, parts in layers:
        wanted = [x for x in (layer, *parts) if not picked.isdisjoint(_aliases(x))]
        if wanted:
            found.append((layer, [layer] if wanted[0] is layer else wanted))
    return found


def groups(layer: Layer) -> int:
    return layer.node.attributes.get_int("group", 1)


def _aliases(x: Layer) -> tuple[str, ...]:
    if x.columns is not None:
        return x.name, x.name, x.name, x.module
    return x.name, x.node.name or x.name, x.weight.name or x.name, x.module


def _is_inner(layer: Layer) -> bool:
    return not layer.is_convolution and layer.module.rpartition(".")[2] not in _VOCABULARY_HEADS
