"""Writing adapters as PEFT's folder."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import StrPath, as_path
from ortgrad.folders import Destination
from ortgrad.graph.names import listing
from ortgrad.model.edits import matrices, peft
from ortgrad.model.edits.branches import Pair
from ortgrad.model.edits.layers import Place, float_weight
from ortgrad.model.edits.lora import LoRA
from ortgrad.model.edits.model import EditedModel
from ortgrad.model.edits.modules import Modules
from ortgrad.model.edits.rounds import Term, stacked
from ortgrad.model.parameters import is_made_up
from ortgrad.model.weights import stored
from ortgrad.settings.configs import Configs
from ortgrad.settings.files import OF_TOKENIZER
from ortgrad.tensor_files import as_json, write_tensors

_OWN_FORMAT = "Export the adapter in ortgrad's own format, or export the merged model."

_Piece = tuple[Pair, Place, slice]
"""An adapter, some outputs of a module, and the columns of the adapter's `B` that change them."""


def write_peft(
    model: EditedModel, lora: LoRA, weights: Mapping[str, Array], folder: StrPath
) -> None:
    if model.head:
        raise OrtgradError("PEFT's model lacks the new head. Export the adapter without format.")
    peft.check_family(model.files)
    configs = Configs(model.files)
    modules = Modules.of(model.graph.source_model, configs)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if configs.genai.values else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
    }
    pieces = _pieces(model)
    tensors = _adapters(pieces, lora, weights, config)
    tensors |= _token_rows(model, modules, pieces, weights, config)
    tensors |= _other_weights(model, modules, pieces, weights, config)
    arrays = {peft.PREFIX + key: np.ascontiguousarray(array) for key, array in tensors.items()}
    metadata = {"format": "pt"} | ({peft.CONTINUES: "true"} if model.setup.continues else {})
    files = model.files.only(*OF_TOKENIZER) if model.setup.tokens else {}
    tokenizer = {Path(name.removeprefix("onnx/")): file for name, file in files.items()}
    with peft_destination(folder, tokenizer).replacing() as staged:
        (staged / peft.CONFIG).write_text(as_json(config) + "\n", encoding="utf-8")
        write_tensors(staged / peft.WEIGHTS, arrays, metadata)
        for name, file in tokenizer.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(file.content)


def peft_destination(folder: StrPath, beside: Collection[Path] = ()) -> Destination:
    return Destination(as_path(folder), [*map(Path, peft.FILES), *beside], kind="adapter")


def _pieces(model: EditedModel) -> dict[str, list[_Piece]]:
    """The adapters of each module."""
    found: defaultdict[str, list[_Piece]] = defaultdict(list)
    pairs = {x.up: x for branch in model.branches for x in branch.pairs if x.places}
    for pair in pairs.values():
        start = 0
        for place in pair.places:
            found[place.module].append((pair, place, slice(start, start + len(place.outputs))))
            start += len(place.outputs)
    unnamed = [x for x, own in found.items() if len({y.outputs for _, y, _ in own}) < len(own)]
    if unnamed := [*filter(is_made_up, found), *unnamed]:
        raise OrtgradError(
            f"The file does not say which layer of PyTorch {listing(unnamed)} was. {_OWN_FORMAT}"
        )
    return found


def _adapters(
    pieces: Mapping[str, Sequence[_Piece]],
    lora: LoRA,
    weights: Mapping[str, Array],
    config: dict[str, Any],
) -> dict[str, Array]:
    """A fused layer's adapter becomes one for each of its modules, all with the same `A`."""
    tensors, ranks, alphas = dict[str, Array](), {}, {}
    for module, own in pieces.items():
        pair, place, _ = own[0]
        a, b = weights[pair.down], weights[pair.up]
        if a.ndim == 2:
            a, b = _joined(own, weights)
        keys, rank = peft.FACTORS[pair.of_embedding], b.shape[0 if b.ndim == 2 else 1]
        tensors |= {
            f"{module}.{key}": peft.transposed(x) for key, x in zip(keys, (a, b), strict=True)
        }
        if pair.magnitude:
            if sum(len(x.outputs) for _, x, _ in own) < place.width:
                raise OrtgradError(f"PEFT's DoRA needs all of {quoted(module)}. {_OWN_FORMAT}")
            in_order = sorted(own, key=lambda piece: piece[1].outputs.start)
            lengths = [weights[x.magnitude or ""][columns] for x, _, columns in in_order]
            tensors[f"{module}.{peft.MAGNITUDE}"] = np.concatenate(lengths)
        if not place.is_linear and (lora.dora or lora.dropout):
            raise OrtgradError(f"PEFT has no DoRA or dropout for {quoted(module)}. {_OWN_FORMAT}")
        alpha = round(pair.scale * (rank**0.5 if lora.rslora else rank), 10)
        ranks[module], alphas[module] = rank, alpha
    config["target_modules"] = [x for x, own in pieces.items() if own[0][1].is_linear]
    if routers := [f"{x}.weight" for x, own in pieces.items() if not own[0][1].is_linear]:
        config["target_parameters"] = routers
    for option, values, usual in ("rank", ranks, "r"), ("alpha", alphas, "lora_alpha"):
        others = {
            x if f"{x}.weight" not in routers else f"{x}.weight": n for x, n in values.items()
        }
        config[f"{option}_pattern"] = {
            f"^{re.escape(name)}": n for name, n in others.items() if n != config[usual]
        }
    return tensors


