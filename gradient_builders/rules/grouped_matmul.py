"""Matmuls in which each group of rows has a matrix of its own, as a mixture's experts have.

The rows are sorted by group: those of group `i` are `offsets[i]` to `offsets[i + 1]`. The two
products here are each other's gradients. Their definitions loop over the groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradient_builders.core import (
    COMPOSITE,
    Context,
    Node,
    Tensor,
    composite,
    constant,
    full,
    gradient,
    loop,
    op,
    scalar,
)
from gradient_builders.core.control import call
from gradient_builders.formulas import biased
from gradient_builders.packed_experts import ExpertPacking


@dataclass(frozen=True)
class Linears:
    """A linear layer for each group. `weights` is [groups, outputs, inputs], or else packed."""

    weights: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    packing: ExpertPacking | None = None

    @staticmethod
    def of(node: Node) -> "Linears":
        """Those of a GroupedMatMul."""
        bias, scales, zeros, global_scales = (node.optional(i) for i in range(3, 7))
        return Linears(node.input(2), bias, scales, zeros, global_scales, node.attrs["packing"])

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weights, self.bias, self.scales, self.zeros, self.global_scales


def grouped_matmul(
    x: Tensor, offsets: Tensor, layers: Linears, *, transpose: bool = True
) -> Tensor:
    """`x @ weights.T + bias` for each group, or without `transpose`, `x @ weights + bias`."""
    inputs, packing = (x, offsets, *layers.tensors), layers.packing

    def definition(*present: Tensor) -> list[Tensor]:
        x, offsets, weights, *rest = present
        bias, scales, zeros, factors = (None if t is None else rest.pop(0) for t in inputs[3:])
        own = Linears(weights, bias, scales, zeros, factors, packing)
        return [_group_by_group(x, offsets, own, transpose)]

    attrs = {"transpose": transpose, "packing": packing}
    return call("GroupedMatMul", inputs, attrs, definition, domain=COMPOSITE, version=1).outputs[0]


def _group_by_group(x: Tensor, offsets: Tensor, layers: Linears, transpose: bool) -> Tensor:
    """A group without rows is skipped, and only one matrix is unpacked at a time."""
    packing = layers.packing
    outputs, inputs = (packing.N, packing.K) if packing else layers.weights.sizes[1:]
    width = outputs if transpose else inputs
    used = op.NonZero(offsets.slice(0, 1) > offsets.slice(0, 0, -1)).flatten()

    def multiply(index: Tensor, going: Tensor, results: Tensor) -> list[Tensor]:
        group = op.Gather(used, index)
        w = op.Gather(layers.weights, group)
        bias, *scaling = (None if t is None else op.Gather(t, group) for t in layers.tensors[1:])
        w = packing.matrix(w, *scaling).cast(x.dtype) if packing else w
        y = biased(_rows(x, offsets, group) @ (w.mT if transpose else w), bias)
        return [going, op.SequenceInsert(results, y)]

    no_rows = op.SequenceConstruct(full([0, width], 0, x.dtype))
    (results,) = loop(multiply, scalar(used.size(0)), constant(True), [no_rows])
    return op.ConcatFromSequence(results, axis=0).reshape([x.size(0), width])


def grouped_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a.T @ b` for each group, stacked."""

    def definition(a: Tensor, b: Tensor, offsets: Tensor) -> list[Tensor]:
        def multiply(group: Tensor, going: Tensor) -> list[Tensor]:
            # Older runtimes leave a sum of no products unwritten, so a row of zeros is added.
            left, right = (op.Pad(_rows(x, offsets, group), [0, 0, 1, 0]) for x in (a, b))
            return [going, op.Gemm(left, right, transA=1)]

        groups = offsets.size(0) - 1
        (stack,) = loop(multiply, scalar(groups), constant(True), [])
        return [stack.reshape([groups, a.size(1), b.size(1)])]

    return composite("GroupedOuter", definition, a, b, offsets)[0]


def _rows(x: Tensor, offsets: Tensor, group: Tensor) -> Tensor:
    return x.slice(0, op.Gather(offsets, group), op.Gather(offsets, group + 1))


@gradient("GroupedMatMul", domain=COMPOSITE)
def grouped_matmul_gradient(ctx: Context, dy: Tensor, *, transpose: bool) -> list[Tensor | None]:
    (x, offsets, *_), layers = ctx.inputs, Linears.of(ctx.node)
    dx = grouped_matmul(dy, offsets, replace(layers, bias=None), transpose=not transpose)
    d_weights = d_bias = None
    if not layers.packing:
        d_weights = grouped_outer(*((dy, x) if transpose else (x, dy)), offsets)
    if layers.bias is not None:
        d_bias = grouped_outer(dy, full([dy.size(0), 1], 1, dy.dtype), offsets).squeeze(2)

    def of_scales(position: int, field: str) -> Tensor | None:
        """These seldom train, so the loop is differentiated as it stands."""

        def product(scales: Tensor) -> Sequence[Tensor]:
            return [_group_by_group(x, offsets, replace(layers, **{field: scales}), transpose)]  # type: ignore[arg-type]

        is_needed = position < len(ctx.inputs) and ctx.needs_input_grad[position]
        return ctx.vjp(product, [ctx.inputs[position]], [dy])[1][0] if is_needed else None

    scaling = of_scales(4, "scales"), None, of_scales(6, "global_scales")
    return [dx, None, d_weights, d_bias, *scaling][: len(ctx.inputs)]


@gradient("GroupedOuter", domain=COMPOSITE, wrt=[0, 1])
def grouped_outer_gradient(ctx: Context, dy: Tensor) -> tuple[Tensor, Tensor]:
    (a, b, offsets), layers = ctx.inputs, Linears(dy)
    return grouped_matmul(b, offsets, layers), grouped_matmul(a, offsets, layers, transpose=False)
