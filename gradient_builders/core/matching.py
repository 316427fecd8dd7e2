"""Patterns over nodes, written as the formulas that they match."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradient_builders.core.context import PatternContext
from gradient_builders.core.node import Node
from gradient_builders.core.tensor import Tensor

Bindings = dict[str, Tensor]


@dataclass(frozen=True)
class Pattern:
    """Arithmetic on patterns gives patterns, `|` gives either, and a number matches a constant."""

    def match(self, ctx: PatternContext) -> Bindings | None:
        """The tensor of each name, if this pattern ends in the node that `ctx` is about."""
        return next(self.matches(ctx, ctx.outputs[0], {}), None)

    def matches(self, ctx: PatternContext, tensor: Tensor, bound: Bindings) -> Iterator[Bindings]:
        raise NotImplementedError

    def named(self, name: str) -> Pattern:
        return Named(name, self)

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)

    def __add__(self, other: Pattern | float) -> Pattern:
        return call("Add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return call("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return call("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return call("Div", self, other)

    def __pow__(self, other: float) -> Pattern:
        return call("Pow", self, other)


def call(op_type: str, *inputs: Pattern | float, domain: str = "") -> Pattern:
    operands = tuple(x if isinstance(x, Pattern) else Number(x) for x in inputs)
    return Call(op_type, domain, operands)


@dataclass(frozen=True)
class Named(Pattern):
    """Any tensor that matches `inner`, and the same one wherever the name stands."""

    name: str
    inner: Pattern | None = None

    def matches(self, ctx: PatternContext, tensor: Tensor, bound: Bindings) -> Iterator[Bindings]:
        if bound.get(self.name, tensor) is tensor:
            bound = {**bound, self.name: tensor}
            yield from self.inner.matches(ctx, tensor, bound) if self.inner else [bound]


@dataclass(frozen=True)
class Number(Pattern):
    value: float

    def matches(self, ctx: PatternContext, tensor: Tensor, bound: Bindings) -> Iterator[Bindings]:
        found = ctx.number(tensor)
        if found is not None and math.isclose(found, self.value, rel_tol=2e-7):  # one rounding
            yield bound


@dataclass(frozen=True)
class Either(Pattern):
    first: Pattern
    second: Pattern

    def matches(self, ctx: PatternContext, tensor: Tensor, bound: Bindings) -> Iterator[Bindings]:
        yield from self.first.matches(ctx, tensor, bound)
        yield from self.second.matches(ctx, tensor, bound)


@dataclass(frozen=True)
class Call(Pattern):
    op_type: str
    domain: str
    inputs: tuple[Pattern, ...]

    def matches(self, ctx: PatternContext, tensor: Tensor, bound: Bindings) -> Iterator[Bindings]:
        node = self._producer(ctx, tensor)
        inputs = [ctx.source(x) for x in node.inputs if x is not None] if node else []
        if len(inputs) != len(self.inputs):
            return
        for order in (inputs, inputs[::-1]) if self.op_type in ("Add", "Mul") else (inputs,):
            found = [bound]
            for pattern, x in zip(self.inputs, order, strict=True):
                found = [more for some in found for more in pattern.matches(ctx, x, some)]
            yield from found

    def _producer(self, ctx: PatternContext, tensor: Tensor) -> Node | None:
        if tensor is not ctx.outputs[0]:
            return ctx.producer(tensor, self.op_type, domain=self.domain)
        return (
            ctx.node if (ctx.node.op_type, ctx.node.domain) == (self.op_type, self.domain) else None
        )
