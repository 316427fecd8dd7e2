"""A whole model in ortgrad's dialect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from gradient_builders.core import Node, Tensor, topological
from gradient_builders.core.dims import Dim

Origin = ir.Value | tuple[ir.Node, str]
"""Where a model keeps a weight: in an initializer, or in an attribute of a node."""


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    # By the names in the file: inputs, weights, and inner tensors outside of subgraphs.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    source: ir.Model | None = None  # a private copy of the user's model, as it was
    origins: Mapping[str, Origin] = field(default_factory=dict)  # of the weights, in `source`
    node_origins: Mapping[str, ir.Node] = field(default_factory=dict)  # by the nodes' names here

    @property
    def source_model(self) -> ir.Model:
        """`source`, for code that takes only graphs that were read from a model."""
        assert self.source is not None
        return self.source

    @property
    def nodes(self) -> list[Node]:
        return topological(self.outputs.values())

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.data is not None}

    @property
    def batch_size(self) -> Dim | None:
        """The first axis of the first input that has one."""
        return next((x.shape[0] for x in self.inputs.values() if x.spec.shape), None)

    def rewritten(self, rewrite: Callable[[Iterable[Tensor]], list[Tensor]]) -> Graph:
        """The graph after a `Rewriter`. A replaced input is still listed as it was."""
        results = rewrite([*self.outputs.values(), *self.tensors.values()])
        return replace(
            self,
            outputs=dict(zip(self.outputs, results, strict=False)),
            tensors=dict(zip(self.tensors, results[len(self.outputs) :], strict=True)),
        )
