"""The user's model with its edits, and the graphs and files that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array, Tensor
from ortgrad.graph.graph import Graph
from ortgrad.model.detach import with_detaches
from ortgrad.model.edits.adapter import Setup
from ortgrad.model.edits.branches import Branch, without_adapters
from ortgrad.model.edits.head import Head
from ortgrad.model.edits.long_rope import with_rotary_tables_apart
from ortgrad.model.edits.lora import LoRA
from ortgrad.model.edits.merging import merge
from ortgrad.model.edits.quantized import Quantization
from ortgrad.model.edits.tokens import TokenRows, merge_rows
from ortgrad.model.export import overwrite, with_weights
from ortgrad.model.folder import ModelFolder
from ortgrad.model.modes import inference_mode, training_mode
from ortgrad.model.outputs import fitted_settings
from ortgrad.model.repairs import Repairs
from ortgrad.model.tie import Copy, tie, with_copies
from ortgrad.model.untie import Parted
from ortgrad.settings import Files, Settings
from ortgrad.settings.stored import Changes, changed


@dataclass(frozen=True)
class Added:
    """The names of the weights that edits added.

    Attributes:
        beside: Token rows and `modules_to_save`, which train with the adapters.
        untrained: Those that train whatever `train` lists, since no adapter's file brought them.
        loaded: Those whose values an adapter's file brought, whether or not they train.
    """

    head: Sequence[str]
    adapters: Sequence[str]
    beside: Sequence[str]
    inputs: Sequence[str]
    untrained: Sequence[str]
    loaded: Sequence[str]


@dataclass(frozen=True)
class EditedModel:
    """A model whose views, `training` and `inference`, are graphs over the same weights.

    Attributes:
        graph: The model on whole sequences, with its adapters on and each node in the file's mode.
        with_cache: `graph` before its KV cache was left empty and its weights were tied.
        repairs: The options that the model was loaded with, or that its adapter brought.
        detached: The tensors of `graph` that stop the gradient, after `with_detaches`.
        files: Those that hold its settings.
        adapted: The settings that its adapter brought.
    """

    graph: Graph
    with_cache: Graph
    folder: ModelFolder | None
    head: Head | None
    lora: LoRA | None
    branches: Sequence[Branch]
    quantization: Quantization | None
    added: Added
    repairs: Repairs
    parted: Parted
    tied: Sequence[Copy] = ()
    detached: Sequence[str] = ()
    files: Files = field(default_factory=Files)
    adapted: Changes = field(default_factory=dict)
    rows: Sequence[TokenRows] = ()
    setup: Setup = field(default_factory=Setup)
    initial: dict[str, Tensor] = field(default_factory=dict)  # what `reference_of` has kept

    @cached_property
    def base_settings(self) -> Settings:
        """What the model's own files and metadata say."""
        return fitted_settings(self.graph, self.files, self.head.classes if self.head else None)

    @cached_property
    def settings(self) -> Settings:
        return changed(self.base_settings, self.adapted)

    def training(
        self, seed: Tensor, step: Tensor, *, dropout: bool | None = None, adapters: bool = True
    ) -> tuple[Graph, dict[str, Tensor]]:
        """The graph on whole sequences, with no KV cache, and the next running statistics."""
        graph, mode = self._view(cache=False, adapters=adapters), self.repairs.batch_norm
        return training_mode(graph, batch_norm=mode, dropout=dropout, seed=seed, step=step)

    def inference(self, *, cache: bool = False, adapters: bool = True) -> Graph:
        """The graph without dropout, and with BatchNorm on its running statistics.

        With `cache`, the graph takes the file's KV cache inputs, if there are any. Without
        `adapters`, it skips LoRA's branches. A new head and other trained weights stay.
        """
        return inference_mode(self._view(cache=cache, adapters=adapters))

    def _view(self, *, cache: bool, adapters: bool) -> Graph:
        graph = tie(with_rotary_tables_apart(self.with_cache), self.tied) if cache else self.graph
        return graph if adapters else without_adapters(graph, self.branches)

    def with_detaches(self) -> "EditedModel":
        """Restore PyTorch's detaches. Loading does not, since export must work where this fails."""
        if self.repairs.detach is False:
            return self
        graph, detached = with_detaches(self.graph)
        return replace(self, graph=graph, detached=detached)

    def assign_frozen(self, weights: Mapping[str, Array]) -> None:
        """Change frozen weights in every view. Sessions that exist already keep the old values."""
        graph = self.graph
        own = {n: np.array(x, graph.tensors[n].dtype.numpy()) for n, x in weights.items()}
        for name, array in own.items():
            graph.tensors[name].data = ir.Tensor(array, name=name)
        for name, array in with_copies(self.tied, own).items():
            if name in graph.origins:
                overwrite(graph.origins[name], array, name)

    def exported(self, weights: Mapping[str, Array], *, merge_lora: bool = True) -> ir.Model:
        """The user's model with the edits and these weights, in inference mode."""
        if self.quantization:
            weights = self.quantization.for_file(self.graph, weights)
        model = with_weights(self.graph, with_copies(self.tied, weights))
        if merge_lora and (self.branches or self.rows):
            merge(model, self.branches)
            merge_rows(model, self.rows)
        return model
