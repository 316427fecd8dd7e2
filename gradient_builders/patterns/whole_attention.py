"""Recognising attention, from the queries' product with the keys to the sum of the values.

Fused operators have been lowered by now, so they are found in the same way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradient_builders import traits
from gradient_builders.core import (
    COMPOSITE,
    DataType,
    Node,
    PatternContext,
    Rewriter,
    Size,
    Tensor,
    constant,
    dims,
    op,
    pattern,
    vector,
)
from gradient_builders.core.dims import Shape
from gradient_builders.core.matching import Named, call
from gradient_builders.core.node import source
from gradient_builders.formulas import widened
from gradient_builders.rules.attention import Attention

_SEEDS = Named("row_seeds") * Named("column_seeds")
_KEEP = call(
    "Cast", call("Greater", _SEEDS | call("Reshape", _SEEDS, Named("shape")), Named("threshold"))
)
_DROPOUT = _KEEP * Named("gain")


@pattern("MatMul", kernels=("cpu", "cuda"))
def attention(ctx: PatternContext, weights: Tensor, v: Tensor) -> Tensor | None:
    if v.dtype not in (DataType.FLOAT, *ctx.half_types) or not (weights.has_rank and v.has_rank):
        return None
    if v.rank not in (3, 4) or weights.rank != v.rank:
        return None
    if not ctx.is_differentiated and (weights.shape[-2] == 1 or _is_from_cache(v)):
        return None  # for one query at a time, the runtime's matmuls are faster than tiles
    found = _Reader(ctx, v.dtype)
    scores = found.before_softmax(found.before_dropout(weights))
    product = None if scores is None else found.producer(found.before_masks(scores), "MatMul")
    if product is None:
        return None
    q, k = (found.unscaled(product.input(i)) for i in (0, 1))
    if not all(x.has_rank and x.rank == v.rank for x in (q, k)):
        return None
    k = found.unscaled(found.transposed(k))
    if not all(_agree(x.shape[:-2], q.shape[:-2]) for x in (k, v)):
        return None
    if not found.views:
        return found.result(q, k, v)
    if (heads := found.heads(product.outputs[0])) is None:
        return None
    y = found.result(*(x.reshape([q.size(0) // heads, heads, *x.sizes[1:]]) for x in (q, k, v)))
    return None if y is None else y.reshape([*q.sizes[:2], v.size(2)])


def _is_from_cache(v: Tensor) -> bool:
    """Whether the values are an input that has its heads first, or are appended to one."""
    v = source(v, traits.MOVEMENT - {"Transpose"} | {"Concat", f"{COMPOSITE}::UnlessEmpty"})
    return v.node is None and v.data is None and v.has_rank and v.rank >= 4


@dataclass
class _Reader:
    """A `before_` method goes back over nodes, notes what they do, and gives what they read.

    Attributes:
        views: The results of reshapes on the way. Bart and its heirs merge the heads into the
            batch for both matmuls, and split them off again for each mask.
    """

    ctx: PatternContext
    dtype: DataType
    scale: Tensor = field(default_factory=lambda: constant(1.0))
    biases: list[Tensor] = field(default_factory=list)
    parts: dict[str, Tensor] = field(default_factory=dict)
    is_safe: bool = False
    undropped: Tensor | None = None
    views: list[Tensor] = field(default_factory=list)

    @property
    def masks(self) -> list[Tensor]:
        return [*self.biases, *(x for name, x in self.parts.items() if name == "allowed")]

    def result(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        rank, parts = v.rank, dict(self.parts)
        if not all(_fits(x, (*q.shape[:-1], k.shape[-2])) for x in self.masks):
            return None
        if rank == 4 and (shared := self.unrepeated(k, v)):
            k, v = shared
        if self.biases:
            first, *others = map(widened, self.biases)
            parts["bias"] = sum(others, first)
        if self.undropped is not None:
            parts |= self._draws(self.undropped, [*q.sizes[:-1], k.size(-2)])
        for name in parts.keys() & {"allowed", "bias", "row_seeds"}:
            x = parts[name].unsqueeze(range(rank - parts[name].rank))
            parts[name] = x if rank == 4 else x.unsqueeze(1)
        q, k, v = (x.swapaxes(1, 2) if rank == 4 else x.unsqueeze(2) for x in (q, k, v))
        parts = {name: widened(x) if x.is_float else x for name, x in parts.items()}
        whole = Attention(widened(q), widened(k), widened(v), self.scale, **parts)
        y = whole.result(is_safe=self.is_safe).cast(self.dtype)
        return y.swapaxes(1, 2) if rank == 4 else y.squeeze(2)

    def heads(self, product: Tensor) -> Size | None:
        """How many, if the views do nothing but split them off the batch and merge them again."""
        if product.rank != 3 or not all(x.has_rank for x in (*self.views, *self.masks)):
            return None
        split = {x.shape: x for x in self.views if x.rank != 3}
        if [len(shape) for shape in split] != [4] or any(x.rank == 3 for x in self.masks):
            return None
        if any(x.shape[-2:] != product.shape[-2:] for x in self.views):
            return None
        return split.popitem()[1].size(1)

    def producer(self, x: Tensor, *op_types: str, domain: str = "") -> Node | None:
        """As `sole_producer`, through reshapes too, and the casts around a softmax of halves."""
        skipped = ("Reshape",) if self.dtype == DataType.FLOAT else ("Reshape", "Cast")
        while (node := self.ctx.sole_producer(x, *skipped)) and node.input().is_float:
            if node.op_type == "Reshape":
                self.views.append(x)
            x = node.input()
        return self.ctx.sole_producer(x, *op_types, domain=domain)

    def before_dropout(self, x: Tensor) -> Tensor:
        if dropout := self.producer(x, "Dropout"):
            is_idle = len(dropout.inputs) < 3 or self.ctx.number(dropout.inputs[2]) == 0
            return dropout.input() if is_idle else x
        if product := self.producer(x, "Mul"):
            for found in _DROPOUT.matches(self.ctx, product.input(1), {}):
                rows, columns = found["row_seeds"], found["column_seeds"]
                numbers = {name: found[name] for name in ("threshold", "gain")}
                are_fixed = all(self._is_constant(n) and not n.rank for n in numbers.values())
                if are_fixed and _is_outer_product(rows, columns, product.outputs[0]):
                    self.parts |= {"row_seeds": rows, "column_seeds": columns, **numbers}
                    self.undropped = product.input(0)
                    return self.undropped
        return x

    def before_softmax(self, x: Tensor) -> Tensor | None:
        node = self.producer(x, "Softmax") or self.producer(x, "SafeSoftmax", domain=COMPOSITE)
        if not node or not (y := node.outputs[0]).has_rank:
            return None
        if node.attr("axis") not in (-1, y.rank - 1):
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
        while add := self.producer(x, "Add"):
            first = self._leads_to_product(add.input(0))
            x = add.input(0 if first else 1)
            self.biases.append(add.input(1 if first else 0))
        if where := self.producer(x, "Where"):
            condition, chosen, other = (where.input(i) for i in range(3))
            if self._is_constant(chosen):
                condition, chosen, other = ~condition, other, chosen
            if self._is_constant(other) and chosen.has_rank and other.rank <= chosen.rank:
                self.parts |= {"allowed": condition, "fill": other.reshape([])}
                x = chosen
        elif len(self.biases) == 1 and (allowed := self._as_booleans(self.biases[0])) is not None:
            self.parts |= {"allowed": allowed, "fill": constant(-math.inf)}
            self.biases.clear()
        while node := self.producer(x, "Mul", "Div"):
            if (inner := self._scaled(node)) is None:
                break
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

    def _draws(self, weights: Tensor, sizes: Sequence[Size]) -> dict[str, Tensor]:
        """Dropout reads the shape of `weights`, which must not be computed for that alone."""
        own = sizes if weights.rank == len(sizes) else [sizes[0] * sizes[1], *sizes[2:]]

        def visit(node: Node, _original: Node) -> list[Tensor] | None:
            is_read = node.operator == "Shape" and node.input() is weights
            return [vector(own[node.attr("start") : node.attr("end")])] if is_read else None

        rewrite = Rewriter({weights: weights}, visit)
        rows, columns = rewrite([self.parts["row_seeds"], self.parts["column_seeds"]])
        return {"row_seeds": rows.reshape([*sizes[:-1], 1]), "column_seeds": columns}

    def _scaled(self, node: Node) -> Tensor | None:
        for position in (1, 0) if node.op_type == "Mul" else (1,):
            factor, x = node.input(position), node.input(1 - position)
            if self._is_constant(factor) and x.has_rank and factor.rank <= x.rank:
                self.scale = op[node.op_type](self.scale, widened(factor).reshape([]))
                return x
        return None

    def _as_booleans(self, bias: Tensor) -> Tensor | None:
        """They take a quarter of the memory."""
        where = self.ctx.producer(self.ctx.source(bias), "Where")
        if not where or not where.input().has_rank:
            return None
        numbers = [self.ctx.number(x) for x in where.inputs[1:]]
        if numbers == [-math.inf, 0]:
            return ~where.input()
        return where.input() if numbers == [0, -math.inf] else None

    def _leads_to_product(self, x: Tensor) -> bool:
        node = self.ctx.sole_producer(x, "MatMul", "Add", "Where", "Mul", "Div", "Reshape")
        if node is None or node.op_type == "MatMul":
            return node is not None
        return any(self._leads_to_product(x) for x in node.inputs if x is not None)

    def _is_constant(self, x: Tensor) -> bool:
        """Whether it is one number, which follows from constants and shapes."""
        if not x.has_rank or dims.product(x.shape) != 1:
            return False
        pending, seen = [x], set[Tensor | None]()
        while pending:
            if self.ctx.is_protected(x := pending.pop()) or (x.node is None and x.data is None):
                return False
            if x.node and x.node.operator not in traits.SHAPE_ONLY:
                pending += [
                    read for read in x.node.operands if read is not None and read not in seen
                ]
                seen.update(x.node.operands)
        return True


def _is_outer_product(rows: Tensor, columns: Tensor, weights: Tensor) -> bool:
    if not all(x.has_rank for x in (rows, columns, weights)) or rows.dtype != DataType.INT32:
        return False
    return rows.rank == weights.rank and rows.shape[-1] == 1 and columns.rank == 1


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
