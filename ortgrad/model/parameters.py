"""Telling a model's parameters from its other constants.

A file does not say which is which. The evidence, from strongest to weakest, is how a tensor is
used, whether its numbers follow a formula, what the exporter recorded, and its name.
"""

import json
import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.graph import Graph, Origin
from ortgrad.model import contents
from ortgrad.model.batch_norms import frozen_batch_norm_constants
from ortgrad.model.provenance import FOLDED_FROM_KEY, KIND_KEY, signature, sources
from ortgrad.model.usages import (
    FREQUENCY,
    INPUT_SCALING,
    OUTPUT,
    QUANTIZATION,
    ROTARY,
    STATISTIC,
    Usage,
    usages,
)

PARAMETERS_KEY = "ortgrad.parameters"
"""Metadata of a graph that ortgrad wrote or edited: its parameters, as a JSON list."""

_SINUSOIDAL = "a rotary or sinusoidal table"
_TORCH_KINDS = {"PARAMETER": "a parameter in PyTorch", "BUFFER": "a buffer in PyTorch"}
_MOST_READ = 2**23  # elements; what is larger is an embedding or a layer, and stays on the disk
_WIDEST_HEAD = 512
_MADE_UP = re.compile(
    r"^(\w*coder\w*/)?"  # the file's role, where several are joined
    r"(onnx::\w+_|val_|_?v_?|const_?(fold_opt|axes|starts)?_*|ortshared_.*)?\d+(_\d+)?$"
    r"|Constant|_output_\d+$|^const_|/(Const|[xy])(_\d+)?:0$"
)
_LEARNED = re.compile(
    r"(^|[._/])(weights?|bias|gamma|beta|kernel|coefficient|intercepts|[wb])(_?\d+)?(:0)?$"
    r"|ReadVariableOp",
    re.IGNORECASE,
)
_LEARNED_SCALAR = re.compile(r"(^|[._/])(logit_scale|temperature|alpha)$")
_BUFFER = re.compile(
    r"(^|[._/])((running_|moving_|pixel_)?(mean|std|var|variance)|inv_freq|mask|eps|epsilon"
    r"|(cos|sin)_cached?|freqs_(cos|sin)|anchors?|anchor_grid)(:0)?$"
)


@dataclass(frozen=True)
class Decision:
    is_parameter: bool
    reason: str


def find_parameters(graph: Graph) -> list[str]:
    return [name for name, decision in decide(graph).items() if decision.is_parameter]


def decide(graph: Graph) -> dict[str, Decision]:
    """A decision for each float weight."""
    floats = {
        name: x.data for name, x in graph.weights.items() if x.is_float and x.data is not None
    }
    if (listed := listed_parameters(graph)) is not None:
        return {
            name: Decision(name in listed, f"{'' if name in listed else 'not '}listed in the file")
            for name in floats
        }
    model = graph.source_model
    origins = {name: graph.origins.get(name) for name in floats}
    used = {name: _usages(origin, model) for name, origin in origins.items()}
    has_layers = any(usage.kind == "layer" for found in used.values() for usage in found)
    detector = Detector(model, has_layers)
    return {name: detector(origins[name], data, used[name]) for name, data in floats.items()}


def rotary_tables(graph: Graph) -> set[str]:
    reasons = ROTARY.text, _SINUSOIDAL
    return {name for name, decision in decide(graph).items() if decision.reason in reasons}


def listed_parameters(graph: Graph) -> list[str] | None:
    text = graph.metadata.get(PARAMETERS_KEY)
    try:
        return None if text is None else [str(name) for name in json.loads(text)]
    except (ValueError, TypeError, RecursionError) as error:
        raise OrtgradError(
            f"The model's metadata {quoted(PARAMETERS_KEY)} is not a JSON list. Remove that entry."
        ) from error


def is_made_up(name: str) -> bool:
    """Whether an exporter chose this name, rather than the model's author."""
    return bool(_MADE_UP.search(name))


def value_of(origin: Origin | None) -> ir.Value | None:
    """None for a weight that is an attribute of another node than a Constant."""
    if isinstance(origin, tuple):
        return origin[0].outputs[0] if origin[0].op_type == "Constant" else None
    return origin


def _usages(origin: Origin | None, model: ir.Model) -> set[Usage]:
    if (value := value_of(origin)) is not None:
        return usages(value, model)
    if isinstance(origin, tuple) and origin[1] in ("coefficients", "intercepts"):
        return {Usage("layer", f"the {origin[1]} of a {origin[0].op_type}")}
    if isinstance(origin, tuple) and origin[0].op_type == "Scaler":
        return {Usage("setting", INPUT_SCALING.text)}
    return {Usage("setting", "a constant of an operator")}


