"""Loading a model and changing it for training. See docs/changing-the-model.md.

Edits that an export must keep (a head, adapters, untied weights) are made to the user's own onnx-ir
model before it becomes a `Graph`. Edits that only training needs are made to the `Graph`.
"""

import json
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_count, require
from ortgrad.files import StrPath
from ortgrad.graph.graph import Graph
from ortgrad.graph.normalize import normalize
from ortgrad.graph.read import ModelLike
from ortgrad.model.edits.adapter import Adapter, Setup
from ortgrad.model.edits.adapting import Adaptation
from ortgrad.model.edits.branches import in_training
from ortgrad.model.edits.caches import with_empty_caches
from ortgrad.model.edits.head import Head, add_head, resolved
from ortgrad.model.edits.inputs import store_inputs
from ortgrad.model.edits.long_rope import with_rotary_tables_apart
from ortgrad.model.edits.lora import LoRA
from ortgrad.model.edits.model import Added, EditedModel
from ortgrad.model.edits.peft import PeftAdapter
from ortgrad.model.edits.pruning import with_all_logits
from ortgrad.model.edits.quantized import with_float_copies
from ortgrad.model.export import written_back
from ortgrad.model.fingerprint import fingerprint
from ortgrad.model.folder import files_beside, read_with_folder
from ortgrad.model.padding import PaddingIdx, with_padding
from ortgrad.model.parameters import PARAMETERS_KEY, find_parameters, listed_parameters
from ortgrad.model.repairs import BY_EVIDENCE, Repairs
from ortgrad.model.tie import Copy, choose_ties, copies, tie
from ortgrad.model.untie import untie
from ortgrad.settings.configs import Configs

__all__ = ["EditedModel", "Edits", "Head", "LoRA", "load_edited"]


@dataclass(frozen=True)
class Edits:
    """What is done to a model before it is trained.

    Attributes:
        lora: New adapters, or the path of saved ones, which bring their head with them.
        random_seed: For new weights.
        qat: Train float copies of a QDQ file's integer weights, and its scales.
        train_inputs: The first value of each input that is to be trained as a weight.
        new_tokens: Texts that each become one token, whose rows train.
        per_node: Lay out new adapters as older runs did. `Setup` describes it.
    """

    head: Head | None = None
    lora: LoRA | StrPath | None = None
    random_seed: int = 0
    qat: bool = False
    train_inputs: Mapping[str, Any] | None = None
    new_tokens: Sequence[str] = ()
    per_node: bool = False

    def __post_init__(self) -> None:
        if self.qat and self.lora:
            raise OrtgradError("qat trains the integer weights, and LoRA freezes them. Choose one.")
        check_count("random_seed", self.random_seed, least=0)
        given: Any = (
            [self.new_tokens] if isinstance(self.new_tokens, str) else self.new_tokens or ()
        )
        is_fit = isinstance(given, Sequence) and all(isinstance(x, str) and x for x in given)
        require(is_fit, "new_tokens", given, 'a list of texts, such as ["<tool>", "</tool>"]')
        object.__setattr__(self, "new_tokens", tuple(given))


def load_edited(
    model: ModelLike,
    edits: Edits = Edits(),
    as_graph: Callable[[ir.Model], Graph] = normalize,
    padding_idx: PaddingIdx | Literal[False] | None = None,
    repairs: Repairs = BY_EVIDENCE,
    trained: Callable[[EditedModel], Collection[str]] | None = None,
) -> EditedModel:
    """The model to train. With `lora`, its parameters are the adapters and the head alone.

    `trained` says which weights will train, if not the parameters. Frozen copies stay untied.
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
    of_head: list[str] = []
    if head:
        before = as_graph(source)
        head = resolved(head, before)
        of_head = add_head(source, head, before.tensors[head.on or ""], rng)
    if edits.new_tokens and (joined or edits.qat):
        raise OrtgradError(
            "new_tokens takes neither qat nor an encoder with a decoder. Add the tokens in "
            "PyTorch, and export the model again."
        )
    files = folder.settings_files if folder else files_beside(model)
    setup = saved.setup if saved else Setup(edits.per_node)
    made = Adaptation(source, files, of_head, lora, saved, setup)
    if lora or edits.new_tokens:
        made.apply(edits.new_tokens, peft, rng)
    lora, saved, branches, adapters = made.lora, made.saved, made.branches, made.adapters
    beside = [*(rows.weight for rows in made.rows), *made.in_full]
    new = [name for name in of_head + adapters + beside if name not in made.frozen]
    untrained = [name for name in new if not saved or name not in saved.weights]
    graph = as_graph(source)
    if saved:
        _check_fit(saved, graph, adapters)
    if made.starts:
        graph = as_graph(written_back(graph, made.starts))
    if lora:
        graph = in_training(graph, lora, branches)
    if folder:
        graph = folder.trained_part(graph)

    listed = [] if lora else listed_parameters(graph)
    quantization = None
    if edits.qat:
        listed = find_parameters(graph)
        graph, quantization = with_float_copies(graph)
        listed += quantization.parameters
    if listed is None and made.rows:
        listed = find_parameters(graph)
    if listed is not None:
        parameters = json.dumps(list(dict.fromkeys(listed + new)))
        graph = replace(graph, metadata={**graph.metadata, PARAMETERS_KEY: parameters})
    whole = with_all_logits(with_empty_caches(with_rotary_tables_apart(graph)))
    edited = EditedModel(
        graph=with_padding(whole, padding_idx),
        with_cache=graph,
        folder=folder,
        head=head,
        lora=lora,
        branches=branches,
        quantization=quantization,
        added=Added(
            of_head, adapters, beside, inputs, untrained, [*saved.weights] if saved else []
        ),
        repairs=repairs.repairs,
        parted=parted,
        files=made.files,
        rows=made.rows,
        setup=made.setup,
        adapted=saved.settings if saved else {},
    )
    tied = _ties(edited, trained)
    graph = tie(edited.graph, tied)
    if saved:
        _warn_of_other_base(saved, graph)
    return replace(edited, graph=graph, tied=tied)


def _ties(
    model: EditedModel, trained: Callable[[EditedModel], Collection[str]] | None
) -> list[Copy]:
    graph, wanted = model.graph, model.repairs.tie
    if model.folder and model.folder.joined:  # each of its files holds the embedding
        found = [replace(x, is_tied=x.of_embedding) for x in copies(graph, model.parted)]
        return choose_ties(graph, found, None)
    if wanted is False or (wanted is None and model.lora and trained is None):
        return []
    found = copies(graph, model.parted)
    found = [x for x in found if {x.name, x.original}.isdisjoint(model.added.beside)]
    if wanted is None and found:
        if (is_tied := Configs(model.files).ties_embeddings) is not None:
            found = [replace(x, is_tied=is_tied) if x.of_embedding else x for x in found]
        moving = {*(trained(model) if trained else find_parameters(graph))}
        found = [copy for copy in found if moving & {copy.name, copy.original}]
    return choose_ties(graph, found, wanted)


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
    """Only a warning, since an adapter may be meant for a quantized or a retrained copy."""
    base = adapter.trained_on
    if base and (difference := fingerprint(graph, adapter.weights).difference(base)):
        logging.getLogger("ortgrad").warning(
            "The adapter was trained on another model, or with other tying: %s. Its results will "
            "differ too.",
            difference,
        )
