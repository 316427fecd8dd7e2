"""Changing a model for training, and exporting the result. See docs/changing-the-model.md.

What the exported file must hold too (a head, adapters, untied weights) is done to the user's own
model, which is then read as any other. What only training needs is done to the `Graph`.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count
from ortgrad.files import StrPath, reading
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.normalize import normalize
from ortgrad.graph.read import ModelLike
from ortgrad.model.classes import set_classes, set_columns
from ortgrad.model.edits.adapter import Adapter
from ortgrad.model.edits.branches import Branch, add_lora, in_training
from ortgrad.model.edits.caches import with_empty_caches
from ortgrad.model.edits.head import Head, add_head, resolved
from ortgrad.model.edits.inputs import store_inputs
from ortgrad.model.edits.lora import LoRA, adaptable, chosen
from ortgrad.model.edits.merging import make_switchable, merge
from ortgrad.model.edits.peft import PeftAdapter, write_peft
from ortgrad.model.edits.quantized import Quantization, with_float_copies
from ortgrad.model.export import overwrite, with_weights, written_back
from ortgrad.model.fingerprint import fingerprint
from ortgrad.model.folder import ModelFolder, read_with_folder
from ortgrad.model.notes import exporter_notes
from ortgrad.model.padding import PaddingIdx, with_padding
from ortgrad.model.parameters import PARAMETERS_KEY, find_parameters, listed_parameters
from ortgrad.model.repairs import BY_EVIDENCE, Repairs
from ortgrad.model.tie import Copy, copies, require_ties, tie, with_copies
from ortgrad.model.tie import chosen as chosen_copies
from ortgrad.model.untie import Parted, untie
from ortgrad.model.weights import stored

__all__ = [
    "Edits",
    "Head",
    "LoRA",
    "Repaired",
    "added_weights",
    "assign_frozen",
    "exported",
    "folder_of",
    "load_edited",
    "repaired",
    "save_adapter",
    "save_peft",
    "switchable",
    "with_repair_options",
]

logger = logging.getLogger("ortgrad")


@dataclass(frozen=True)
class Edits:
    """What is done to a model before it is trained.

    Attributes:
        lora: New adapters, or the path of saved ones, which bring their head with them.
        random_seed: For new weights.
        qat: Train float copies of a QDQ file's integer weights, and its scales.
        train_inputs: The first value of each input that is to be trained as a weight.
    """

    head: Head | None = None
    lora: LoRA | StrPath | None = None
    random_seed: int = 0
    qat: bool = False
    train_inputs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.qat and self.lora:
            raise OrtgradError("qat trains the integer weights, and LoRA freezes them. Choose one.")
        check_count("random_seed", self.random_seed, least=0)


@dataclass(frozen=True)
class Added:
    """The names of the weights that edits brought, and of those among them that are untrained."""

    head: Sequence[str] = ()
    adapters: Sequence[str] = ()
    drawn: Sequence[str] = ()
    inputs: Sequence[str] = ()


@dataclass(frozen=True)
class Repaired:
    """The `options` that the model was loaded with, or that its adapter brought, and the result."""

    options: Repairs
    tied: Sequence[Copy]
    parted: Parted


@dataclass(frozen=True)
class _Edited(Graph):
    head: Head | None = None
    lora: LoRA | None = None
    branches: Sequence[Branch] = ()
    repaired: Repaired = field(kw_only=True)
    added: Added = Added()
    folder: ModelFolder | None = None
    quantization: Quantization | None = None


def load_edited(
    model: ModelLike,
    edits: Edits = Edits(),
    as_graph: Callable[[ir.Model], Graph] = normalize,
    padding_idx: PaddingIdx | Literal[False] | None = None,
    repairs: Repairs = BY_EVIDENCE,
    trained: Callable[[Graph], Collection[str]] | None = None,
) -> Graph:
    """The graph to train. With `lora`, its parameters are the adapters and the head alone.

    `trained` picks weights in place of the parameters. A frozen matrix is left beside its copy.
    """
    head, lora = edits.head, edits.lora
    saved = peft = None
    if isinstance(lora, str | os.PathLike) and Path(lora).is_dir():
        peft, lora = PeftAdapter.load(lora), LoRA()
    elif isinstance(lora, str | os.PathLike):
        saved = Adapter.load(lora)
        if saved.head and isinstance(head, Head) and head.classes != saved.head.classes:
            raise OrtgradError(
                f"The adapter brings its own head, of {saved.head.classes} classes and not "
                f"{head.classes}. Leave out head, or export the adapted model and give that one."
            )
        lora, head = saved.lora, saved.head or head
        # An adapter holds both copies of a tied matrix, so they are still equal if they were tied.
        repairs = repairs.following(replace(saved.repairs, tie=None))
    if not isinstance(head, Head | None) or not isinstance(lora, LoRA | None):
        raise OrtgradError(
            "head is an ortgrad.Head, and lora an ortgrad.LoRA or an adapter's path."
        )
    (source, folder), rng = read_with_folder(model), np.random.default_rng(edits.random_seed)
    joined = folder.joined if folder else None
    if head and joined:
        raise OrtgradError(
            "A new head would replace what the decoder is served for. Leave out head, or name the "
            "encoder's .onnx file."
        )
    parted = untie(source, repairs.untie)
    inputs = store_inputs(source, edits.train_inputs) if edits.train_inputs is not None else []
    added: list[str] = []
    if head:
        before = as_graph(source)
        head = resolved(head, before)
        added = add_head(source, head, before.tensors[head.on or ""], rng)
        set_classes(source, None)  # they were those of the old outputs
    if saved and saved.classes:
        set_classes(source, saved.classes)
    if saved:
        set_columns(source, saved.columns)
    layers = adaptable(source, spare=added) if lora else []
    if peft:
        kind = folder.genai_type if folder else None
        saved = peft.of(layers, list(source.graph.initializers), kind)
        lora = saved.lora
    branches = add_lora(source, lora, chosen(layers, lora.targets), rng) if lora else []
    adapters = _weights_of(branches)
    drawn = [name for name in added + adapters if not saved or name not in saved.weights]
    graph = as_graph(source)
    if saved:
        _check_fit(saved, graph, adapters)
        graph = as_graph(written_back(graph, saved.weights))
    if lora:
        graph = in_training(graph, lora, branches)
    if joined:
        graph = joined.trained_part(graph)

    listed = [] if lora else listed_parameters(graph.metadata.get(PARAMETERS_KEY))
    quantization = None
    if edits.qat:
        listed = find_parameters(graph)
        graph, quantization = with_float_copies(graph)
        listed += quantization.parameters
    if listed is not None:
        graph = replace(
            graph,
            metadata={**graph.metadata, PARAMETERS_KEY: json.dumps(listed + added + adapters)},
        )
    graph = _Edited(
        **vars(with_padding(with_empty_caches(graph), padding_idx)),
        head=head,
        lora=lora,
        branches=branches,
        repaired=Repaired(repairs.repairs, (), parted),
        added=Added(added, adapters, drawn, inputs),
        folder=folder,
        quantization=quantization,
    )
    tied = _ties(graph, trained)
    graph = tie(replace(graph, repaired=replace(graph.repaired, tied=tied)), tied)
    for note in [] if lora else exporter_notes(graph):
        logger.info("%s", note)
    if saved:
        _warn_of_other_base(saved, graph)
    return graph


def assign_frozen(graph: Graph, weights: Mapping[str, Array]) -> None:
    """Change the model's own weights. Sessions that were made before keep the old ones."""
    assert isinstance(graph, _Edited)
    own = {n: np.array(x, graph.tensors[n].dtype.numpy()) for n, x in weights.items()}
    for name, array in own.items():
        graph.tensors[name].data = ir.Tensor(array, name=name)
    for name, array in with_copies(graph.repaired.tied, own).items():
        if name in graph.origins:
            overwrite(graph.origins[name], array, name)


