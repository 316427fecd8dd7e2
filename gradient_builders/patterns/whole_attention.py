"""Recognising attention, from the queries' product with the keys to the sum of the values.

Fused operators have been lowered by now, so they are found in the same way.
"""

import math
from dataclasses import dataclass, field

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    DataType,
    Node,
    PatternContext,
    Tensor,
    constant,
    dims,
    op,
    pattern,
)
from gradient_builders.core.dims import Shape
from gradient_builders.core.matching import Named, call
from gradient_builders.rules.attention import Attention

_DRAWS = Named("row_draws") * Named("column_draws")
_KEEP = call(
    "Cast", call("Greater", _DRAWS | call("Reshape", _DRAWS, Named("shape")), Named("threshold"))
)
_DROPOUT = _KEEP * Named("gain")


@pattern("MatMul", for_kernels=True)
def attention(ctx: PatternContext, weights: Tensor, v: Tensor) -> Tensor | None:
    if v.dtype != DataType.FLOAT or not v.has_rank or v.rank not in (3, 4):
        return None
    found = _Reader(ctx)
    scores = found.before_softmax(found.before_dropout(weights))
    product = None if scores is None else ctx.sole_producer(found.before_masks(scores), "MatMul")
    if product is None:
        return None
    q, k = (found.unscaled(product.input(i)) for i in (0, 1))
    if not all(x.has_rank and x.rank == v.rank for x in (q, k)):
        return None
    k = found.unscaled(found.transposed(k))
    shape = (*q.shape[:-1], k.shape[-2])
    masks = [*found.biases, *(x for name, x in found.parts.items() if name == "allowed")]
    if not all(_fits(x, shape) for x in masks):
        return None
    if not all(_agree(x.shape[:-2], q.shape[:-2]) for x in (k, v)):
        return None
    if v.rank == 4 and (shared := found.unrepeated(k, v)):
        k, v = shared
    parts = found.parts | ({"bias": sum(found.biases[1:], found.biases[0])} if found.biases else {})
    for name in parts.keys() & {"allowed", "bias", "row_draws"}:
        x = parts[name].unsqueeze(range(v.rank - parts[name].rank))
        parts[name] = x if v.rank == 4 else x.unsqueeze(1)
    q, k, v = (x.swapaxes(1, 2) if x.rank == 4 else x.unsqueeze(2) for x in (q, k, v))
    y = Attention(q, k, v, found.scale, **parts).result(is_safe=found.is_safe)
    return y.swapaxes(1, 2) if ctx.outputs[0].rank == 4 else y.squeeze(2)


