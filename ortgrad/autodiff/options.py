"""The options that everything which differentiates a model has in common."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import onnx_ir as ir

from gradient_builders.catalogue import RuleBook, Rules
from gradient_builders.core import DeviceKind
from ortgrad.autodiff.grad import gradient_node
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Patterns
from ortgrad.graph.normalize import InputShapes, normalize
from ortgrad.model.padding import PaddingIdx


@dataclass(frozen=True)
class GradientOptions:
    """`gradient_graph` describes them.

    With `padding_idx=False` no row is left out, so the gradient is the true derivative.
    """

    stop: Patterns = ()
    rules: Rules | None = None
    node_rules: Rules | None = None
    input_shapes: InputShapes | None = None
    padding_idx: PaddingIdx | Literal[False] | None = None
    target: DeviceKind = "cpu"
    for_kernels: bool = False  # whether the gradients will run with native kernels

    @cached_property
    def book(self) -> RuleBook:
        return RuleBook(self.rules, self.node_rules, self.target, self.for_kernels)

    def normalize(self, model: ir.Model) -> Graph:
        return normalize(model, self.book, self.input_shapes, gradient_node)
