"""What batching rules are written with. A batched tensor has its examples along a first axis."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from gradient_builders.core import control, schemas
from gradient_builders.core.context import NodeContext
from gradient_builders.core.node import Body
from gradient_builders.core.ops import emit, op
from gradient_builders.core.sizes import product
from gradient_builders.core.tensor import Size, Tensor

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class BatchingRule:
    """`function(ctx, *inputs, **attributes)` gives a node's outputs for all examples, or None.

    It is called only if no input outside `over` is batched, and the ranks of all are known.
    """

    function: Callable[..., Any]
    over: Collection[int] | None


BATCHING: dict[str, list[BatchingRule]] = {}


def batching(*operators: str, over: Collection[int] | None = (0,)) -> Callable[[F], F]:
    """Register a rule for values of `Node.operator`. The first that gives a result is used."""

    def register(function: F) -> F:
        for operator in operators:
            BATCHING.setdefault(operator, []).append(BatchingRule(function, over))
        return function

    return register


class Subgraphs(Protocol):
    """`flags` tell which inputs of a body are batched."""

    def outputs_batched(self, body: Body, flags: Sequence[bool]) -> list[bool] | None:
        """Which outputs are batched. None if one of them cannot be stacked."""

    def replay(
        self, body: Body, inputs: Sequence[Tensor], flags: Sequence[bool], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """The outputs for all examples. Those that are `wanted` are sure to be batched."""


@dataclass
class BatchContext(NodeContext):
    """The first argument of a batching rule.

    `node`, `inputs` and `outputs` are those of one example: read their shapes, and nothing else.
    """

    size: Size
    subgraphs: Subgraphs
    batched: Collection[Tensor]  # those of the rule's arguments that are
    shared: set[Tensor] = field(default_factory=set)  # results that all examples have in common

    def rank(self, x: Tensor) -> int:
        """Of one example."""
        return x.rank - (x in self.batched)

    def sizes(self, x: Tensor) -> list[Size]:
        """Of one example."""
        return x.sizes[x in self.batched :]

    def whole(self, x: Tensor) -> Tensor:
        return x if x in self.batched else repeated(x, self.size)

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x` in a shape that broadcasts against batched examples of this rank."""
        return x.unsqueeze(range(1, 1 + rank - self.rank(x))) if x in self.batched else x

    def axis(self, axis: int) -> int:
        """Where an axis of the first input has moved to."""
        return axis % self.inputs[0].rank + 1

    def axes(self, axes: Tensor, rank: int | None = None) -> Tensor:
        return op.Where(axes < 0, axes + (rank or self.inputs[0].rank), axes) + 1

    def merged(self, x: Tensor) -> Tensor:
        """The examples joined along their own first axis."""
        first, *rest = self.sizes(x)
        return self.whole(x).reshape([product([self.size, first]), *rest])

    def unmerged(self, y: Tensor, first: Size) -> Tensor:
        return y.reshape([self.size, first, *y.sizes[1:]])

    def again(self, *inputs: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
        """The same operator on other inputs, with some attributes changed.

        A composite stays one node, around its batched definition. Give it the rule's arguments.
        """
        node = self.node
        attrs = {**node.attrs, **{name: schemas.hashable(value) for name, value in attrs.items()}}
        identity: dict[str, Any] = {"domain": node.domain, "version": node.version}
        if (body := node.definition) is None:
            count = len(node.outputs)
            return emit(node.op_type, inputs, attrs, count, name=node.name, **identity).outputs
        flags = [x in self.batched for x in inputs if x is not None]

        def definition(*given: Tensor) -> list[Tensor]:
            return self.subgraphs.replay(body, given, flags, [True] * len(body.outputs))

        return control.call(node.op_type, inputs, attrs, definition, **identity).outputs


def repeated(x: Tensor, size: Size) -> Tensor:
    """`size` examples that all equal `x`."""
    return op.Expand(x.unsqueeze(0), [size, op.Shape(x)])