class Detector:
    def __init__(self, model: ir.Model, has_layers: bool = True) -> None:
        self.model, self.has_layers = model, has_layers
        self.from_pytorch = model.producer_name == "pytorch"
        # The module's parameters, which PyTorch's newer exporter lists.
        self.declared = {x.name for x in signature(model).values() if x.kind == "PARAMETER"}
        self.of_frozen_batch_norms = set() if self.declared else frozen_batch_norm_constants(model)

    def is_parameter(self, initializer: ir.Value) -> bool:
        data = initializer.const_value
        assert data is not None
        return self(initializer, data, usages(initializer, self.model)).is_parameter

    def _torch_kind(self, value: ir.Value) -> str | None:
        if self.declared and value.metadata_props.get(FOLDED_FROM_KEY):
            return "CONSTANT" if self.declared.isdisjoint(sources(value)) else "PARAMETER"
        return value.metadata_props.get(KIND_KEY)

    def __call__(
        self, origin: Origin | None, data: ir.TensorProtocol, used: set[Usage]
    ) -> Decision:
        if not used or not data.size:
            return Decision(False, "it is empty" if used else "nothing reads it")
        order = ("layer", "norm", "table", "state", "operand", "setting")
        usage = min(used, key=lambda usage: (order.index(usage.kind), usage.text))
        for fixed in used & {STATISTIC, QUANTIZATION}:
            merged = "" if usage.kind == "setting" else f", stored together with {usage.text}"
            return Decision(False, fixed.text + merged)
        value = value_of(origin)
        if value in self.of_frozen_batch_norms and usage.kind != "norm":
            return Decision(False, "the scale or shift of a frozen BatchNorm")
        kind = value and self._torch_kind(value)
        if value is None or (usage.kind == "setting" and kind != "PARAMETER"):
            return Decision(usage.kind != "setting", usage.text)

        name = value.name or ""
        is_named = value.is_initializer() and not is_made_up(name)
        is_plain_layer = usage.kind == "layer" and value.is_initializer() and data.size > 1
        array = None if is_plain_layer or data.size > _MOST_READ else data.numpy()
        if array is not None and (formula := _formula(array, used, usage)):
            return Decision(False, formula)
        is_long_table = data.size > _MOST_READ and data.shape.numpy()[-1] <= _WIDEST_HEAD
        if is_long_table and usage.kind != "layer" and contents.is_sinusoidal(data.numpy()):
            return Decision(False, _SINUSOIDAL)
        # The row of an empty EmbeddingBag is folded from the table, of which it has only the width.
        is_folded = FOLDED_FROM_KEY in value.metadata_props
        if is_folded and used == {OUTPUT} and array is not None and not array.any():
            return Decision(False, "a result that is all zeros")
        if kind:
            return Decision(kind == "PARAMETER", _TORCH_KINDS.get(kind, "a constant in PyTorch"))
        if is_named and usage.kind not in ("layer", "norm") and _BUFFER.search(name):
            return Decision(False, "named like a statistic, a mask or a table")
        if _LEARNED.search(name) and (is_named or not self.from_pytorch):
            return Decision(True, "named like a weight" if usage.kind == "operand" else usage.text)
        if array is None:
            return Decision(True, usage.text)
        if usage == INPUT_SCALING and self.has_layers:
            return Decision(False, usage.text)
        if array.size == 1:
            return self._of_one_number(value, array, usage)
        return self._of_many(value, array, usage)

    def _of_one_number(self, value: ir.Value, array: Array, usage: Usage) -> Decision:
        name = value.name or ""
        if 0 < abs(float(array.item())) <= 1e-4 and contents.is_round(array):
            return Decision(False, "an epsilon")
        if value.is_initializer():
            if usage.kind == "layer" and array.ndim:
                return Decision(True, usage.text)
            if not is_made_up(name) and not self.declared:
                # PyTorch's older exporter stores a plain number in a Constant node.
                if self.from_pytorch or _LEARNED_SCALAR.search(name):
                    return Decision(True, "a scalar that the model's author named")
                if array.ndim and not contents.is_round(array):
                    return Decision(True, "a named number that is not round")
        elif usage.kind == "layer" and array.ndim and not contents.is_round(array):
            return Decision(True, usage.text)
        return Decision(False, "a scalar constant")

    def _of_many(self, value: ir.Value, array: Array, usage: Usage) -> Decision:
        is_named = not is_made_up(value.name or "") and not self.declared
        if contents.is_uniform(array):
            # TorchScript's exporter makes initializers only of parameters, folded or not.
            is_folded = self.from_pytorch and not self.declared and value.is_initializer()
            if usage.kind == "state" and not (is_named and self.from_pytorch):
                return Decision(False, "a constant initial state")
            if not (is_named or (is_folded and "Constant" not in (value.name or ""))):
                return Decision(False, "a filler: all its elements are equal")
        elif usage.kind not in ("layer", "norm") and not is_named and contents.is_whole(array):
            return Decision(False, "a table of whole numbers")
        elif usage.kind == "operand" and self.from_pytorch and not value.is_initializer():
            return Decision(False, "a constant in the module's code")
        return Decision(True, usage.text)


def _formula(array: Array, used: set[Usage], usage: Usage) -> str | None:
    """What the numbers are, if they are plainly not learned."""
    with np.errstate(all="ignore"):
        if usage.kind in ("operand", "table") and contents.is_mask(array):
            return "a mask"
        if not np.isfinite(array).all():
            return "it holds infinities or NaN"
        if FREQUENCY in used and contents.are_frequencies(array):
            return "rotary or sinusoidal frequencies"
        if usage.kind in ("operand", "table") and contents.is_sinusoidal(array):
            return _SINUSOIDAL
    return None
