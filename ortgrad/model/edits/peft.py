"""Adapters in the folder of Hugging Face's PEFT, which Transformers and vLLM load."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path, reading
from ortgrad.folders import Destination, recover
from ortgrad.graph.names import listing
from ortgrad.model.edits.adapter import Adapter
from ortgrad.model.edits.branches import Pair
from ortgrad.model.edits.layers import Layer
from ortgrad.model.edits.lora import AdaptableLayer, LoRA
from ortgrad.model.edits.model import EditedModel
from ortgrad.model.parameters import is_made_up
from ortgrad.model.weights import stored
from ortgrad.tensor_files import as_json, open_tensors, write_tensors

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEYS = {
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "lora_magnitude": "lora_magnitude_vector",
}
# Any other option that is on may change what an adapter computes, or the base that it needs.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
    # What these choose shows in the saved tensors, each of which must find its place.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out"),
    # These act only through another option.
    *("init_lora_weights", "eva_config", "corda_config", "astra_config", "loftq_config"),
    *("lora_ga_config", "megatron_core", "qalora_group_size"),
    # These say where the adapter is from, or how PEFT loads it.
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config"),
}
# The initialisations that leave the base alone. PiSSA, for one, subtracts its adapter from it.
_KNOWN_INITIALISATIONS = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
# The types of onnxruntime-genai's builder that keep the layers of Transformers, and the norms too.
_SAME_NORMS = "llama|mistral|qwen2|qwen3|granite|smollm3"
_SAME_LAYERS = f"{_SAME_NORMS}|gemma|gemma2|gemma3_text|olmo|nemotron"
_OF_A_NODE = re.compile(r"\.(MatMul\.weight|Add\.bias)$")  # the builder's names
_LAST_NORM = re.compile(r"^model\.layers\.\d+\.final_norm_layernorm\.")
_OWN_FORMAT = "Export the adapter in ortgrad's own format, or export the merged model."


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter under PEFT's names. `of` translates those to a model's names."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Array]

    @staticmethod
    def load(folder: StrPath) -> "PeftAdapter":
        recover(folder)
        path = Path(folder, CONFIG)
        try:
            with reading(path, "adapter"):
                config = {**json.loads(path.read_bytes())}
        except (ValueError, TypeError, RecursionError) as error:
            raise OrtgradError(f"{quoted(path)} holds no JSON object. Get it again.") from error
        if unknown := _unknown_in(config):
            raise OrtgradError(
                f"{quoted(folder)} uses {listing(unknown)}, and ortgrad reads only LoRA, rsLoRA "
                "and DoRA of one rank, on an unchanged base. Merge it with PEFT, and export it."
            )
        with open_tensors(Path(folder, WEIGHTS), "adapter") as file:
            keys = file.keys()
            return PeftAdapter(config, {k.removeprefix(_PREFIX): file.get_tensor(k) for k in keys})

    def of(
        self, layers: Sequence[AdaptableLayer], weights: Sequence[str], kind: str | None
    ) -> Adapter:
        """`kind` is the model's type, if onnxruntime-genai's builder made it."""
        _check_kind(kind, _SAME_LAYERS)
        known = {x.module: x for layer, parts in layers for x in (layer, *parts)}
        others = {_in_pytorch(name): name for name in weights}
        found: dict[str, Array] = {}
        adapted: dict[str, None] = {}
        for key, array in self.tensors.items():
            module, _, suffix = key.rpartition(".lora_")
            own = next((own for own, theirs in _KEYS.items() if theirs == f"lora_{suffix}"), None)
            if own is None:
                found[others[_counterpart(key, others)]] = array
                _check_kind(kind, _SAME_NORMS)
            else:
                layer: Layer = known[_counterpart(module, known)]
                found[f"{layer.name}.{own}"], adapted[layer.name] = _transposed(array), None
        get = self.config.get
        options = get("lora_dropout") or 0.0, bool(get("use_rslora")), bool(get("use_dora"))
        lora = LoRA(get("r", 8), get("lora_alpha", 8), list(adapted), *options)
        return Adapter(lora, None, found)


def write_peft(
    model: EditedModel, lora: LoRA, weights: Mapping[str, Array], folder: StrPath
) -> None:
    if model.head:
        raise OrtgradError("PEFT's model lacks the new head. Export the adapter without format.")
    graph, kind = model.graph, model.folder.genai_type if model.folder else None
    _check_kind(kind, _SAME_LAYERS)
    pairs = {pair.down: pair for branch in model.branches for pair in branch.pairs}.values()
    modules = [module for pair in pairs for module in pair.modules]
    if unnamed := [x for x in modules if is_made_up(x) or modules.count(x) > 1]:
        raise OrtgradError(
            f"The file does not say which layer of PyTorch {listing(unnamed)} was. {_OWN_FORMAT}"
        )
    tensors = dict(item for pair in pairs for item in _tensors_of(pair, weights))
    adapters = set(model.added.adapters)
    beside = {name.rpartition(".")[0] or name: name for name in weights if name not in adapters}
    for module, name in beside.items():  # PEFT saves whole modules
        _check_kind(kind, _SAME_NORMS)
        is_named = name.endswith((".weight", ".bias")) and not _OF_A_NODE.search(name)
        if not is_named or module in modules:
            raise OrtgradError(
                f"PEFT has no place for {quoted(name)} beside these adapters. {_OWN_FORMAT}"
            )
        for own in graph.weights.keys() & {f"{module}.weight", f"{module}.bias"}:
            tensors[_in_pytorch(own)] = weights[own] if own in weights else stored(graph, own)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if kind else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": modules,
        "modules_to_save": [_in_pytorch(x).rpartition(".")[0] for x in beside.values()] or None,
    }
    arrays = {_PREFIX + key: np.ascontiguousarray(array) for key, array in tensors.items()}
    with peft_destination(folder).replacing() as staged:
        (staged / CONFIG).write_text(as_json(config) + "\n", encoding="utf-8")
        write_tensors(staged / WEIGHTS, arrays, {"format": "pt"})


def peft_destination(folder: StrPath) -> Destination:
    return Destination(as_path(folder), [Path(name) for name in FILES], kind="adapter")


def _unknown_in(config: Mapping[str, Any]) -> list[str]:
    if config.get("peft_type") != "LORA":
        return [str(config.get("peft_type"))]
    unknown = [name for name, value in config.items() if value and name not in _KNOWN_OPTIONS]
    start = str(config.get("init_lora_weights") or False)
    return unknown if start.lower() in _KNOWN_INITIALISATIONS else [start, *unknown]


def _tensors_of(pair: Pair, weights: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """The one adapter of a fused layer is three in PEFT, which start out with the same `A`."""
    for module, columns in pair.modules.items():
        for name, key in zip(pair.weights, _KEYS.values(), strict=False):
            whole = columns is None or name == pair.down
            yield f"{module}.{key}", _transposed(weights[name][... if whole else (..., columns)])


def _transposed(array: Array) -> Array:
    """PyTorch keeps a matrix as [outputs, inputs], and a kernel as ONNX does."""
    return array.T if array.ndim == 2 else array


def _in_pytorch(name: str) -> str:
    return _LAST_NORM.sub("model.norm.", name)


def _counterpart(name: str, known: Mapping[str, object]) -> str:
    """The model may have been exported, or adapted, inside of another module."""
    if name in known:
        return name
    found = [own for own in known if own.endswith(f".{name}") or name.endswith(f".{own}")]
    if len(found) != 1:
        raise OrtgradError(
            f"The adapter does not fit this model, which has no place for {quoted(name)}. "
            "Apply it to an export of the model that it was trained on."
        )
    return found[0]


def _check_kind(kind: str | None, known: str) -> None:
    if kind is not None and not re.fullmatch(known, kind):
        raise OrtgradError(
            f"onnxruntime-genai's builder rearranges the weights of a {quoted(kind)} model, so "
            "they are not PEFT's. Export the model with Optimum, or keep to ortgrad's own adapters."
        )
