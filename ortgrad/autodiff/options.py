"""The options that everything which differentiates a model has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import onnx_ir as ir

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import DeviceKind, DeviceTarget
from ortgrad.autodiff.grad import gradient_node
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns
from ortgrad.graph.normalize import InputShapes, normalize
from ortgrad.graph.ranks import forget_doubtful_ranks
from ortgrad.graph.read import ModelLike
from ortgrad.model.folder import read_model
from ortgrad.model.modes import with_batch_norms
from ortgrad.model.padding import PaddingIdx
from ortgrad.model.parameters import find_parameters
from ortgrad.model.repairs import Repairs
from ortgrad.model.tie import Copy, choose_ties, copies, tie
from ortgrad.model.untie import Parted, untie


@dataclass(frozen=True)
class Loaded:
    """A model with its weights shared as in the source model, and each BatchNorm in its mode."""

    graph: Graph
    tied: Sequence[Copy]
    parted: Parted


@dataclass(frozen=True)
class GradientOptions(Repairs):
    """`gradient_graph` describes them.

    With `padding_idx=False` no row is left out, so the gradient is the true derivative.
    """

    stop: Patterns = ()
    rules: Rules | None = None
    node_rules: Rules | None = None
    input_shapes: InputShapes | None = None
    padding_idx: PaddingIdx | Literal[False] | None = None
    target: DeviceTarget | DeviceKind = "cpu"

    @cached_property
    def book(self) -> RuleBook:
        return RuleBook(self.rules, self.node_rules, self.target)

    def normalize(self, model: ir.Model) -> Graph:
        return normalize(model, self.book, self.input_shapes, gradient_node)

    def load(self, model: ModelLike, *, statistics: bool = False) -> Loaded:
        """With `statistics`, the running statistics are going to be updated."""
        parted = untie(source := read_model(model), self.untie, statistics=statistics)
        graph = self.normalize(source)
        forget_doubtful_ranks(graph)
        found = [] if self.tie is False else copies(graph, parted)
        if found and self.tie is None:
            parameters = {*find_parameters(graph)}
            found = [copy for copy in found if {copy.name, copy.original} <= parameters]
        tied = choose_ties(graph, found, self.tie)
        return Loaded(with_batch_norms(tie(graph, tied), self.batch_norm), tied, parted)