@dataclass
class _Reader:
    """Each method goes back over some nodes, notes what they do, and gives what they read."""

    ctx: PatternContext
    scale: Tensor = field(default_factory=lambda: constant(1.0))
    biases: list[Tensor] = field(default_factory=list)
    parts: dict[str, Tensor] = field(default_factory=dict)
    is_safe: bool = False

    def before_dropout(self, x: Tensor) -> Tensor:
        if dropout := self.ctx.sole_producer(x, "Dropout"):
            is_idle = len(dropout.inputs) < 3 or self.ctx.number(dropout.inputs[2]) == 0
            return dropout.input() if is_idle else x
        if product := self.ctx.sole_producer(x, "Mul"):
            for found in _DROPOUT.matches(self.ctx, product.input(1), {}):
                rows, columns = found["row_draws"], found["column_draws"]
                numbers = {name: found[name] for name in ("threshold", "gain")}
                is_outer = (
                    rows.has_rank and rows.rank == x.rank and columns.has_rank and columns.rank == 1
                )
                is_outer = is_outer and rows.dtype == DataType.INT32 and rows.shape[-1] == 1
                if is_outer and all(self._is_constant(n) and not n.rank for n in numbers.values()):
                    self.parts |= {"row_draws": rows, "column_draws": columns, **numbers}
                    return product.input(0)
        return x

    def before_softmax(self, x: Tensor) -> Tensor | None:
        node = self.ctx.sole_producer(x, "Softmax") or self.ctx.sole_producer(
            x, "SafeSoftmax", domain=COMPOSITE
        )
        if not node or not x.has_rank or node.attr("axis") not in (-1, x.rank - 1):
            return None
        self.is_safe = node.domain == COMPOSITE
        if len(node.inputs) == 1:
            return node.input()
        # It has taken the mask off the rows that see no key, which the kernel needs no help with.
        add = self.ctx.sole_producer(node.input(), "Add")
        lifted = add and self.ctx.producer(add.input(1), "Where")
        if not add or not lifted:
            return None
        self.biases.append(lifted.input(1))
        return add.input(0)

    def before_masks(self, x: Tensor) -> Tensor:
        while add := self.ctx.sole_producer(x, "Add"):
            first = self._leads_to_product(add.input(0))
            x = add.input(0 if first else 1)
            self.biases.append(add.input(1 if first else 0))
        if where := self.ctx.sole_producer(x, "Where"):
            condition, chosen, other = (where.input(i) for i in range(3))
            if self._is_constant(chosen):
                condition, chosen, other = ~condition, other, chosen
            if self._is_constant(other) and other.rank <= x.rank:
                self.parts |= {"allowed": condition, "fill": other.reshape([])}
                x = chosen
        elif len(self.biases) == 1 and (allowed := self._as_booleans(self.biases[0])) is not None:
            self.parts |= {"allowed": allowed, "fill": constant(-math.inf)}
            self.biases.clear()
        while (node := self.ctx.sole_producer(x, "Mul", "Div")) and (
            inner := self._scaled(node)
        ) is not None:
            x = inner
        return x

    def unscaled(self, x: Tensor) -> Tensor:
        node = self.ctx.producer(self.ctx.source(x), "Mul", "Div")
        return x if not node or (inner := self._scaled(node)) is None else inner

    def transposed(self, x: Tensor) -> Tensor:
        """`x.mT`, which often is what `x` was made from."""
        node = self.ctx.producer(x, "Transpose")
        swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return node.input() if node and tuple(node.attr("perm") or ()) == swap else x.mT

    def unrepeated(self, *tensors: Tensor) -> list[Tensor] | None:
        """Keys and values from before each head was repeated for its group of queries."""
        found = []
        for x in tensors:
            merge = self.ctx.producer(x, "Reshape")
            repeat = merge and self.ctx.producer(merge.input(), "Expand")
            if not merge or not repeat or not (single := repeat.input()).has_rank:
                return None
            if single.rank != 5 or single.shape[2] != 1 or not dims.static(x.shape[1::2]):
                return None
            batch, heads, _, length, size = single.shape
            if (batch, length, size) != (x.shape[0], *x.shape[2:]) or not isinstance(heads, int):
                return None
            if not merge.input().has_rank or merge.input().shape[:2] != (batch, heads):
                return None
            found.append(single.squeeze(2))
        return found if len({x.shape[1] for x in found}) == 1 else None

    def _scaled(self, node: Node) -> Tensor | None:
        for position in (1, 0) if node.op_type == "Mul" else (1,):
            factor, x = node.input(position), node.input(1 - position)
            if self._is_constant(factor) and x.has_rank and factor.rank <= x.rank:
                self.scale = op[node.op_type](self.scale, factor.reshape([]))
                return x
        return None

    def _as_booleans(self, bias: Tensor) -> Tensor | None:
        """They take a quarter of the memory."""
        where = self.ctx.producer(self.ctx.source(bias), "Where")
        if not where or not where.input().has_rank:
            return None
        numbers = [self.ctx.number(x) for x in where.inputs[1:]]
        return (
            where.input()
            if numbers == [0, -math.inf]
            else ~where.input()
            if numbers == [-math.inf, 0]
            else None
        )

    def _leads_to_product(self, x: Tensor) -> bool:
        node = self.ctx.sole_producer(x, "MatMul", "Add", "Where", "Mul", "Div")
        if node is None or node.op_type == "MatMul":
            return node is not None
        return any(self._leads_to_product(x) for x in node.inputs if x is not None)

    def _is_constant(self, x: Tensor) -> bool:
        """Whether it is one number, which follows from constants and shapes."""
        if not x.has_rank or dims.product(x.shape) != 1:
            return False
        pending = [x]
        while pending:
            if self.ctx.is_protected(x := pending.pop()) or (x.node is None and x.data is None):
                return False
            if x.node and x.node.operator not in traits.SHAPE_ONLY:
                pending += [operand for operand in x.node.operands if operand is not None]
        return True


def _agree(a: Shape, b: Shape) -> bool:
    """Whether neither is broadcast, as far as can be told. The kernel checks the rest."""
    pairs = zip(a, b, strict=True)
    return all(
        m == n or (1 not in (m, n) and (dims.is_vague(m) or dims.is_vague(n))) for m, n in pairs
    )


def _fits(mask: Tensor, scores: Shape) -> bool:
    if not mask.has_rank or mask.rank > len(scores):
        return False
    return all(
        m == 1 or n != 1 for m, n in zip(dims.aligned(mask.shape, len(scores)), scores, strict=True)
    )
