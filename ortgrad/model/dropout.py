"""Dropout whose masks are a function of a seed and the step.

The runtime's Dropout is slow, restarts its random state with each session, and repeats its mask
when a CUDA graph is replayed. Here each row and each column of a tensor gets a well-mixed odd
number, which all tensors of that shape share. An element's draw is the product of its row's, its
column's and its node's number, modulo 2^32. So a mask costs one multiplication and one comparison.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import partial

from gradient_builders.core import (
    Body,
    DataType,
    Node,
    Rewriter,
    Tensor,
    arange,
    constant,
    control,
    nested,
    op,
    replay,
)
from gradient_builders.core.node import site
from gradient_builders.core.rewrite import Visit
from gradient_builders.errors import OrtgradError
from ortgrad.graph.dialect import Outputs, stand_in

_GOLDEN = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed number
_LEAST_COLUMNS = 64  # the runtime broadcasts slowly over short rows


def with_masks(seed: Tensor, step: Tensor, *, everywhere: bool) -> Rewriter:
    """Replaces each Dropout that is in training mode or, with `everywhere`, all of them."""
    key = _mixed(_mixed(seed.cast(DataType.INT64)) + step.cast(DataType.INT64))
    return Rewriter(visit=_masking(key, everywhere), exact=True)


def is_dropout(node: Node) -> bool:
    return node.op_type == "Dropout" and not node.domain


def _masking(key: Tensor, everywhere: bool) -> Visit:
    home = site().body

    def visit(node: Node, _original: Node) -> Outputs | None:
        if site().body != home:
            return None  # a subgraph gets its turn, and its own key, with its node
        if is_dropout(node):
            return stand_in(node, partial(_dropout, node, key, everywhere))
        if node.bodies and any(map(is_dropout, nested([node]))):
            return _with_masks_inside(node, key, everywhere)
        return None

    return visit


def _dropout(node: Node, key: Tensor, everywhere: bool) -> list[Tensor] | None:
    x, ratio, training = (*node.inputs, None, None)[:3]
    assert x is not None
    if not everywhere and (training is None or (training.value is not None and not training.value)):
        return None
    is_switched = not everywhere and training is not None and training.value is None
    if ratio is None or (ratio.data is not None and not is_switched):
        rate = 0.5 if ratio is None or ratio.data is None else float(ratio.data.numpy().item())
        if not 0 <= rate < 1:
            raise OrtgradError(f"{node} drops a share of {rate}. It must be from 0 to below 1.")
        if rate == 0:
            return [x, op.Expand(constant(True), op.Shape(x))]
        ratio = constant(rate, DataType.DOUBLE)
    ratio = ratio.cast(DataType.DOUBLE)
    if is_switched and training is not None:
        ratio = ratio * training.cast(DataType.DOUBLE)
    threshold = (ratio * 2.0**32 - 2.0**31).cast(DataType.INT32)
    kept = _draws(x, key, node.name) > threshold
    return [x * (kept.cast(x.dtype) * (1 / (1 - ratio)).cast(x.dtype)), kept]


def _draws(x: Tensor, key: Tensor, name: str) -> Tensor:
    """Odd int32 numbers, evenly spread, in the shape of `x`."""
    sizes, split = x.spec.shape or (), -1
    while -split < len(sizes) - 1 and _is_short(sizes[split:]):
        split -= 1
    leading = op.Shape(x, end=split)
    row_shape = op.Concat(leading, [1] * -split, axis=0)
    rows = _odd_numbers(key, leading, start=0).reshape(row_shape)
    trailing = op.Shape(x, start=split)
    columns = _odd_numbers(key, trailing, start=2**48).reshape(trailing)
    digest = hashlib.blake2b(name.encode(), digest_size=4).digest()
    own = int.from_bytes(digest, signed=True) | 1
    return (rows * (columns * own)).reshape_like(x)


def _is_short(sizes: Sequence[object]) -> bool:
    fixed = [n for n in sizes if isinstance(n, int)]
    return len(fixed) == len(sizes) and math.prod(fixed) < _LEAST_COLUMNS


def _odd_numbers(key: Tensor, shape: Tensor, start: int) -> Tensor:
    positions = arange(op.ReduceProd(shape))
    return (op.Div(_mixed(positions + (key + start)), 2**33) * 2 + 1).cast(DataType.INT32)


def _mixed(counter: Tensor) -> Tensor:
    """Widynski's Squares generator. It needs no operation on bits, for which CUDA lacks kernels."""
    x = y = counter * _GOLDEN
    z = y + _GOLDEN
    for addend in (y, z, y):
        x = x * x + addend  # products wrap around
        x = x * 2**32 + op.Div(x, 2**32)  # swaps the two halves
    return x * x + z


def _with_masks_inside(node: Node, key: Tensor, everywhere: bool) -> Outputs:
    """Each iteration of a loop draws masks of its own."""

    def masked(body: Body, key: Tensor, *inputs: Tensor) -> list[Tensor]:
        return replay(body, inputs, visit=_masking(key, everywhere), exact=True)

    def iteration(index: Tensor, *rest: Tensor) -> list[Tensor]:
        return masked(node.attrs["body"], _mixed(key + index), index, *rest)

    def counted(index: Tensor, *rest: Tensor) -> list[Tensor]:
        return [index + 1, *masked(node.attrs["body"], _mixed(key + index), *rest)]

    remake = partial(control.with_bodies, node.op_type, attrs=node.attrs, name=node.name)
    if node.op_type == "If":
        branches = {name: partial(masked, body, key) for name, body in node.attrs.items()}
        return remake(node.inputs, functions=dict(branches)).outputs
    if node.op_type == "Loop":
        return remake(node.inputs, functions={"body": iteration}).outputs
    if node.op_type == "Scan":
        return remake([constant(0), *node.inputs], functions={"body": counted}).outputs[1:]
    raise OrtgradError(f"ortgrad cannot draw Dropout masks inside {node}. Pass dropout=False.")
