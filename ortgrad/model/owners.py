"""Telling which of the source model's weights each reader of a merged initializer meant.

Exporters store equal tensors once, and in a fresh model many are equal: every norm's ones, and all
weights of layers that are deep copies. A layer that is called twice looks much the same.
"""

import re
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.graph.traversal import all_values, is_standard
from ortgrad.model import provenance
from ortgrad.model.contents import is_uniform
from ortgrad.model.parameters import is_made_up
from ortgrad.model.provenance import Use
from ortgrad.model.surgery import behind_identity, stored

_LAYERS = "MatMul", "Gemm", "Conv", "ConvTranspose"
_IN_JOINED_FILE = re.compile(r"^\w*coder\w*/(.*?)(_\d+)?$")


class Owner(NamedTuple):
    """Readers with equal owners share a weight.

    Attributes:
        name, kind: In the source model, as far as the file tells.
    """

    identity: Hashable
    name: str | None = None
    kind: str | None = None


class Owners:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._declared = model, provenance.signature(model)

    def of_readers(self, x: ir.Value) -> dict[Use, Owner]:
        """An alias is no reader: those that read the alias are."""
        uses = [use for y in (x, *aliases(x)) for use in y.uses() if not _is_alias(use.node)]
        if self._declared:
            return {use: self._recorded(x, use) for use in uses}
        own = Owner(_plain(x.name), x.name)
        found = dict.fromkeys(uses, own)
        for alias in aliases(x):
            if not is_made_up(alias.name or ""):
                found |= dict.fromkeys(alias.uses(), Owner(_plain(alias.name), alias.name))
        if not aliases(x):
            unnamed = uses if self._has_lost_aliases(x) else []
        elif is_made_up(x.name or ""):
            unnamed = [use for use, owner in found.items() if owner is own]
        else:  # other numbers that were folded to equal these can only come from this weight
            folded = [y for y in aliases(x) if is_made_up(y.name or "") and _is_uniform(x)]
            unnamed = [use for y in folded for use in y.uses()]
        scopes = {_scope(node) for node, _ in unnamed}
        return found | {use: Owner(self._layer(x, use[0], scopes)) for use in unnamed}

    def _recorded(self, x: ir.Value, use: Use) -> Owner:
        """The dynamo exporter records each call's arguments."""
        own = next(iter(provenance.sources(x)), None)
        if own is None:
            return Owner(None, x.name)
        argument = self._arguments.get(use, "")
        if argument is None:
            return Owner("a constant", "constant", "CONSTANT")
        if declared := self._declared.get(argument):
            is_folded = provenance.FOLDED_FROM_KEY in x.metadata_props
            return Owner(declared.name, None if is_folded else declared.name, declared.kind)
        # The weight was reshaped or sliced first, so only the calling module is left to go by.
        module = provenance.module_of(use[0])
        lost = [name for name in self._lost if name.rpartition(".")[0] == module]
        if not lost or own.rpartition(".")[0] == module:
            return Owner(own, x.name)
        return Owner(lost[0], kind="PARAMETER")

    def inseparable(self) -> dict[str, str]:
        """The weights whose very readers were merged with another's, each with that other."""
        found = {}
        for x in self._model.graph.initializers.values() if self._declared and self._lost else ():
            kinds = {name.rpartition(".")[2] for name in provenance.sources(x)}
            twins = [name for name in self._lost if name.rpartition(".")[2] in kinds]
            for node in x.consumers() if twins else ():
                modules = {provenance.module_of(reader) for reader in _further_readers(node)}
                others = [name for name in twins if name.rpartition(".")[0] in modules]
                if others or any(provenance.is_merged(y, self._arguments) for y in node.outputs):
                    found[x.name or ""] = (others or twins)[0]
        return found

    @cached_property
    def _arguments(self) -> dict[Use, str | None]:
        return provenance.arguments(self._model)

    @cached_property
    def _lost(self) -> list[str]:
        """The parameters that no call reads, and that are not stored."""
        weights = self._model.graph.initializers.values()
        known = {name for x in weights for name in provenance.sources(x)}
        absent = {
            argument: x.name
            for argument, x in self._declared.items()
            if x.kind == "PARAMETER" and x.name not in known
        }
        read = set(self._arguments.values()) if absent else set()
        return [name for argument, name in absent.items() if argument not in read]

    @cached_property
    def _is_fresh(self) -> bool:
        """Whether the exporter merged ones or zeros, which training would have moved apart."""
        weights = self._model.graph.initializers.values()
        named = (x for x in weights if any(not is_made_up(y.name or "") for y in aliases(x)))
        return any(map(_is_uniform, named))

    def _has_lost_aliases(self, x: ir.Value) -> bool:
        """Whether `x` is a constant vector, from a tool that merges weights without aliases."""
        data = stored(x)
        if data is None or data.size < 2 or data.size not in data.shape.numpy():
            return False
        if self._is_fresh or self._is_from_torchscript or not _is_uniform(x):
            return False
        weights = (y.const_value for y in self._model.graph.initializers.values() if y is not x)
        alike = (y for y in weights if y and (y.shape, y.dtype) == (data.shape, data.dtype))
        return not any(np.array_equal(y.numpy(), data.numpy()) for y in alike)

    @cached_property
    def _is_from_torchscript(self) -> bool:
        """Whether TorchScript's export is untouched. Optimizers add shapes or domains."""
        model = self._model
        inner = (y for node in model.graph for y in node.outputs if not y.is_graph_output())
        is_plain = len(model.opset_imports) == 1 and all(y.shape is None for y in inner)
        return model.producer_name == "pytorch" and is_plain

    def _layer(self, x: ir.Value, node: ir.Node, scopes: set[str]) -> Hashable:
        """A layer is known by its other weight, and else by the name of its node."""
        if not (scope := _scope(node)):
            return None
        if is_standard(node, *_LAYERS) and _weight(node) is x:
            bias = _bias(node)
            if bias is not None and not is_made_up(bias.name or ""):
                # A deep copy's bias equals the original's. Layers with different ones were tied.
                return _plain(bias.name) if aliases(behind_identity(bias)) else None
            if not (self._is_fresh or _is_uniform(x)):
                return None
        else:
            layers = [node, *(node.predecessors() if is_standard(node, "Add") else ())]
            for layer in (layer for layer in layers if is_standard(layer, *_LAYERS)):
                if (weight := _weight(layer)) is not None:
                    return weight
        first_call = re.sub(r"_\d+$", "", scope)
        has_own = scope.strip("/").replace("/", ".") in self._modules
        return first_call if first_call in scopes and not has_own else scope

    @cached_property
    def _modules(self) -> set[str]:
        return {_plain(x.name).rpartition(".")[0] for x in all_values(self._model)}


