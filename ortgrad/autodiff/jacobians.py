"""Whole Jacobians of symbolic tensors: one pass for a unit vector, batched over all of them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

from gradient_builders.catalogue import RuleBook
from gradient_builders.core import (
    DataType,
    Spec,
    Tensor,
    arange,
    constant,
    loop,
    nested,
    op,
    placeholder,
    topological,
)
from gradient_builders.core.node import random_nodes
from ortgrad.autodiff.batching import batch
from ortgrad.autodiff.grad import pull_back, push_forward

Mode = Literal["auto", "forward", "reverse"]

_CHUNK = 1 << 22  # elements in the largest tensor of a chunk
_TYPICAL_SIZE = 32  # of an axis that is not fixed


def jacobians(
    ys: Sequence[Tensor], xs: Sequence[Tensor], mode: Mode, chunk_size: int | None, rules: RuleBook
) -> list[list[Tensor]]:
    """For each of `ys`, its Jacobian by each of `xs`."""
    is_forward = (_cheaper_mode(ys, xs, rules) if mode == "auto" else mode) == "forward"
    sources = xs if is_forward else ys
    index = placeholder(Spec(DataType.INT64, ()))
    bounds = list(accumulate(map(op.Size, sources), initial=constant(0)))
    spans = list(pairwise(bounds))
    unit = [
        op.Range(*span, 1).reshape_like(x).equal(index).cast(x.dtype)
        for x, span in zip(sources, spans, strict=True)
    ]
    products = push_forward(ys, xs, unit) if is_forward else pull_back(ys, unit, xs)
    most = _fitting(ys, xs) if chunk_size is None else constant(chunk_size)
    stacks, made = _for_each(index, bounds[-1], products, most)
    pairs = zip(stacks, ys if is_forward else xs, strict=True)
    tables = [stack.reshape([made, op.Size(x)]) for stack, x in pairs]

    def block(i: int, j: int) -> Tensor:
        table, span = (tables[i], spans[j]) if is_forward else (tables[j], spans[i])
        own = table if len(spans) == 1 and made is span[1] else table.slice(0, *span)
        return (own.mT if is_forward else own).reshape([op.Shape(ys[i]), op.Shape(xs[j])])

    return [[block(i, j) for j in range(len(xs))] for i in range(len(ys))]


def _cheaper_mode(ys: Sequence[Tensor], xs: Sequence[Tensor], rules: RuleBook) -> Mode:
    """Forward mode takes a pass for each element of `xs`, and reverse mode for each of `ys`."""
    nodes = topological(ys)
    # A user's rule need not be linear, and a loop that carries tangents would draw again.
    if any(map(rules.users_rule, nested(nodes))) or random_nodes(n for n in nodes if n.bodies):
        return "reverse"
    if not all(x.has_rank for x in (*xs, *ys)):
        return "reverse"
    return "forward" if sum(map(_elements, xs)) < sum(map(_elements, ys)) else "reverse"


def _elements(x: Tensor) -> int:
    return math.prod(n if isinstance(n, int) else _TYPICAL_SIZE for n in x.spec.shape or ())


def _fitting(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
    """How many directions make a chunk, judged by the largest tensor between `xs` and `ys`."""
    varied = dict.fromkeys(xs)
    for node in topological(ys):
        if any(x in varied for x in node.operands):
            varied |= {y: None for y in node.outputs if y.is_float and y.spec.kind == "tensor"}
    largest = op.Size(max(varied, key=_elements))
    return op.Max(op.Div(_CHUNK, op.Max(largest, 1)), 1)


def _for_each(
    index: Tensor, count: Tensor, outputs: Sequence[Tensor], most: Tensor
) -> tuple[Sequence[Tensor], Tensor]:
    """`outputs` for each `index` below `count`, `most` at a time, and how many that made."""
    chunks = op.Div(count + (most - 1), most)
    if chunks.value is not None and chunks.value == 1:
        return batch(outputs, {index: arange(count)}, draw_anew=False), count
    width = op.Max(op.Div(count + chunks - 1, op.Max(chunks, 1)), 1)  # even, to waste the least
    offsets = arange(width)

    def chunk(number: Tensor, going: Tensor) -> list[Tensor]:
        return [going, *batch(outputs, {index: offsets + number * width}, draw_anew=False)]

    return loop(chunk, chunks, constant(True), []), chunks * width
