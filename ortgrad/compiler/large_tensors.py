"""Sizes at which the CUDA provider's kernels go wrong, with no error.

Nearly all of them index with 32-bit integers. Some also find their number of blocks in float32,
which rounds a count above 2^24, so that the last elements may get no thread. At fixed shapes,
forms/cuda.py steers clear of the second fault. What is left is refused, before the run.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradient_builders import traits
from gradient_builders.core import DeviceTarget, Node, Tensor, dims, nested
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compiler.sizes import RunSizes, Sizes, sizing_nodes
from ortgrad.graph.graph import Graph

_TOO_MANY = 2**31
_THREADS = 256  # of a block
_REMEMBERED = 4096  # shapes of the inputs

# These launch no kernel, or cuBLAS's. Native kernels check their own sizes.
_OF_ANY_SIZE = traits.VIEW | traits.SHAPE_ONLY | {"MatMul", "Gemm"}

# These give each element of their output a thread, in a grid that they size in float32. Transpose
# has other kernels for some orders of axes, which this does not tell apart. The last two use it.
_ROUNDING_GRIDS = frozenset(
    "Gather Pad Transpose Clip Shrink Trilu OneHot Compress InstanceNormalization GridSample "
    "DepthToSpace SpaceToDepth".split()
)
_ROUNDING_BEFORE_1_32 = frozenset(["Resize", "com.microsoft::GatherBlockQuantized"])

_Axes = tuple[int | None, int | None]  # from and to


def misses_elements(count: int) -> bool:
    """Whether a grid that is sized in float32 has too few threads for so many."""
    return math.ceil(np.float32(count) / _THREADS) * _THREADS < count


class _Use(NamedTuple):
    """A tensor that a kernel reads or writes."""

    node: Node
    tensor: Tensor
    grid_axes: _Axes | None  # those that size a grid in float32

    def check(self, shape: Sizes) -> None:
        if math.prod(shape) >= _TOO_MANY:
            fault = "has 2^31 elements or more, which ONNX Runtime's CUDA kernels cannot index"
            remedy = "Use shorter inputs, or a smaller batch with accumulate."
        elif self.grid_axes and misses_elements(math.prod(shape[slice(*self.grid_axes)])):
            fault = "has a size at which ONNX Runtime's CUDA kernel skips the last elements"
            remedy = "Use another batch size, or pad the inputs to a multiple of 128."
        else:
            return
        if self.tensor.data is not None:
            remedy = 'Split that weight, or use device="cpu".'
        raise OrtgradError(
            f"A tensor of {self.node.op_type} (node {quoted(self.node.name)}), with the shape "
            f"{list(shape)}, {fault}. {remedy}"
        )


class SizeCheck:
    """Refuses fixed sizes as it is made, and the others when it is called with a run's inputs.

    `source` is what `graph` was compiled from. It tells the sizes of native kernels' outputs.
    """

    def __init__(self, graph: Graph, source: Graph, target: DeviceTarget) -> None:
        nodes = list(nested(graph.nodes))
        self._uses = []
        distinct = {
            (use.tensor.spec.shape if use.tensor.has_rank else use.tensor, use.grid_axes): use
            for node in reversed(nodes)
            for use in _uses(node, target)
        }
        for use in distinct.values():
            if (shape := dims.static(use.tensor.spec.shape)) is None:
                self._uses.append(use)
            else:
                use.check(shape)
        tensors = {name: x for name, x in graph.inputs.items() if x.spec.kind == "tensor"}
        self._inputs = {name: x for name, x in tensors.items() if dims.static(x.spec.shape) is None}
        self._nodes = sizing_nodes(dict.fromkeys([*nested(source.nodes), *nodes]))
        self._check = lru_cache(_REMEMBERED)(self._check_shapes)

    def __call__(self, inputs: Mapping[str, Any]) -> None:
        if self._uses:
            self._check(tuple((n, np.shape(inputs[n])) for n in self._inputs if n in inputs))

    def _check_shapes(self, shapes: tuple[tuple[str, Sizes], ...]) -> None:
        sizes = RunSizes({self._inputs[name]: shape for name, shape in shapes}, self._nodes)
        for use in self._uses:
            if (shape := sizes.of(use.tensor)) is not None:
                use.check(shape)


def _uses(node: Node, target: DeviceTarget) -> Iterator[_Use]:
    if node.operator in _OF_ANY_SIZE or node.domain == traits.KERNELS or node.bodies:
        return
    grids = _grids(node, target)
    for x in (*node.inputs, *node.outputs):
        if x is not None and x.spec.kind == "tensor":
            yield _Use(node, x, grids.get(x))


def _grids(node: Node, target: DeviceTarget) -> dict[Tensor | None, _Axes]:
    """The tensors, and their axes, by which the node sizes a grid in float32."""
    y, whole = node.outputs[0], (None, None)
    match node.operator:
        case "Einsum":
            return dict.fromkeys([*node.inputs, y], whole)
        case "RNN" | "GRU" | "LSTM" if node.attr("direction") != "forward":
            return {node.input(): whole, y: whole}
        case "Softmax" | "LogSoftmax":  # they move their axis to the end and back
            last = (-1, y.rank - 1) if y.has_rank else (-1,)
            return {} if node.attr("axis") in last else {y: whole}
        case "ScatterND":
            return {node.input(1): (None, -1)}
        case "TopK":
            return {node.input(): (node.attr("axis"), node.attr("axis") + 1 or None)}
    if node.operator in _ROUNDING_BEFORE_1_32:
        is_fixed = (target.runtime or ()) >= (1, 32) and not node.attrs.get("antialias")
        return {} if is_fixed else {y: whole}
    return {y: whole} if node.operator in _ROUNDING_GRIDS else {}