def aliases(x: ir.Value) -> list[ir.Value]:
    """The TorchScript exporter leaves an Identity under the name of each weight that it dropped."""
    return [node.outputs[0] for node in x.consumers() if _is_alias(node)]


def _further_readers(node: ir.Node) -> list[ir.Node]:
    """The nodes that read a weight after `node` has only rearranged it."""
    if not is_standard(node, "Split", "Slice", "Transpose", "Reshape"):
        return []
    return [found for reader in node.successors() for found in _further_readers(reader) or [reader]]


def _is_alias(node: ir.Node) -> bool:
    if not is_standard(node, "Identity") or node.outputs[0].is_graph_output():
        return False
    # The TorchScript exporter numbers these nodes. A graph's author may copy a weight too.
    is_numbered = re.search(r"(^|/)Identity_\d+$", node.name or "")
    is_named = (node.outputs[0].name or "").endswith((".weight", ".bias"))
    return bool(is_numbered or is_named) and stored(node.inputs[0]) is not None


def _is_uniform(x: ir.Value) -> bool:
    return (data := stored(x)) is not None and is_uniform(data.numpy())


def _plain(name: str | None) -> str:
    """The forms of a decoder, which are joined into one model, have one name for a weight."""
    return _IN_JOINED_FILE.sub(r"\1", name or "")


def _scope(node: ir.Node) -> str:
    return (node.name or "").rpartition("/")[0]


def _weight(layer: ir.Node) -> ir.Value | None:
    x = layer.inputs[1] and behind_identity(layer.inputs[1])
    return x if stored(x) is not None else None


def _bias(layer: ir.Node) -> ir.Value | None:
    sums = (node for node in layer.successors() if is_standard(node, "Add"))
    candidates = [*layer.inputs[2:], *(x for node in sums for x in node.inputs)]
    return next((x for x in candidates if x and stored(behind_identity(x)) is not None), None)
