"""Long sums that the runtime computes on the CPU, in forms that keep their digits.

Its kernels add term after term in float32, so a million equal terms are off by a percent. Here
they add only short blocks, which is fast. Where the blocks are many, their sums are added in
float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gradient_builders.core import DataType, Node, Size, Tensor, dims, op
from gradient_builders.core.node import now
from gradient_builders.core.registry import rewrite
from gradient_builders.core.sizes import product
from gradient_builders.formulas import biased, widened
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.reductions import reduced_axes
from ortgrad.compiler.stages import stage_rewriter

_BLOCK = 64  # so many terms lose about 5e-7 at worst
_SMALLEST_BLOCK = 8  # a smaller one saves no time
_WIDE = 256  # columns

_Step = Callable[[Tensor], Tensor]
# What is summed, and what is done to the sum. Older runtimes lack most of these for float64.
_REDUCTIONS: dict[str, tuple[_Step | None, _Step | None]] = {
    "ReduceSum": (None, None),
    "ReduceMean": (None, None),
    "ReduceL1": (abs, None),
    "ReduceL2": (lambda x: x * x, op.Sqrt),
    "ReduceSumSquare": (lambda x: x * x, None),
    "ReduceLogSum": (None, op.Log),
}
_SHORT_FLOATS = (DataType.FLOAT, DataType.FLOAT16)
_in_blocks = partial(rewrite, "long_sums", where=lambda node: node.input().dtype in _SHORT_FLOATS)


def _mean(x: Tensor, axes: Sequence[int], options: CompileOptions) -> Tensor:
    in_blocks = stage_rewriter("long_sums", options, since=now())
    return in_blocks([x.mean(axes, keepdims=True)])[0]


def _is_short(x: Tensor, axes: Sequence[int], most: int = _BLOCK) -> bool:
    sizes = dims.static([x.shape[axis] for axis in axes])
    return sizes is not None and math.prod(sizes) <= most


@_in_blocks(*_REDUCTIONS)
def _reduction(node: Node, _options: CompileOptions) -> Tensor | None:
    x, axes, (term, finish) = node.input(), reduced_axes(node), _REDUCTIONS[node.op_type]
    kind = "ReduceMean" if node.op_type == "ReduceMean" else "ReduceSum"
    if axes is not None and _is_short(x, axes):
        return None
    x = term(widened(x)) if term else widened(x)
    # Finding a block at run time takes several nodes, which a small layer's bias does not repay.
    is_large = bool(term) or not axes or x.rank > 2 or not _is_short(x, range(1, x.rank), _WIDE)
    if axes and (blocks := _blocks(x, axes, at_run_time=is_large)):
        split, axis = blocks
        sums = op[kind](split, [axis + 1], keepdims=1)
        left = [*(a for a in axes if a < axis), axis, axis + 1]
        y = op[kind](
            sums if _is_short(sums, left) else sums.cast(DataType.DOUBLE), left, keepdims=0
        )
        y = y.unsqueeze(axes) if node.attr("keepdims") else y
    else:
        y = op[kind](x.cast(DataType.DOUBLE), *node.inputs[1:], **node.attrs)
    return finish(y) if finish else y


def _blocks(x: Tensor, axes: Sequence[int], *, at_run_time: bool) -> tuple[Tensor, int] | None:
    """`x` with the last adjacent `axes` reshaped to blocks and their terms, and where those lie.

    A block's length divides theirs, since padding would copy `x`.
    """
    first, end = axes[-1], axes[-1] + 1
    while first - 1 in axes:
        first -= 1
    if (rest := dims.static(x.shape[end:])) is None or 0 in x.shape:
        return None
    length, lengths = product(x.sizes[first:end]), np.arange(1, _BLOCK + 1, dtype=np.int64)
    fixed = math.prod(n for n in x.shape[first:end] if isinstance(n, int))
    block: Size = int(lengths[fixed % lengths == 0].max())
    if isinstance(block, int) and block < _SMALLEST_BLOCK:
        if isinstance(length, int) or not at_run_time:
            return None
        block = op.Where(op.Mod(length, lengths).equal(0), lengths, 1).max(0, keepdims=True)
    return x.reshape([*x.sizes[:first], length // block, block, *rest]), first


@_in_blocks("ReduceLogSumExp")
def _log_sum_exp(node: Node, _options: CompileOptions) -> Tensor | None:
    x, axes = node.input(), reduced_axes(node)
    if axes is not None and _is_short(x, axes):
        return None
    return op.ReduceLogSumExp(x.cast(DataType.DOUBLE), *node.inputs[1:], **node.attrs)


@_in_blocks("CumSum")
def _cumulative_sum(node: Node, _options: CompileOptions) -> Tensor | None:
    x, axis = node.input(), node.input(1).value
    if x.has_rank and axis is not None and _is_short(x, [axis.item()]):
        return None
    return op.CumSum(x.cast(DataType.DOUBLE), node.input(1), **node.attrs)


@_in_blocks("GlobalAveragePool")
def _global_average(node: Node, options: CompileOptions) -> Tensor | None:
    if not (x := node.input()).has_rank or _is_short(x, axes := range(2, x.rank)):
        return None
    return _mean(x, axes, options)


@_in_blocks("LayerNormalization")
def _layer_norm(node: Node, options: CompileOptions) -> list[Tensor] | None:
    """Even for short rows, since older runtimes take the squared mean from the mean square."""
    if not (x := node.input()).has_rank:
        return None
    axes, wide = range(x.rank)[node.attr("axis") :], widened(x)
    centred = wide - (mean := _mean(wide, axes, options))
    rstd = op.Reciprocal(op.Sqrt(_mean(centred * centred, axes, options) + node.attr("epsilon")))
    scaled = (centred * rstd).cast(x.dtype) * node.input(1)
    return [biased(scaled, node.optional(2)), mean, rstd]
