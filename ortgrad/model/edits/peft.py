"""Reading adapters from the folder of Hugging Face's PEFT, which Transformers and vLLM load."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, reading
from ortgrad.folders import recover
from ortgrad.graph.names import as_patterns, listing
from ortgrad.model.edits import matrices
from ortgrad.model.edits.adapter import Adapter, Setup
from ortgrad.model.edits.branches import Branch, Pair
from ortgrad.model.edits.families import FAMILIES
from ortgrad.model.edits.layers import Layer, float_weight
from ortgrad.model.edits.lora import LoRA, by_pattern
from ortgrad.model.edits.modules import QUANTIZATION_ERROR, Modules
from ortgrad.model.edits.tokens import TokenRows
from ortgrad.settings import Files
from ortgrad.settings.configs import Configs
from ortgrad.settings.files import OF_TOKENIZER
from ortgrad.settings.vocabulary import token_ids
from ortgrad.tensor_files import open_tensors

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
CONTINUES = "ortgrad.continues"
"""In the metadata of the weights, where `Setup.continues` holds."""
MAGNITUDE, TOKEN_ROWS = "lora_magnitude_vector", "token_adapter.trainable_tokens_delta"
FACTORS = {
    False: ("lora_A.weight", "lora_B.weight"),
    True: ("lora_embedding_A", "lora_embedding_B"),
}
"""The names of an adapter's tensors, by whether it is an embedding's."""

_OF_ADAPTERS = *FACTORS[False], *FACTORS[True], MAGNITUDE
_KEY = re.compile(
    rf"(.*?)\.({'|'.join(_OF_ADAPTERS)}|{TOKEN_ROWS}|(token_adapter\.)?(base_layer\.)?\w+)"
)
_DECODER = re.compile(r"^(model\.)?language_model\.(model\.)?")
# Any other option that is on may change what an adapter computes, or the base that it needs.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices", "ensure_weight_tying"),
    # What these choose shows in the saved tensors, each of which must find its place.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "modules_to_tie", "target_parameters", "bias", "fan_in_fan_out"),
    # These act only through another option.
    *("init_lora_weights", "eva_config", "corda_config", "astra_config", "loftq_config"),
    *("lora_ga_config", "megatron_core", "qalora_group_size"),
    # These say where the adapter is from, or how PEFT loads it.
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config"),
}
# The initialisations that leave the base alone. PiSSA, for one, subtracts its adapter from it.
_KNOWN_INITIALISATIONS = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
_MERGE = "Merge it with PEFT, and export the merged model."


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter under PEFT's names. `plan` gives the edits it needs, and `weights` fills them.

    Attributes:
        tensors: By module, and by the rest of their names.
        tokenizer: The files of the tokenizer that was saved with it, if any.
    """

    config: Mapping[str, Any]
    tensors: Mapping[str, Mapping[str, Array]]
    tokenizer: Files
    continues: bool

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
                f"and DoRA, on an unchanged base. {_MERGE}"
            )
        tensors: defaultdict[str, dict[str, Array]] = defaultdict(dict)
        with open_tensors(Path(folder, WEIGHTS), "adapter") as file:
            keys, continues = file.keys(), CONTINUES in (file.metadata() or {})
            for key in keys:
                if (parts := _KEY.fullmatch(key.removeprefix(PREFIX))) is None:
                    raise _no_place(key)
                tensors[parts[1]][parts[2]] = file.get_tensor(key)
        return PeftAdapter(config, tensors, Files.read(Path(folder), OF_TOKENIZER), continues)

    def plan(self, modules: Modules, files: Files) -> Adapter:
        """The options and the edits. The adapter has no weights yet."""
        check_family(files)
        lora, named = self._options(), self._by_own_names(modules)
        if left_out := len(self.tensors) - len(named):
            logging.getLogger("ortgrad").info(
                "%d of the adapter's modules are outside the text decoder, and unused.", left_out
            )
        layers = {x.module: x for x in modules.whole if not x.is_convolution}
        vocabulary = {x.module for x in (*modules.tables, *modules.heads)}
        to_save = as_patterns(self.config.get("modules_to_save"), "module")
        to_save += as_patterns(self.config.get("modules_to_tie"), "module")
        ranks, alphas, rows, saved, replaced, size = {}, {}, {}, [], [], 0
        for name, (theirs, tensors) in named.items():
            if not tensors.keys().isdisjoint(_OF_ADAPTERS):
                a = tensors.get(FACTORS[False][0], tensors.get(FACTORS[True][0]))
                if a is None or a.ndim < 2:
                    raise _misfit(theirs)
                if name in vocabulary and lora.ensure_weight_tying and modules.tied_heads:
                    raise OrtgradError(
                        f"The adapter uses ensure_weight_tying for LoRA on {quoted(theirs)}, and "
                        f"ortgrad cannot tie adapters. {_MERGE}"
                    )
                is_grouped = a.ndim > 2  # a convolution's A has the rank once for each group
                rank = by_pattern(lora.rank_pattern, [theirs], lora.rank) if is_grouped else len(a)
                ranks[name], alphas[name] = (
                    rank,
                    by_pattern(lora.alpha_pattern, [theirs], lora.alpha),
                )
            if TOKEN_ROWS in tensors and (indices := _indices(lora, theirs)):
                rows[name] = indices
                size = max(size, max(indices) + 1) if name in vocabulary else size
            elif TOKEN_ROWS in tensors and layers.get(name) not in modules.tied_heads:
                raise _misfit(theirs)
            matrix = _base_of(tensors).get("weight")
            is_plain = not tensors.keys().isdisjoint(["weight", "bias"])
            if is_plain and any(f"{x}." in f"{theirs}." for x in to_save):
                saved.append(name)
            elif matrix is not None and name in layers:
                replaced += [name] * ("weight" in tensors or not _is_same(layers[name], matrix))
            if matrix is not None and name in vocabulary and matrix.ndim:
                size = max(size, len(matrix))
        known = token_ids(files) if self.tokenizer else {}
        added = {x: n for x, n in token_ids(self.tokenizer).items() if known and x not in known}
        has_rows = max([size, *(table.shape[0] for table in modules.tables)])
        added = {x: added[x] for x in sorted(added, key=added.__getitem__) if added[x] < has_rows}
        lora = replace(
            lora,
            targets=list(ranks),
            rank_pattern={f"^{re.escape(x)}": n for x, n in ranks.items() if n != lora.rank},
            alpha_pattern={f"^{re.escape(x)}": n for x, n in alphas.items() if n != lora.alpha},
            modules_to_save=saved,
            trainable_token_indices=rows or None,
        )
        setup = Setup(False, self.continues, added, size or None, replaced)
        return Adapter(lora, None, {}, setup=setup)

    def weights(
        self,
        modules: Modules,
        branches: Sequence[Branch],
        rows: Sequence[TokenRows],
        whole: Collection[str],
    ) -> dict[str, Array]:
        """By the names in the model, which has had the edits of `plan`.

        `whole` are the modules whose matrices the adapter replaces.
        """
        by_name = self._by_own_names(modules)
        named = {name: tensors for name, (_, tensors) in by_name.items()}
        found: dict[str, Array] = {}
        for pair in (pair for branch in branches for pair in branch.pairs if pair.places):
            found |= _weights_of(pair, named[pair.places[0].module])
        layers = {x.module: x for x in modules.whole if not x.is_convolution}
        others = {theirs: (name, offset) for name, theirs, offset in modules.other_weights()}
        for module, tensors in named.items():
            for kind, array in _base_of(tensors).items():
                if (key := f"{module}.{kind}") in others:
                    name, offset = others[key]
                    found[name] = _wide(array) + offset
                elif kind != "weight" or module not in layers:
                    raise _no_place(key)
                elif module in whole:
                    layer = layers[module]
                    found[layer.weight.name or ""] = _as_stored(layer, array, modules)
        for own in rows:
            layer, values = layers[own.modules[0]], named.get(own.modules[0], {}).get(TOKEN_ROWS)
            if values is None:
                continue
            indices = _indices(self._options(), by_name[layer.module][0])
            if values.shape != (len(indices), matrices.sizes(layer)[1]):
                raise _misfit(layer.module)
            if (new := found.get(layer.weight.name or "")) is None:
                base = matrices.rows(layer, indices)
            else:
                base = matrices.turned(layer, new)[list(indices)]
            found[own.weight] = _wide(values) - base
        return found

    def _options(self) -> LoRA:
        get = self.config.get
        return LoRA(
            get("r", 8),
            get("lora_alpha", 8),
            dropout=get("lora_dropout") or 0.0,
            rslora=bool(get("use_rslora")),
            dora=bool(get("use_dora")),
            rank_pattern=get("rank_pattern"),
            alpha_pattern=get("alpha_pattern"),
            ensure_weight_tying=bool(get("ensure_weight_tying")),
            trainable_token_indices=get("trainable_token_indices"),
        )

    def _by_own_names(self, modules: Modules) -> dict[str, tuple[str, Mapping[str, Array]]]:
        """For each module of the model, its name in the adapter and its tensors there."""
        names = [x.module for layer, parts in modules.layers for x in (layer, *parts) if x.place]
        names += [x.module for x in modules.embeddings]
        names += [theirs.rpartition(".")[0] for _, theirs, _ in modules.other_weights()]
        known = {_DECODER.sub("model.", name): name for name in names}
        has_towers = modules.family is not None and any(map(_DECODER.match, self.tensors))
        return {
            known[_counterpart(_DECODER.sub("model.", theirs), known)]: (theirs, tensors)
            for theirs, tensors in self.tensors.items()
            if not has_towers or _DECODER.match(theirs) or theirs == "lm_head"
        }


