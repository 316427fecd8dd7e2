"""What a rule or a lowering knows about the node that it handles."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from gradient_builders import traits
from gradient_builders.core import ops, schemas
from gradient_builders.core.node import Node
from gradient_builders.core.properties import stored_number
from gradient_builders.core.spec import DataType
from gradient_builders.core.targets import DeviceKind, DeviceTarget
from gradient_builders.core.tensor import Tensor

Vjp = Callable[
    [Callable[..., Sequence[Tensor]], Sequence[Tensor], Sequence[Tensor | None]],
    tuple[list[Tensor], list[Tensor | None]],
]


@dataclass
class NodeContext:
    node: Node

    @property
    def op(self) -> ops.Operators:
        return ops.op

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The node's inputs, then the outer tensors that its subgraphs read.

        An optional input that is left out is None, or missing at the end: see `optional`.
        """
        return cast("tuple[Tensor, ...]", self.node.operands)

    def optional(self, position: int) -> Tensor | None:
        return self.node.optional(position)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.node.outputs

    @property
    def attrs(self) -> dict[str, Any]:
        """Every attribute, with its default or None where the node does not give it."""
        node = self.node
        return {**schemas.defaults(node.op_type, node.domain, node.version), **node.attrs}


@dataclass
class Context(NodeContext):
    """The first argument of a gradient rule."""

    needs_input_grad: tuple[bool, ...]
    """One entry for each input that the operator can have. Other results cost nothing to run."""

    vjp: Vjp
    """`outputs, gradients = vjp(function, primals, seeds)` differentiates `function(*primals)`."""

    opset: int = schemas.OPSET
    """The one that `ctx.op` speaks."""

    target: DeviceKind = "cpu"
    """Where the graph is meant to run. A rule may choose between forms that are equivalent."""

    replacement: Sequence[Tensor] | None = field(default=None, init=False)

    @property
    def op(self) -> ops.Operators:
        return ops.Operators(self.opset)

    def replace_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Have the forward pass use `outputs`, which the rule has computed again from the inputs.

        This is how a rule gets more from the forward pass than the node gave, such as the indices
        of a MaxPool, without paying twice.
        """
        self.replacement = outputs


@dataclass
class PatternContext(NodeContext):
    """The first argument of a pattern. It hides whatever the user has singled out."""

    is_protected: Callable[[Tensor], bool]

    is_shared: Callable[[Tensor], bool]
    """Whether several nodes read its elements, so that it is computed even if one bypasses it."""

    is_differentiated: bool
    """Whether the graph is about to be differentiated. If not, it is about to run."""

    target: DeviceTarget

    @property
    def half_types(self) -> Collection[DataType]:
        """Those that a pattern takes. A composite is in float32 all the same, between casts that
        its kernel reads through. On the CPU, float16 is widened first, as by the runtime."""
        return {*self.target.half_types, DataType.FLOAT16}

    def source(self, tensor: Tensor) -> Tensor:
        """`tensor`, seen through the copies and idle casts that exporters leave behind."""
        while (node := self.producer(tensor, *traits.COPY)) and node.input().dtype == tensor.dtype:
            tensor = node.input()
        return tensor

    def producer(self, tensor: Tensor | None, *op_types: str, domain: str = "") -> Node | None:
        """The node that makes `tensor`, if it is one of `op_types` and may be bypassed."""
        node = None if tensor is None or self.is_protected(tensor) else tensor.node
        return node if node and node.op_type in op_types and node.domain == domain else None

    def sole_producer(self, tensor: Tensor, *op_types: str, domain: str = "") -> Node | None:
        """As `producer`, through nodes that change nothing, and only if no other reads `tensor`."""
        while not self.is_shared(tensor):
            copy = self.producer(tensor, *traits.COPY, *traits.RESHAPE)
            if not (
                copy and copy.input().dtype == tensor.dtype and copy.input().same_shape(tensor)
            ):
                return self.producer(tensor, *op_types, domain=domain)
            tensor = copy.input()
        return None

    def number(self, tensor: Tensor | None) -> float | None:
        """The contents of a tensor of one element, if it is constant and not differentiated."""
        return None if tensor is None or self.is_protected(tensor) else stored_number(tensor)
