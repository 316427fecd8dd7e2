"""LoRA's options, and the layers that they choose."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_number, require, require_positive
from ortgrad.graph.names import Patterns, as_patterns, select
from ortgrad.model.edits.layers import Layer
from ortgrad.model.edits.modules import AdaptableLayer, Modules, is_named_as_head, is_router

ALL_LINEAR = "all-linear"
_WHAT = "layer that LoRA can adapt"


@dataclass(frozen=True)
class LoRA:
    """Train `W + alpha / rank * A @ B` with `W` frozen.

    Attributes:
        rank: The inner size of `A @ B`.
        alpha: By default each adapter's rank, which makes the factor 1.
        targets: Names or globs of layers, of their nodes or of their weights. As in PEFT, the end
            of a module's name will do, and "all-linear" leaves out a language model's last layer.
            By default all layers but embeddings, routers and a tied last layer.
        dropout: The share of a layer's input that its adapter does not see in training.
        rslora: Divide `alpha` by the root of `rank` instead.
        dora: Normalise the weights of each output, and train their length apart.
        rank_pattern, alpha_pattern: Other values for some layers, by regular expressions that
            match the ends of their names. The first that matches counts.
        modules_to_save: Modules to train in full beside the adapters, such as "lm_head". A
            quantized or a tied layer gets a float copy of its own.
        ensure_weight_tying: If `modules_to_save` names the embedding or a last layer that is tied
            to it, train one copy for both.
        trainable_token_indices: Rows of the embedding to train, and so of a tied last layer. A
            dict gives them for each layer that it names.
    """

    rank: int = 8
    alpha: float | None = None
    targets: Patterns | None = None
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    rank_pattern: Mapping[str, int] | None = None
    alpha_pattern: Mapping[str, float] | None = None
    modules_to_save: Patterns = ()
    ensure_weight_tying: bool = False
    trainable_token_indices: Sequence[int] | Mapping[str, Sequence[int]] | None = None

    def __post_init__(self) -> None:
        _check_rank("rank", self.rank)
        if self.alpha is not None:
            require_positive("alpha", self.alpha)
        check_number("dropout", self.dropout, below=1)
        for name in ("rslora", "dora", "ensure_weight_tying"):
            value = getattr(self, name)
            require(isinstance(value, bool), name, value, "True or False")
        for name, check in (("rank_pattern", _check_rank), ("alpha_pattern", require_positive)):
            values = getattr(self, name)
            require(isinstance(values, Mapping | None), name, values, 'a dict like {"q_proj": 16}')
            for pattern, value in (values or {}).items():
                _compiled(pattern)
                check(f"{name} for {quoted(pattern)}", value)
        object.__setattr__(self, "modules_to_save", (*as_patterns(self.modules_to_save, "module"),))
        if isinstance(indices := self.trainable_token_indices, Mapping):
            indices = {str(name): _token_indices(own) for name, own in indices.items()}
        elif indices is not None:
            indices = _token_indices(indices)
        object.__setattr__(self, "trainable_token_indices", indices)

    @property
    def scale(self) -> float:
        """The factor of `A @ B`, in a layer that no pattern matches."""
        return _scale(self, self.rank, self.alpha)


def rank_and_scale(lora: LoRA, layer: Layer) -> tuple[int, float]:
    rank = by_pattern(lora.rank_pattern, _names(layer), lora.rank)
    return rank, _scale(lora, rank, by_pattern(lora.alpha_pattern, _names(layer), lora.alpha))


def by_pattern(values: Mapping[str, Any] | None, names: Collection[str], default: Any) -> Any:
    """The value of the first pattern that matches one of the names, as PEFT matches them."""
    matching = (x for key, x in (values or {}).items() if any(map(_compiled(key).match, names)))
    return next(matching, default)


def chosen(
    modules: Modules, lora: LoRA, spared: Collection[str] = (), *, per_node: bool = False
) -> list[AdaptableLayer]:
    """The layers to adapt. The default leaves out the modules in `spared`, which train otherwise.

    A fused layer that matches as a whole gets one adapter, unless its parts must differ.
    """
    layers = modules.layers
    if not layers and lora.targets is None:
        raise OrtgradError(
            "The model has no MatMul, Gemm or Conv with a stored weight outside of functions, so "
            "LoRA has nothing to adapt. Train its parameters directly."
        )
    if lora.targets is None and not per_node:
        left_out = {*spared, *(head.module for head in modules.tied_heads)}
        usual = [x for x, _ in layers if x.module not in left_out and not is_router(x)]
        picked = {x.name for x in usual or [x for x, _ in layers if x.module not in spared]}
    else:
        picked = _matches(modules, "*" if lora.targets is None else lora.targets, per_node)
    patterns = [*(lora.rank_pattern or ()), *(lora.alpha_pattern or ())]
    found: list[AdaptableLayer] = []
    for layer, parts in [*((x, []) for x in modules.embeddings), *layers]:
        if picked.isdisjoint(_aliases(layer)):
            wanted = [x for x in parts if not picked.isdisjoint(_aliases(x))]
        else:
            own = {key for x in parts for key in _matching(patterns, x)}
            is_split = own - _matching(patterns, layer) or any(map(is_copy, parts))
            wanted = list(parts) if is_split else [layer]
        if wanted:
            found.append((layer, wanted))
    used = {key for _, pieces in found for x in pieces for key in _matching(patterns, x)}
    for pattern in (pattern for pattern in patterns if pattern not in used):
        raise OrtgradError(
            f"{quoted(pattern)}, in rank_pattern or alpha_pattern, matches the end of no adapted "
            'layer\'s name. Give a regular expression, such as "q_proj" or "layers.0.mlp.*".'
        )
    return found


def is_copy(layer: Layer) -> bool:
    return layer.place is not None and layer.place.is_copy


def is_in(name: str, pattern: str) -> bool:
    """Whether a module is one that `pattern` names by its end or by a glob, or lies inside one."""
    return f".{pattern}." in f".{name}." or fnmatchcase(name, pattern)


def _matches(modules: Modules, patterns: Patterns, per_node: bool) -> set[str]:
    """A glob picks embeddings only if it matches no other layer."""
    aliases = [_aliases(x) for layer, parts in modules.layers for x in (layer, *parts)]
    linear = dict.fromkeys(name for column in zip(*aliases, strict=True) for name in column)
    names = linear | dict.fromkeys(name for x in modules.embeddings for name in _aliases(x))
    picked: set[str] = set()
    for pattern in as_patterns(patterns, _WHAT):
        if pattern in names:
            picked.add(pattern)
            continue
        endings = [name for name in names if name.endswith(f".{pattern}")]
        if pattern == ALL_LINEAR:
            endings = _all_linear(modules, per_node)
        globs = [name for name in linear if fnmatchcase(name, pattern)]
        picked.update(endings or globs or select(pattern, names, _WHAT))
    return picked


def _all_linear(modules: Modules, per_node: bool) -> list[str]:
    """One adapter for each `Linear` of the source model, but for the last of a language model."""
    heads, found = {x.node for x in modules.heads}, list[Layer]()
    for layer, parts in modules.layers:
        is_split = layer.path.endswith("qkv_proj") if per_node else layer.place is None
        if not (layer.is_convolution or is_named_as_head(layer) or layer.node in heads):
            found += parts if parts and is_split else [layer]
    return [x.name for x in found if x.place is None or x.place.is_linear]


def _aliases(x: Layer) -> tuple[str, ...]:
    is_own = x.columns is None and not is_copy(x)
    node, weight = x.node.name if is_own else None, x.weight.name if is_own else None
    return x.name, node or x.name, (not x.is_embedding and weight) or x.name, x.path, x.module


def _names(layer: Layer) -> set[str]:
    return {layer.name, layer.path, layer.module}


def _matching(patterns: Iterable[str], layer: Layer) -> set[str]:
    return {key for key in patterns if by_pattern({key: True}, _names(layer), False)}


def _scale(lora: LoRA, rank: int, alpha: float | None) -> float:
    return (rank if alpha is None else alpha) / (math.sqrt(rank) if lora.rslora else rank)


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, RecursionError, OverflowError) as error:
        raise OrtgradError(
            f"{quoted(pattern)}, in rank_pattern or alpha_pattern, is no regular expression: "
            f'{error}. Write ".*" for any text.'
        ) from error


def _check_rank(name: str, rank: Any) -> None:
    is_count = isinstance(rank, int | np.integer) and int(rank) > 0
    require(is_count, name, rank, "a positive whole number")


def _token_indices(given: Any) -> list[int]:
    indices: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    are_ids = all(isinstance(index, int | np.integer) and index >= 0 for index in indices)
    is_fit = are_ids and len({*indices}) == len(indices)
    require(is_fit, "trainable_token_indices", given, "a list of different token ids")
    return list(map(int, indices))