def added_weights(graph: Graph) -> Added:
    assert isinstance(graph, _Edited)
    return graph.added


def repaired(graph: Graph) -> Repaired:
    assert isinstance(graph, _Edited)
    return graph.repaired


def with_repair_options(graph: Graph, options: Repairs) -> Graph:
    """For `detach` and `batch_norm`, which change no weight."""
    assert isinstance(graph, _Edited)
    return replace(graph, repaired=replace(graph.repaired, options=options))


def folder_of(graph: Graph) -> ModelFolder | None:
    return graph.folder if isinstance(graph, _Edited) else None


def exported(graph: Graph, weights: Mapping[str, Array], *, merge_lora: bool = True) -> ir.Model:
    """The user's model with the edits and these weights, in inference mode."""
    assert isinstance(graph, _Edited)
    if graph.quantization:
        weights = graph.quantization.for_file(graph, weights)
    model = with_weights(graph, with_copies(graph.repaired.tied, weights))
    if graph.lora and merge_lora:
        merge(model, graph.lora, graph.branches)
    return model


def save_adapter(
    graph: Graph,
    weights: Mapping[str, Array],
    path: StrPath,
    classes: Sequence[str] | None = None,
    columns: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write the adapters, the head and whatever else is in `weights`."""
    graph, lora, saved = _adapted(graph, weights)
    layers = (pair.layer for branch in graph.branches for pair in branch.pairs)
    lora = replace(lora, targets=list(dict.fromkeys(layers)))
    base, repairs = fingerprint(graph, saved), graph.repaired.options
    Adapter(lora, graph.head, saved, classes, columns, base, repairs).save(path)


def save_peft(graph: Graph, weights: Mapping[str, Array], folder: StrPath) -> None:
    graph, lora, saved = _adapted(graph, weights)
    if graph.head:
        raise OrtgradError("PEFT's model lacks the new head. Export the adapter without format.")
    pairs = {pair.down: pair for branch in graph.branches for pair in branch.pairs}
    kind = graph.folder.genai_type if graph.folder else None
    write_peft(graph, lora, list(pairs.values()), saved, kind, folder)


def switchable(graph: Graph, weights: Mapping[str, Array]) -> tuple[ir.Model, dict[str, Array]]:
    """The model from before training, with an optional input for each adapter, and their values."""
    graph, lora, saved = _adapted(graph, weights)
    if others := sorted(saved.keys() - _weights_of(graph.branches)):
        raise OrtgradError(
            f"An .onnx_adapter holds only LoRA's matrices, and not {listing(others)}. Export the "
            "merged model, or the adapter without format."
        )
    model = exported(graph, saved, merge_lora=False)
    return model, make_switchable(model, lora, graph.branches)


def _adapted(graph: Graph, weights: Mapping[str, Array]) -> tuple[_Edited, LoRA, dict[str, Array]]:
    """With all weights that the model's file lacks, or has other values of."""
    assert isinstance(graph, _Edited)
    if graph.lora is None:
        raise OrtgradError("There is no adapter to save. Train with lora=ortgrad.LoRA() (--lora).")
    added = listed_parameters(graph.metadata[PARAMETERS_KEY]) or []
    untrained = {name: stored(graph, name) for name in added}
    return graph, graph.lora, untrained | with_copies(graph.repaired.tied, weights)


def _weights_of(branches: Sequence[Branch]) -> list[str]:
    return [name for branch in branches for pair in branch.pairs for name in pair.weights]


def _ties(graph: _Edited, trained: Callable[[Graph], Collection[str]] | None) -> list[Copy]:
    wanted, parted = graph.repaired.options.tie, graph.repaired.parted
    if graph.folder and graph.folder.joined:  # each of its files holds the embedding
        return chosen_copies(graph, [x for x in copies(graph, parted) if x.of_embedding], True)
    if wanted is False or (wanted is None and graph.lora and trained is None):
        return []
    found = copies(graph, parted)
    if wanted is None and found:
        if (is_tied := _tie_word_embeddings(graph.folder)) is not None:
            found = [replace(x, is_tied=is_tied) if x.of_embedding else x for x in found]
        moving = {*(trained or find_parameters)(graph)}
        found = [copy for copy in found if moving & {copy.name, copy.original}]
    tied = chosen_copies(graph, found, wanted)
    if wanted is True:
        require_ties(graph, tied)
    return tied


def _tie_word_embeddings(folder: ModelFolder | None) -> bool | None:
    """As Transformers' settings have it, if they say."""
    if folder is None or not (config := folder.path / "config.json").is_file():
        return None
    with reading(config):
        said = set(re.findall(rb'"tie_word_embeddings"\s*:\s*(true|false)', config.read_bytes()))
    return said == {b"true"} if len(said) == 1 else None  # the parts of a model may disagree


def _check_fit(adapter: Adapter, graph: Graph, adapters: Sequence[str]) -> None:
    weights = graph.weights
    for name in [*adapter.weights, *adapters]:
        given, ours = adapter.weights.get(name), weights.get(name)
        if given is None or ours is None or given.shape != ours.shape:
            raise OrtgradError(
                f"The adapter does not fit this model: they differ in {quoted(name)}. "
                "Apply it to the model that it was trained on."
            )


def _warn_of_other_base(adapter: Adapter, graph: Graph) -> None:
    """It is no error, since an adapter may be meant for a quantized or a retrained copy."""
    base = adapter.trained_on
    if base and (difference := fingerprint(graph, adapter.weights).difference(base)):
        logger.warning(
            "The adapter was trained on another model, or with other tying: %s. Its results will "
            "differ too.",
            difference,
        )