def check_family(files: Files) -> None:
    kind = Configs(files).genai.get("type", str)
    if kind is not None and kind not in FAMILIES:
        raise OrtgradError(
            f"onnxruntime-genai's builder rearranges the weights of a {quoted(kind)} model, so "
            "they are not PEFT's. Export the model with Optimum, or keep to ortgrad's own adapters."
        )


def is_as_in_pytorch(layer: Layer, modules: Modules) -> bool:
    """A Gemm that has kept its weight's name has kept its layout too, even that of a `Conv1D`."""
    is_named = layer.weight.name == f"{layer.module}.weight" and layer not in modules.heads
    return is_named and layer.node.op_type == "Gemm"


def transposed(array: Array) -> Array:
    """PyTorch keeps a matrix as [outputs, inputs], and a kernel as ONNX does."""
    return array.T if array.ndim == 2 else array


def _unknown_in(config: Mapping[str, Any]) -> list[str]:
    if config.get("peft_type") != "LORA":
        return [str(config.get("peft_type"))]
    unknown = [name for name, value in config.items() if value and name not in _KNOWN_OPTIONS]
    if "experts" in str(config.get("target_parameters")):
        unknown.append("target_parameters for the experts")
    start = str(config.get("init_lora_weights") or False)
    return unknown if start.lower() in _KNOWN_INITIALISATIONS else [start, *unknown]


