"""Nodes and subgraphs.

A graph is whatever can be reached from its outputs. Nodes never change and belong to no container,
so dead code needs no removal, and a transformation cannot spoil the graph that it reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from gradient_builders import traits
from gradient_builders.core import schemas
from gradient_builders.core.schemas import Attrs
from gradient_builders.errors import OrtgradError, quoted

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Tensor

_serials = itertools.count()


def now() -> int:
    """A mark in time: nodes made from here on have a larger `serial`."""
    return next(_serials)


class Site(NamedTuple):
    """On whose behalf nodes are being made."""

    name: str = ""  # the prefix of their names
    internal: bool = False  # whether they are ortgrad's own work, which users' rules leave alone
    singular: bool = False  # whether the gradient that a rule is given may be infinite
    body: int | None = None  # tells apart the subgraph being traced, if any
    by_user: bool = False  # whether a user's loss or rule is running, where operators are NumPy's


_site = ContextVar("site", default=Site())  # noqa: B039 (a Site is immutable)
site = _site.get


@contextmanager
def emitting(**changes: Any) -> Iterator[None]:
    """Change fields of the `Site` for the nodes made in this block, in this thread."""
    token = _site.set(_site.get()._replace(**changes))
    try:
        yield
    finally:
        _site.reset(token)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op_type: str
    inputs: tuple[Tensor | None, ...]
    attrs: Attrs  # only those that were given
    name: str
    domain: str = ""
    version: int = schemas.OPSET  # the opset of `domain` that says what the node means
    internal: bool = False
    definition: Body | None = None  # what the node computes, if it is a call of a function
    outputs: tuple[Tensor, ...] = ()
    serial: int = field(default_factory=now)

    # Every pass asks each node for these.
    operator: str = field(init=False)  # with its domain
    bodies: tuple[Body, ...] = field(init=False)
    captures: tuple[Tensor, ...] = field(init=False)  # outer tensors that its subgraphs read
    operands: tuple[Tensor | None, ...] = field(init=False)  # everything that it reads

    def __post_init__(self) -> None:
        self.operator = f"{self.domain}::{self.op_type}" if self.domain else self.op_type
        self.bodies = tuple([value for value in self.attrs.values() if type(value) is Body])
        self.captures = self.definition.captures if self.definition else ()
        if self.bodies:
            self.captures = tuple(dict.fromkeys(x for body in self.bodies for x in body.captures))
        self.operands = self.inputs + self.captures

    @property
    def schema(self) -> schemas.Schema | None:
        return schemas.find(self.op_type, self.domain, self.version)

    def input(self, position: int = 0) -> Tensor:
        """An input that may not be left out."""
        if position >= len(self.inputs) or (x := self.inputs[position]) is None:
            raise OrtgradError(f"{self} lacks input {position}. Get or export the model again.")
        return x

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attr(self, name: str) -> Any:
        """An attribute, its default, or None."""
        if name in self.attrs:
            return self.attrs[name]
        return schemas.defaults(self.op_type, self.domain, self.version).get(name)

    def __repr__(self) -> str:
        return f"{quoted(self.operator)[1:-1]} (node {quoted(self.name)})"


@dataclass(frozen=True, eq=False, slots=True)
class Body:
    """A subgraph: a branch, the body of a loop or the definition of a function."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    captures: tuple[Tensor, ...]
    since: int  # its own nodes are those made after this mark

    @staticmethod
    def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor] = ()) -> Body:
        """Record what `function` makes of the placeholders `inputs` and of outer tensors."""
        since = now()
        with emitting(body=since):
            outputs = tuple(function(*inputs))
        nodes = topological(outputs, since=since)
        inner = {*inputs, *(tensor for node in nodes for tensor in node.outputs)}
        read = dict.fromkeys([*(t for node in nodes for t in node.operands), *outputs])
        captures = tuple(t for t in read if t is not None and t not in inner and not t.is_literal)
        return Body(tuple(inputs), outputs, captures, since)

    @property
    def nodes(self) -> list[Node]:
        return topological(self.outputs, since=self.since)


def topological(
    outputs: Iterable[Tensor | None], *, since: int = -1, stop: Container[Tensor] = ()
) -> list[Node]:
    """The nodes that `outputs` need, in the order in which they were made.

    The search enters neither nodes older than `since` nor the producers of `stop`.
    """
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor is None or (node := tensor.node) is None:
            continue
        if node not in found and node.serial > since and tensor not in stop:
            found.add(node)
            pending += node.operands
    return sorted(found, key=attrgetter("serial"))


def nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """`nodes`, each followed by the nodes of its subgraphs and definition."""
    for node in nodes:
        yield node
        for body in (node.definition,) if node.definition else node.bodies:
            yield from nested(body.nodes)


def source(x: Tensor, through: Container[str] = ("Identity",)) -> Tensor:
    """The tensor from which these operators have made `x`, by their first inputs, or `x`."""
    while x.node and x.node.operator in through and (first := x.node.inputs[0]) is not None:
        x = first
    return x


def producer(x: Tensor, *operators: str) -> Node | None:
    """The node that makes `x`, if it is one of `operators`."""
    return x.node if x.node and x.node.operator in operators else None


def random_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those of `nodes`, and of their subgraphs, that may give another result on each run."""

    def is_idle(node: Node) -> bool:
        training = node.optional(2)
        is_off = training is None or (training.value is not None and not training.value.any())
        return node.op_type == "Dropout" and is_off

    return [node for node in nested(nodes) if node.op_type in traits.RANDOM and not is_idle(node)]


def is_repeatable(node: Node) -> bool:
    """Whether a second run surely gives the same. An unknown operator may draw numbers too."""
    return all(
        n.op_type not in traits.RANDOM and (n.schema or n.definition or n.domain == traits.KERNELS)
        for n in nested([node])
    )
