"""Recognising attention, from the queries' product with the keys to the sum of the values.

Fused operators have been lowered by now, so they are found in the same way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
_MASKS = ("allowed", "sinks")  # the parts that broadcast over the scores, beside the biases


@pattern("MatMul", kernels=("cpu", "cuda"))
def attention(ctx: PatternContext, a: Tensor, b: Tensor) -> Tensor | None:
    if b.dtype not in (DataType.FLOAT, *ctx.half_types) or not (a.has_rank and b.has_rank):
        return None
    if b.rank not in (3, 4) or a.rank != b.rank:
        return None
    if (y := _weighted_sum(ctx, a, b)) is not None:
        return y
    y = _weighted_sum(ctx, b.mT, a.mT)  # as in diffusion models, which have their channels first
    return None if y is None else y.mT


def _weighted_sum(ctx: PatternContext, weights: Tensor, v: Tensor) -> Tensor | None:
    if not ctx.is_differentiated and (weights.shape[-2] == 1 or _is_from_cache(v)):
        return None  # for one query at a time, the runtime's matmuls are faster than tiles
    found = _Reader(ctx, v.dtype)
    scores = found.before_softmax(found.before_dropout(weights))
    if scores is None:
        return None
    product = found.producer(found.before_cap(found.before_masks(scores)), "MatMul")
    if product is None or not all(
        x.has_rank and x.rank == v.rank for x in product.inputs if x is not None
    ):
        return None
    if not (factors := found.factors(product)):
        return None
    q, k = factors
    has_one_key_head = v.rank == 4 and k.shape[1] == v.shape[1] == 1
    leading = slice(1 if has_one_key_head else -2)
    if not all(all(map(dims.agree, x.shape[leading], q.shape[leading])) for x in (k, v)):
        return None  # the kernel checks what cannot be told yet
    if not found.views:
        return found.result(q, k, v)
    return found.with_heads_split(product.outputs[0], q, k, v)


def _is_from_cache(v: Tensor) -> bool:
    """Whether the values are an input that has its heads first, or are appended to one."""
    v = source(v, traits.MOVEMENT - {"Transpose"} | {"Concat", f"{COMPOSITE}::UnlessEmpty"})
    return v.node is None and v.data is None and v.has_rank and v.rank >= 4


@dataclass
class _Reader:
    """A `before_` method goes back over nodes, notes what they do, and gives what they read.

    Attributes:
        views: The results of reshapes on the way.
        order: The transpose that gives the tensor last reached the axes of the weights, if any.
        masked: The tensors on the way to which a mask or a sink was joined.
    """

    ctx: PatternContext
    dtype: DataType
    scale: Tensor = field(default_factory=lambda: constant(1.0))
    biases: list[Tensor] = field(default_factory=list)
    parts: dict[str, Tensor] = field(default_factory=dict)
    is_safe: bool = False
    undropped: Tensor | None = None
    views: list[Tensor] = field(default_factory=list)
    order: Sequence[int] = ()
    has_transposes: bool = False
    masked: list[Tensor] = field(default_factory=list)

    @property
    def masks(self) -> list[Tensor]:
        return [*self.biases, *(self.parts[name] for name in _MASKS if name in self.parts)]

    def result(
        self, q: Tensor, k: Tensor, v: Tensor, *, layouts: Sequence[Sequence[Size]] = ()
    ) -> Tensor | None:
        """`layouts` are the other sizes that the weights have on the way."""
        rank, parts = v.rank, dict(self.parts)
        if not all(_fits(x, (*q.shape[:-1], k.shape[-2])) for x in self.masks):
            return None
        if rank == 4 and (shared := self.unrepeated(k, v)):
            k, v = shared
        if self.biases:
            first, *others = map(widened, self.biases)
            parts["bias"] = sum(others, first)
        if self.undropped is not None:
            parts |= self._draws(self.undropped, [*q.sizes[:-1], k.size(-2)], layouts)
        for name in parts.keys() & {*_MASKS, "bias", "row_seeds"}:
            x = parts[name].unsqueeze(range(rank - parts[name].rank))
            parts[name] = x if rank == 4 else x.unsqueeze(1)
        q, k, v = (x.swapaxes(1, 2) if rank == 4 else x.unsqueeze(2) for x in (q, k, v))
        parts = {name: widened(x) if x.is_float else x for name, x in parts.items()}
        whole = Attention(widened(q), widened(k), widened(v), self.scale, **parts)
        if self.ctx.target.kind == "cuda" and not whole.is_plain:
            return None  # node by node, its matmuls can at least run in half precision
        is_read_as_stored = q.dtype == self.dtype and self.dtype in self.ctx.target.half_types
        stored = self.dtype if is_read_as_stored else DataType.FLOAT
        y = whole.result(is_safe=self.is_safe, stored=stored).cast(self.dtype)
        return y.swapaxes(1, 2) if rank == 4 else y.squeeze(2)

    def with_heads_split(self, product: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """The result, if the views do nothing but split heads off an axis and merge them again."""
        if not all(x.has_rank for x in (*self.views, *self.masks)):
            return None
        others = {x.shape: x for x in self.views if x.rank != product.rank}
        if [len(shape) for shape in others] != [product.rank + 1]:
            return None
        (split,), merged = others.values(), [*q.sizes[:-1], k.size(-2)]
        if product.rank == 3 and all(x.shape[-2:] == product.shape[-2:] for x in self.views):
            # Bart and its heirs merge the heads into the batch for both matmuls.
            if any(x.rank == 3 for x in self.masks):
                return None
            heads = split.size(1)
            inputs = (x.reshape([q.size(0) // heads, heads, *x.sizes[1:]]) for x in (q, k, v))
            y = self.result(*inputs, layouts=[merged])
        else:
            y = self._grouped(product, split, q, k, v)
        return None if y is None else y.reshape([*q.sizes[:-1], v.size(-1)])

    def _grouped(
        self, product: Tensor, split: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor | None:
        """An Einsum merges the heads that share their keys into the axis of the queries."""
        *leading, group, _, keys = split.shape
        if (*leading, keys) != (*product.shape[:-2], product.shape[-1]):
            return None
        if not all(x.same_shape(split) or x.same_shape(product) for x in self.views):
            return None
        if not isinstance(group, int) or not all(x.same_shape(split) for x in self.masked):
            return None
        merged = [*q.sizes[:-1], k.size(-2)]
        sizes = [*q.sizes[:-2], group, q.size(-2) // group, k.size(-2)]
        heads = group if q.rank == 3 else q.size(1) * group

        def by_head(mask: Tensor) -> Tensor:
            mask = mask.unsqueeze(range(5 - mask.rank))
            if mask.shape[1:3] == (1, 1):
                return mask.squeeze(1)
            mask = op.Expand(mask, [1, q.size(1), group, 1, 1])
            return mask.reshape([mask.size(0), heads, *mask.sizes[3:]])

        if q.rank == 3:
            k, v = k.unsqueeze(1), v.unsqueeze(1)
        else:
            self.biases = [*map(by_head, self.biases)]
            self.parts |= {name: by_head(self.parts[name]) for name in _MASKS if name in self.parts}
        return self.result(
            q.reshape([q.size(0), heads, sizes[-2], q.size(-1)]), k, v, layouts=[merged, sizes]
        )

    def producer(self, x: Tensor, *op_types: str, domain: str = "") -> Node | None:
        """As `sole_producer`, through reshapes and transposes too, and the casts around a softmax
        of halves. The walk goes on from the node that is found, or else it fails."""
        skipped = ["Reshape", "Transpose", *(() if self.dtype == DataType.FLOAT else ["Cast"])]
        order = self.order
        while (node := self.ctx.sole_producer(x, *skipped)) and node.input().is_float:
            if node.op_type == "Reshape":
                self.views.append(x)
            elif node.op_type == "Transpose":
                if not (perm := node.attr("perm")) or len(order or perm) != len(perm):
                    return None
                order, self.has_transposes = [perm[i] for i in order or range(len(perm))], True
            x = node.input()
        if node := self.ctx.sole_producer(x, *op_types, domain=domain):
            self.order = () if list(order) == sorted(order) else order
        return None if self.views and self.has_transposes else node

    def before_dropout(self, x: Tensor) -> Tensor:
        if dropout := self.producer(x, "Dropout"):
            is_idle = len(dropout.inputs) < 3 or self.ctx.number(dropout.inputs[2]) == 0
            return dropout.input() if is_idle else x
        if (product := self.producer(x, "Mul")) and not self.order:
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
        if cut := self.producer(x, "Slice"):
            return self._before_sinks(cut)
        node = self.producer(x, "Softmax") or self.producer(x, "SafeSoftmax", domain=COMPOSITE)
        if not node or not self._is_along_keys(node.outputs[0], [node.attr("axis")]):
            return None
        self.is_safe = node.domain == COMPOSITE
        if len(node.inputs) == 1:
            return self._unshifted(node.input())
        # It has taken the mask off the rows that see no key, which the kernel needs no help with.
        add = self.ctx.sole_producer(node.input(), "Add")
        lifted = add and self.ctx.producer(add.input(1), "Where")
        if not add or not lifted:
            return None
        self.biases.append(self._mask(add, lifted.input(1)))
        return add.input(0)

    def _before_sinks(self, cut: Node) -> Tensor | None:
        """A column joins the scores for the softmax, and `cut` drops its weights."""
        starts, ends, axes, steps = (_integers(cut.optional(i)) for i in range(1, 5))
        if (starts, ends) != ([0], [-1]) or not (steps == [1] or cut.optional(4) is None):
            return None
        if not self._is_along_keys(cut.outputs[0], axes):
            return None
        # A view in between would have one key more than the scores, and fit no other.
        softmax = self.producer(cut.input(), "Softmax")
        if not softmax or not self._is_along_keys(softmax.outputs[0], [softmax.attr("axis")]):
            return None
        joined = self.producer(self._unshifted(softmax.input()), "Concat")
        if not joined or not self._is_along_keys(joined.outputs[0], [joined.attr("axis")]):
            return None
        if len(joined.inputs) != 2 or not joined.input(1).has_rank:
            return None
        self.parts["sinks"] = self._mask(joined, joined.input(1))
        return joined.input(0) if self.parts["sinks"].shape[-1] == 1 else None

    def _unshifted(self, x: Tensor) -> Tensor:
        """A softmax is the same without `- max(x)`, by which some models guard against overflow."""
        shift = self.ctx.sole_producer(x, "Sub")
        most = shift and self.ctx.sole_producer(shift.input(1), "ReduceMax")
        if not shift or not most or most.input() is not shift.input() or not most.attr("keepdims"):
            return x
        if not self._is_along_keys(x, _integers(most.optional(1))):
            return x
        is_shared = self.ctx.is_shared
        self.ctx = replace(self.ctx, is_shared=lambda y: y is not shift.input() and is_shared(y))
        return shift.input()

    def _is_along_keys(self, x: Tensor, axes: Sequence[int]) -> bool:
        if not x.has_rank or not x.rank:
            return False
        return [axis % x.rank for axis in axes] == [(self.order or range(x.rank))[-1]]

    def _mask(self, node: Node, mask: Tensor) -> Tensor:
        """`mask`, which `node` applies to the scores, with the axes of the weights."""
        self.masked.append(node.input() if node.op_type == "Concat" else node.outputs[0])
        if not self.order or not mask.has_rank:
            return mask
        return mask.unsqueeze(range(len(self.order) - mask.rank)).transpose(self.order)

    def before_masks(self, x: Tensor) -> Tensor:
        while add := self.producer(x, "Add"):
            first = self._leads_to_product(add.input(0))
            x = add.input(0 if first else 1)
            self.biases.append(self._mask(add, add.input(1 if first else 0)))
        if where := self.producer(x, "Where"):
            condition, chosen, other = (where.input(i) for i in range(3))
            if self._is_constant(chosen):
                condition, chosen, other = ~condition, other, chosen
            if self._is_constant(other) and chosen.has_rank and other.rank <= chosen.rank:
                self.parts |= {"allowed": self._mask(where, condition), "fill": other.reshape([])}
                x = chosen
        elif len(self.biases) == 1 and (allowed := self._as_booleans(self.biases[0])) is not None:
            self.parts |= {"allowed": allowed, "fill": constant(-math.inf)}
            self.biases.clear()
        return x

    def before_cap(self, x: Tensor) -> Tensor:
        x = self._before_factors(x)
        if not (tanh := self.producer(x, "Tanh")):
            return x
        self.parts["cap"], self.scale = self.scale, constant(1.0)
        return self._before_factors(tanh.input())

    def factors(self, product: Node) -> tuple[Tensor, Tensor] | None:
        """The queries and the keys, with their scales taken off."""
        q, k = (self.unscaled(product.input(i)) for i in (0, 1))
        if not all(x.has_rank for x in (q, k)):
            return None
        k = self.unscaled(self.transposed(k))
        if not self.order:
            return q, k
        *leading, queries, keys = self.order
        if max(leading) > min(queries, keys):
            return None
        q, k = (x.transpose(*leading, q.rank - 2, q.rank - 1) for x in (q, k))
        return (q, k) if queries < keys else (k, q)

    def _before_factors(self, x: Tensor) -> Tensor:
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

    def _draws(
        self, weights: Tensor, sizes: Sequence[Size], layouts: Sequence[Sequence[Size]]
    ) -> dict[str, Tensor]:
        """Dropout reads the shape of `weights`, which must not be computed for that alone."""
        own = next(layout for layout in (*layouts, sizes) if len(layout) == weights.rank)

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
        on_the_way = "Add", "Where", "Mul", "Div", "Tanh", "Reshape", "Transpose"
        node = self.ctx.sole_producer(x, "MatMul", *on_the_way)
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


def _integers(x: Tensor | None) -> list[int]:
    """The contents of a vector, or none if they are not known."""
    return [] if x is None or x.value is None else x.value.reshape(-1).tolist()


def _fits(mask: Tensor, scores: Shape) -> bool:
    if not mask.has_rank or mask.rank > len(scores):
        return False
    return all(
        m == 1 or n != 1 for m, n in zip(dims.aligned(mask.shape, len(scores)), scores, strict=True)
    )