def _indices(lora: LoRA, module: str) -> Sequence[int]:
    indices = lora.trainable_token_indices or ()
    if isinstance(indices, Mapping):
        return next((own for name, own in indices.items() if module.endswith(name)), ())
    return indices


def _weights_of(pair: Pair, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """An adapter on a piece of a module takes the module's `A`, and its own outputs of the rest."""
    keys = *FACTORS[pair.of_embedding], *[MAGNITUDE] * bool(pair.magnitude)
    module, outputs = pair.places[0], [n for place in pair.places for n in place.outputs]
    if tensors.keys() & {*_OF_ADAPTERS} != {*keys}:
        raise _misfit(module.module)
    down, *others = (tensors[key] for key in keys)
    if any(array.shape[:1] != (module.width,) for array in others):
        raise _misfit(module.module)
    arrays = map(transposed, [down, *(array[outputs] for array in others)])
    return dict(zip(pair.weights, arrays, strict=True))


def _base_of(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """A module's own tensors, which PEFT saves with an adapter of the vocabulary too."""
    own = (key for key in tensors if key not in (*_OF_ADAPTERS, TOKEN_ROWS))
    return {key.rpartition(".")[2]: tensors[key] for key in own}


def _is_same(layer: Layer, matrix: Array) -> bool:
    """Whether the layer has this matrix, but for the rounding or the quantization of its export."""
    count, length = matrices.sizes(layer)
    if matrix.shape[1:] != (length,) or len(matrix) > count:
        return False
    if not matrices.is_readable(layer):
        return len(matrix) == count
    is_half = min(matrix.itemsize, layer.dtype.itemsize) < 4
    error = 2**-8 * is_half if float_weight(layer.node) else QUANTIZATION_ERROR
    return all(
        (
            np.linalg.norm(rows - _wide(matrix[at]), axis=1) <= error * np.linalg.norm(rows, axis=1)
        ).all()
        for at, rows in matrices.in_blocks(layer, len(matrix))
    )


def _as_stored(layer: Layer, matrix: Array, modules: Modules) -> Array:
    """Resizing in Transformers may have dropped the spare rows of a vocabulary, which stay here."""
    if is_as_in_pytorch(layer, modules):
        return matrix
    (count, length), of_tokens = matrices.sizes(layer), layer in (*modules.tables, *modules.heads)
    if matrix.shape[1:] != (length,) or (len(matrix) != count and not of_tokens):
        raise _misfit(layer.module)
    if len(matrix) < count:
        matrix = np.concatenate([_wide(matrix), matrices.rows(layer, range(len(matrix), count))])
    return np.ascontiguousarray(matrices.turned(layer, matrix))


def _wide(array: Array) -> Array:
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _counterpart(name: str, known: Mapping[str, object]) -> str:
    """The model may have been exported, or adapted, inside of another module."""
    if name in known:
        return name
    found = [own for own in known if own.endswith(f".{name}") or name.endswith(f".{own}")]
    if len(found) != 1:
        raise _no_place(name)
    return found[0]


def _no_place(name: str) -> OrtgradError:
    return OrtgradError(
        f"The adapter does not fit this model, which has no place for {quoted(name)}. "
        "Apply it to an export of the model that it was trained on, or merge it with PEFT."
    )


def _misfit(module: str) -> OrtgradError:
    return OrtgradError(
        f"The adapter's tensors for {quoted(module)} do not fit this model, or its own config. "
        "Apply it to an export of the model that it was trained on."
    )
