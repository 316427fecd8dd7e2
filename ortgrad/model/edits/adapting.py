"""Adding adapters, float copies and token rows to a model, each with its first values."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import listing
from ortgrad.model.edits import matrices, rounds, tokens
from ortgrad.model.edits.adapter import Adapter, Setup
from ortgrad.model.edits.branches import Branch, add_lora
from ortgrad.model.edits.layers import Layer, float_weight
from ortgrad.model.edits.lora import LoRA, chosen, is_in
from ortgrad.model.edits.modules import Modules
from ortgrad.model.edits.peft import PeftAdapter
from ortgrad.model.surgery import Surgeon
from ortgrad.settings import Files
from ortgrad.settings.configs import Configs
from ortgrad.settings.vocabulary import token_ids, with_tokens, with_vocabulary_size

logger = logging.getLogger("ortgrad")


@dataclass
class Adaptation:
    """The edits of one model, as they are made.

    Attributes:
        spare: The weights of a new head, which gets no adapter.
        saved: The adapter that is loaded, if any.
        lora, setup: At the end, what makes the same edits again.
        in_full: The weights of `modules_to_save`.
        frozen: Earlier adapters that the targets leave out.
        starts: The first values of the weights that do not start as they were made.
    """

    model: ir.Model
    files: Files
    spare: Collection[str]
    lora: LoRA | None
    saved: Adapter | None
    setup: Setup
    branches: Sequence[Branch] = ()
    rows: list[tokens.TokenRows] = field(default_factory=list)
    in_full: list[str] = field(default_factory=list)
    frozen: set[str] = field(default_factory=set)
    starts: dict[str, Array] = field(default_factory=dict)

    @property
    def adapters(self) -> list[str]:
        pairs = (pair for branch in self.branches for pair in branch.pairs)
        return list(dict.fromkeys(name for pair in pairs for name in pair.weights))

    def apply(
        self, new_tokens: Sequence[str], peft: PeftAdapter | None, rng: np.random.Generator
    ) -> None:
        modules = self._modules()
        if peft:
            self.saved = peft.plan(modules, self.files)
            self.lora, self.setup = self.saved.lora, self.saved.setup
        # An adapter that was trained apart from the model's own is applied on top of them.
        is_new = self.lora is not None and not (self.saved or self.setup.per_node or self.lora.dora)
        earlier = rounds.take_adapters(modules) if is_new or self.setup.continues else {}
        values = tokens.take_rows(modules)
        continues, is_tied = self.setup.continues or bool(earlier), bool(modules.tied_heads)
        self.setup = replace(self.setup, continues=continues, was_tied=is_tied)

        ids, known = self._add_tokens(modules, new_tokens)
        is_tied &= self._add_copies()
        self._add_rows(ids, known, values, is_tied=is_tied)
        if self.lora:
            self._add_adapters(self.lora, earlier if is_new else {}, rng)
        if self.saved:
            self._load(self.saved, peft)

    def _load(self, saved: Adapter, peft: PeftAdapter | None) -> None:
        weights = dict(saved.weights)
        if peft:
            whole = {*saved.lora.modules_to_save, *self.setup.replaced}
            weights = peft.weights(self._modules(), self.branches, self.rows, whole)
        for name in (rows.weight for rows in self.rows if rows.weight in weights):
            given, ours = weights[name], self.starts[name]
            if given.shape[1:] == ours.shape[1:]:  # the rows of further new tokens come last
                weights[name] = np.concatenate([given, ours[len(given) :].astype(given.dtype)])
        self.saved, self.starts = replace(saved, weights=weights), self.starts | weights

    def _modules(self) -> Modules:
        configs, per_node = Configs(self.files), self.setup.per_node
        return Modules.of(self.model, configs, self.spare, per_node=per_node)

    def _add_tokens(self, modules: Modules, new: Sequence[str]) -> tuple[list[int], int]:
        """Returns the ids of the `new` tokens, and the number of tokens that the model knew."""
        size, ids, known = self.setup.vocabulary or 0, dict[str, int](), 0
        if wanted := [*self.setup.tokens, *new]:
            known = len(token_ids(self.files))
            self.files, ids = with_tokens(self.files, wanted)
            for token in (x for x, id_ in self.setup.tokens.items() if ids[x] != id_):
                raise OrtgradError(
                    f"The adapter has {quoted(token)} as token {self.setup.tokens[token]}, and "
                    f"this model's tokenizer as {ids[token]}. Apply it to its own base."
                )
            size = max(size, *(id_ + 1 for id_ in ids.values()))
        if size:
            layers = _vocabulary(modules)
            if size > (old := layers[0].shape[0]):
                if any(rounds.branch_beside(layer, "lora") for layer in layers):
                    raise OrtgradError(
                        "The model's vocabulary has an adapter beside it, which must grow too. "
                        "Add the tokens with lora (--lora)."
                    )
                matrices.enlarge(Surgeon(self.model), layers, size)
                self.files = with_vocabulary_size(self.files, size)
                logger.info("The vocabulary grows from %d to %d rows.", old, size)
            self.setup = replace(self.setup, tokens=ids, vocabulary=max(size, old))
            known = min(known, old)
        return list(dict.fromkeys(ids[token] for token in new)), known

    def _add_copies(self) -> bool:
        """Give layers float weights of their own. Returns whether tied ones are still tied."""
        lora, setup = self.lora, self.setup
        if not (lora and (lora.modules_to_save or setup.replaced)):
            return True
        modules, trained = self._modules(), list[str]()
        others = [(name, theirs.rpartition(".")[0]) for name, theirs, _ in modules.other_weights()]
        layers = [x for x in modules.whole if not x.is_convolution]
        for pattern in lora.modules_to_save:
            found = [x.module for x in layers if is_in(x.module, pattern) or is_in(x.path, pattern)]
            weights = [name for name, module in others if is_in(module, pattern)]
            if not found + weights:
                raise OrtgradError(
                    f"{quoted(pattern)}, in modules_to_save, names no module of the model. Name "
                    'one like "lm_head", or list its weights with train (--train).'
                )
            trained += found
            self.in_full += weights
        tied = {x.module for x in (*modules.tables, *modules.heads)} if setup.was_tied else set()
        parted = set() if lora.ensure_weight_tying else tied & {*trained}
        together, surgeon = tied - parted, Surgeon(self.model)
        for name in dict.fromkeys([*trained, *setup.replaced]):
            names, every = together if name in together else {name}, self._modules().whole
            if not (group := [x for x in every if x.module in names]):
                raise OrtgradError(f"The adapter replaces {quoted(name)}, which this model lacks.")
            weight = matrices.own_weight(surgeon, group, every)
            self.in_full += [weight] * (name in trained)
        self.in_full = list(dict.fromkeys(self.in_full))
        return not parted

    def _add_rows(
        self,
        ids: Sequence[int],
        known: int,
        earlier: Mapping[str, Mapping[int, Array]],
        *,
        is_tied: bool,
    ) -> None:
        """Rows that are new start at the mean of the known ones, and `earlier` ones go on."""
        asked = self.lora.trainable_token_indices if self.lora else None
        if not (ids or asked or earlier):
            return
        modules, surgeon = self._modules(), Surgeon(self.model)
        indices = _named_rows(modules, asked or {}, is_tied=is_tied)
        for name, before in earlier.items():
            indices[name] = list(dict.fromkeys([*indices.get(name, ()), *before]))
        for name in (layer.module for layer in _vocabulary(modules)) if ids else ():
            indices[name] = list(dict.fromkeys([*indices.get(name, ()), *ids]))
        tied = {x.module for x in (*modules.tables, *modules.heads)} if is_tied else set()
        sharing: dict[object, list[Layer]] = {}
        for layer in (x for x in modules.whole if indices.get(x.module)):
            key = layer.module in tied or layer.module, *indices[layer.module]
            sharing.setdefault(key, []).append(layer)
        for layers in sharing.values():
            first, own = layers[0], indices[layers[0].module]
            if max(own) >= (size := matrices.sizes(first)[0]):
                raise OrtgradError(
                    f"trainable_token_indices has {max(own)}, but {quoted(first.module)} has "
                    f"{size} rows. Add tokens with new_tokens (--new-token)."
                )
            new = [index for index in ids if index >= known]
            values = dict.fromkeys(new, tokens.mean_row(first, known)) if new else {}
            values |= earlier.get(first.module, {})
            trains_whole = self.lora is None or first.weight.name in self.in_full
            if trains_whole and all(float_weight(layer.node) for layer in layers):
                for layer in {layer.weight: layer for layer in layers}.values():
                    matrices.add_to_rows(layer, own, tokens.changes(layer, own, values))
                continue
            self.rows.append(rows := tokens.add_rows(surgeon, layers, own))
            self.starts[rows.weight] = tokens.changes(first, own, values)
        if self.lora:
            resolved = {name: rows.indices for rows in self.rows for name in rows.modules}
            self.lora = replace(self.lora, trainable_token_indices=resolved or None)

    def _add_adapters(self, lora: LoRA, earlier: rounds.Earlier, rng: np.random.Generator) -> None:
        modules, per_node = self._modules(), self.setup.per_node
        spared = {x.module for x in modules.whole if x.weight.name in self.in_full}
        spared.update(name for rows in self.rows for name in rows.modules)
        asked = choices = chosen(modules, lora, spared, per_node=per_node)
        if earlier:
            lora, choices = rounds.with_earlier(modules, lora, asked, earlier)
        self.lora, self.branches = lora, add_lora(modules, lora, choices, rng, per_node=per_node)
        if earlier:
            self.starts |= rounds.continued(self.model, choices, self.branches, earlier)
            names = {piece.name for _, pieces in asked for piece in pieces}
            pairs = (x for branch in self.branches for x in branch.pairs if x.layer in names)
            self.frozen = {*self.adapters} - {name for pair in pairs for name in pair.weights}
            logger.info("Training goes on from the model's own adapters.")


def _vocabulary(modules: Modules) -> list[Layer]:
    """The embedding of the tokens, and the last layer if it predicts them."""
    names = {table.module for table in modules.tables}
    if len(names) != 1:
        found = f"several: {listing(sorted(names))}" if names else "none"
        raise OrtgradError(
            f"Tokens need one embedding of input_ids, and this model has {found}. "
            "Resize it in PyTorch, and export it again."
        )
    return [*modules.tables, *modules.heads]


def _named_rows(
    modules: Modules, asked: Sequence[int] | Mapping[str, Sequence[int]], *, is_tied: bool
) -> dict[str, list[int]]:
    """A tied last layer follows the embedding, unless it has rows of its own."""
    if not isinstance(asked, Mapping):
        asked = {_vocabulary(modules)[0].module: asked}
    found, layers = dict[str, list[int]](), [*modules.embeddings, *modules.heads]
    for pattern, indices in asked.items():
        if not (names := [x.module for x in layers if is_in(x.module, pattern)]):
            raise OrtgradError(
                f"{quoted(pattern)}, in trainable_token_indices, is no embedding and no last "
                f"layer. There are: {listing(sorted({x.module for x in layers}))}."
            )
        found |= {name: list(indices) for name in names}
    for table in (x for x in modules.tables if is_tied and x.module in found):
        for head in modules.heads:
            found.setdefault(head.module, found[table.module])
    return found