def _joined(pieces: Sequence[_Piece], weights: Mapping[str, Array]) -> tuple[Array, Array]:
    """The one adapter of a module, with the first piece's scale. The ranks of several add up."""
    scale, width, terms = pieces[0][0].scale, pieces[0][1].width, []
    for pair, place, columns in pieces:
        up = weights[pair.up]
        b = np.zeros((len(up), width), up.dtype)
        b[:, place.outputs] = up[:, columns] * (pair.scale / scale)
        terms.append(Term(pair.down, weights[pair.down], b))
    a, (b,) = stacked([terms], [width])
    return a, b


def _token_rows(
    model: EditedModel,
    modules: Modules,
    adapted: Collection[str],
    weights: Mapping[str, Array],
    config: dict[str, Any],
) -> dict[str, Array]:
    """PEFT holds the rows themselves, and lets a tied last layer follow the embedding."""
    layers, tensors, indices = {x.module: x for x in modules.whole}, {}, {}
    with_rows = {name for rows in model.rows for name in rows.modules}
    for rows in model.rows:
        layer = layers[name := rows.modules[0]]
        is_parted = layer in modules.tables and any(
            x.module not in with_rows for x in modules.heads
        )
        if is_made_up(name) or {*rows.modules} & {*adapted} or (is_parted and model.setup.was_tied):
            raise OrtgradError(
                f"PEFT has no place for the token rows of {listing(rows.modules)} beside the "
                f"adapter or the copy that the vocabulary has too. {_OWN_FORMAT}"
            )
        values = matrices.rows(layer, rows.indices) + weights[rows.weight]
        tensors[f"{name}.{peft.TOKEN_ROWS}"], indices[name] = values, list(rows.indices)
    config["trainable_token_indices"] = indices or None
    return tensors


def _other_weights(
    model: EditedModel,
    modules: Modules,
    adapted: Collection[str],
    weights: Mapping[str, Array],
    config: dict[str, Any],
) -> dict[str, Array]:
    """PEFT saves whole modules, so a trained bias takes its layer's weight along."""
    graph, vocabulary = model.graph, [*modules.tables, *modules.heads]
    with_rows = {name for rows in model.rows for name in rows.modules}

    def value(name: str) -> Array:
        return weights[name] if name in weights else stored(graph, name)

    places: defaultdict[str, dict[str, str]] = defaultdict(dict)  # each module's weights
    offsets, layers = {}, {}
    for name, theirs, offset in modules.other_weights():
        module, _, kind = theirs.rpartition(".")
        places[module][kind], offsets[name] = name, offset
    for layer in (x for x in modules.whole if not x.is_convolution and not is_made_up(x.module)):
        if layer.place and layer.place.is_whole and layer.place.is_linear:
            places[layer.module]["weight"], layers[layer.module] = layer.weight.name or "", layer
    others = weights.keys() - {*model.added.adapters, *(rows.weight for rows in model.rows)}
    tensors, saved = {}, []
    for module, own in places.items():
        if others.isdisjoint(own.values()):
            continue
        wrapper = "base_layer." * (module in adapted)
        wrapper = "token_adapter.base_layer." if module in with_rows else wrapper
        # Under a wrapper PEFT overwrites the base's own weight, and so a tied layer's too.
        if wrapper and not (model.setup.replaced and layers.get(module) in vocabulary):
            raise _no_place(next(name for name in own.values() if name in others))
        saved += [module] * (not wrapper)
        for kind, name in own.items():
            if name in offsets:
                array = value(name) - offsets[name]
            elif not float_weight((layer := layers[module]).node):
                array = matrices.rows(layer, range(matrices.sizes(layer)[0]))
            elif peft.is_as_in_pytorch(layer, modules):
                array = value(name)
            else:
                array = matrices.turned(layer, value(name))
            tensors[f"{module}.{wrapper}{kind}"] = array
    for name in others - {name for own in places.values() for name in own.values()}:
        raise _no_place(name)
    config["modules_to_save"] = saved or None
    keys = [f"{x.module}.weight" for x in (*modules.tables[:1], *modules.heads[:1])]
    if model.setup.was_tied and tensors.keys() >= {*keys}:
        config["ensure_weight_tying"] = np.array_equal(tensors[keys[0]], tensors[keys[-1]])
    return tensors


def _no_place(name: str) -> OrtgradError:
    return OrtgradError(
        f"PEFT has no place for {quoted(name)} beside these adapters. {_OWN_FORMAT}"
    )
