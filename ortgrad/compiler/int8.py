"""`precision="int8"`: matmuls with a frozen matrix in 8-bit integers, by c/int8.c.

Both factors get a scale for each block along the summed axis. That costs a gradient about as much
accuracy as bf16 does, but a forward pass three times more. So the forward pass takes part only
where the model is served so.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradient_builders.core import (
    COMPOSITE,
    DataType,
    DeviceTarget,
    Node,
    NodeContext,
    Rewriter,
    Tensor,
    composite,
    dims,
    emitting,
    op,
    topological,
    vector,
)
from gradient_builders.core.node import producer, site
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from ortgrad.compiler import kernels, matmuls
from ortgrad.compiler.forms import matmul_sums, packed
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.fusion.operators import FLOATS
from ortgrad.compiler.kernels.toolchain import has_feature
from ortgrad.compiler.options import CompileOptions
from ortgrad.graph.graph import Graph

OPERATOR = f"{COMPOSITE}::Int8MatMul"
BLOCK = 64

# How large all weights' levels may be, by the first of these macros that the compiler defines.
# Without VNNI, x86 adds two products in 16 bits, so two neighbours share the range of one.
_WEIGHT_LIMITS = {
    "__AVX512VNNI__": 128,
    "__AVXVNNI__": 128,
    "__ARM_FEATURE_MATMUL_INT8": 128,
    "__ARM_FEATURE_DOTPROD": 128,
    "__AVX512BW__": 64,
    "__AVX512F__": 0,
    "__AVX2__": 64,
}
_NARROW = 32  # a thinner matrix does not repay quantizing the activations
_SERVED_IN_INT8 = 4  # MatMulNBits' accuracy_level
_SERVED_BLOCKS = (16, 32, 64, 128, 256)
_TINY = 2.0**-120  # as in c/int8_matmul.h


def weight_limit() -> int:
    """0 if this processor has no instructions for it."""
    return next((n for name, n in _WEIGHT_LIMITS.items() if has_feature(name)), 0)


def is_available(target: DeviceTarget) -> bool:
    """If not, it warns."""
    if target.kind != "cpu":
        _warn("it runs only on the CPU")
    elif not target.has_kernels:
        _warn("it needs native kernels, and this step has only standard operators")
    elif not weight_limit():
        _warn("this processor has no instructions for it")
    else:
        return True
    return False


def _warn(reason: str) -> None:
    logging.getLogger("ortgrad").warning('Using "bf16" in place of "int8": %s.', reason)


def with_int8_matmuls(graph: Graph, loss: str) -> Graph:
    """It comes just before mixed precision. What `loss` needs is the forward pass."""
    forward = set(topological([graph.outputs[loss]]))
    has_backward = any(
        y.is_float and y.node and y.node not in forward for y in graph.outputs.values()
    )

    def visit(node: Node, original: Node) -> list[Tensor] | None:
        if site().body is not None:  # each trip of a loop would quantize the matrix again
            return None
        with emitting(name=node.name, internal=True):
            y = _in_int8(node, is_forward=original in forward)
        return None if y is None else [y.assume(node.outputs[0].spec.shape)]

    graph = graph.rewritten(Rewriter(visit=visit, exact=True))
    if has_backward and not any(node.operator == OPERATOR for node in graph.nodes):
        _warn("no gradient passes through a frozen matrix of floats or of a MatMulNBits")
    return graph


class _Product(NamedTuple):
    """`x @ w + u @ v`, where the thin factors `u` and `v` may be missing."""

    x: Tensor
    w: Tensor  # as it is stored, or the result of an Unpack
    transpose_w: bool
    thin: Sequence[Tensor] = ()
    transpose_v: bool = False

    @property
    def unpack(self) -> Node | None:
        return producer(self.w, f"{COMPOSITE}::Unpack")

    @property
    def keeps_levels(self) -> bool:
        """Whether `w` is packed in blocks along the summed axis."""
        return bool(self.unpack and self.transpose_w)


def _in_int8(node: Node, *, is_forward: bool) -> Tensor | None:
    if not (p := _with_frozen_matrix(node)) or p.keeps_levels != is_forward:
        return None
    if not (rounding := _as_served(p.unpack) if p.unpack and is_forward else (BLOCK, 127)):
        return None
    y = _composite(p, *rounding)
    return (y * node.attr("alpha") if node.op_type == "Gemm" else y).cast(p.x.dtype)


def _with_frozen_matrix(node: Node) -> _Product | None:
    inputs = [x for x in node.inputs if x is not None]
    if node.operator == matmul_sums.OPERATOR:
        transpose_v, transpose_w = map(bool, node.attrs["transposed"])
        p = _Product(inputs[2], inputs[3], transpose_w, inputs[:2], transpose_v)
    elif node.operator in ("Gemm", "MatMul") and len(inputs) == 2 and not node.attr("transA"):
        p = _Product(inputs[0], inputs[1], bool(node.attr("transB")))
    else:
        return None
    sizes = dims.static(p.w.spec.shape) or ()
    if len(sizes) != 2 or min(sizes) < _NARROW or not p.x.has_rank or p.x.dtype not in FLOATS:
        return None
    while view := _widening_or_transpose(p.w):
        p = p._replace(w=view.input(), transpose_w=p.transpose_w != (view.op_type == "Transpose"))
    is_frozen = packed.fits(p.unpack) if p.unpack else p.w.data is not None and not p.w.is_literal
    return p if is_frozen else None


def _composite(p: _Product, block: int, limit: int) -> Tensor:
    unpack, count = p.unpack, len(p.thin)

    def definition(x: Tensor, *rest: Tensor) -> list[Tensor]:
        w = (with_inputs(unpack, rest[count:])[0] if unpack else rest[count]).cast(DataType.FLOAT)
        if not p.keeps_levels:
            w = _rounded(w if p.transpose_w else w.mT, block, in_pairs=weight_limit() < limit)
        y = _rounded(x.cast(DataType.FLOAT), block) @ w.mT
        if p.thin:
            u, v = (factor.cast(DataType.FLOAT) for factor in rest[:count])
            y += (u @ (v.mT if p.transpose_v else v)).reshape_like(y)
        return [y.cast(x.dtype)]

    stored, attrs = (NodeContext(unpack).inputs, unpack.attrs) if unpack else ([p.w], {})
    flags = {"transpose_b": p.transpose_w, "has_low_rank": count > 0, "transpose_v": p.transpose_v}
    inputs = [p.x.cast(DataType.FLOAT), *p.thin, *stored]
    (y,) = composite("Int8MatMul", definition, *inputs, **attrs, **flags, block=block, limit=limit)
    return y


def _as_served(unpack: Node) -> tuple[int, int] | None:
    """The size of a block and the largest level, if the runtime is asked to multiply in int8."""
    bits, block, zeros = unpack.attrs["bits"], unpack.attrs["block_size"], unpack.inputs[2:]
    limit = 2**bits - 1 if zeros else 2 ** (bits - 1)
    is_served = unpack.attrs["accuracy_level"] == _SERVED_IN_INT8 and block in _SERVED_BLOCKS
    has_levels = not (zeros and unpack.input(2).is_float) and limit <= weight_limit()
    return (block, limit) if is_served and has_levels else None


def _widening_or_transpose(w: Tensor) -> Node | None:
    if cast := producer(w, "Cast"):
        return cast if w.dtype == DataType.FLOAT and cast.input().dtype in FLOATS else None
    turn = producer(w, "Transpose")
    return turn if turn and turn.attr("perm") in (None, (1, 0)) else None


def _rounded(x: Tensor, block: int, *, in_pairs: bool = False) -> Tensor:
    """Each block of the last axis, in 127 steps up to its largest element or sum of a pair."""
    size, leading = x.size(-1), x.sizes[:-1]
    padding = (block - size % block) % block
    blocks = op.Pad(x, vector([0, padding]), None, [-1]).reshape([-1, block])
    largest = abs(blocks).max(1, keepdims=True)
    if in_pairs:
        sums = blocks[:, ::2] + blocks[:, 1::2]
        largest = op.Max(largest, abs(sums).max(1, keepdims=True))
    levels = op.Round(blocks * (127 / op.Max(largest, _TINY)))
    return (levels * (largest / 127)).reshape([*leading, size + padding]).slice(-1, 0, size)


@rewrite("half_precision", OPERATOR, kernels=["cpu"])
def _in_bfloat16(
    node: Node, _options: CompileOptions, rounded: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    inputs, count = NodeContext(node).inputs, _unfrozen_inputs(node)
    (y,) = with_inputs(node, [*map(rounded, inputs[:count]), *inputs[count:]])
    return [y.assume(node.outputs[0].shape).cast(DataType.FLOAT)]


@form(OPERATOR, kernels="cpu")
def _by_kernel(node: Node, options: CompileOptions) -> Sequence[Tensor]:
    (x, *rest), attrs, count = NodeContext(node).inputs, node.attrs, _unfrozen_inputs(node) - 1
    low_rank, stored = [matmuls.as_stored(t, options) for t in rest[:count]], rest[count:]
    arguments = {name: attrs[name] for name in ("transpose_b", "transpose_v")}
    if "bits" in attrs:
        stored, arguments = packed.operands(stored), arguments | packed.arguments(attrs)
    else:
        arguments |= dict.fromkeys(("quantization", "start", "stop"))
    kernel = kernels.cpu_kernel("int8.c", "int8_matmul", x.dtype)
    macros = {"BLOCK": attrs["block"], "WEIGHT_LIMIT": attrs["limit"], "HAS_LOW_RANK": count > 0}
    header = "".join(f"#define {name} {value:d}\n" for name, value in macros.items())
    return kernels.launch(
        replace(kernel, source=header + kernel.source),
        [x, *low_rank, *stored],
        [node.outputs[0].spec],
        {**arguments, "threads": options.threads},
    )


def _unfrozen_inputs(node: Node) -> int:
    """The activations come first, and then perhaps the two factors of a thin product."""
    return 3 if node.attrs["has_low_rank"] else 1
