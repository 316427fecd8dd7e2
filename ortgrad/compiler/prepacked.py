"""Matmuls of few rows, as in generation, with a frozen matrix that 16 bits hold exactly.

It is stored in half precision, or an exporter has widened it from a bfloat16 checkpoint.
kernels/c/prepacked.c reads it in 16 bits and computes in float32, so nothing is rounded.
"""

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array, DataType, Node, Rewriter, Tensor, emitting, weight
from gradient_builders.core.node import producer, site
from ortgrad.compiler import kernels
from ortgrad.compiler.frozen_weights import is_matrix
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer

_PANEL = 32  # columns, as in the kernel
_HALF = DataType.FLOAT16, DataType.BFLOAT16


def with_prepacked_matmuls(graph: Graph, threads: int) -> Graph:
    unique = Namer([*graph.inputs, *graph.tensors])

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if node.operator != "MatMul" or site().body is not None:
            return None
        x, y = node.input(), node.outputs[0]
        if x.dtype != DataType.FLOAT or not x.has_rank or not 1 <= x.rank <= 4:
            return None
        if (matrix := _in_16_bits(node.input(1))) is None:
            return None
        name = unique(f"{node.name}/prepacked")
        panels = weight(name, ir.Tensor(_panels(matrix), name=name))
        arguments = {"columns": matrix.shape[1], "threads": threads}
        with emitting(name=node.name, internal=True):
            kernel = kernels.cpu_kernel("prepacked.c", "prepacked_matmul")
            return list(kernels.launch(kernel, [x, panels], [y.spec], arguments))

    return graph.rewritten(Rewriter(visit=visit, exact=True))


def _in_16_bits(w: Tensor) -> Array | None:
    """A view of the stored matrix that has exactly the values of `w`."""
    if node := producer(w, "Cast", "Transpose", "Identity"):
        is_exact = node.op_type != "Cast" or w.dtype == DataType.FLOAT
        if not is_exact or (matrix := _in_16_bits(node.input())) is None:
            return None
        return matrix.T if node.op_type == "Transpose" and node.attr("perm") != (0, 1) else matrix
    if w.data is None or w.rank != 2 or not is_matrix(w.data):
        return None
    if w.dtype != DataType.FLOAT:
        return w.data.numpy() if w.dtype in _HALF else None
    halves = np.ascontiguousarray(w.data.numpy(), "<f4").view("<u2")
    low, high = halves[:, ::2], halves[:, 1::2]
    return None if low[0].any() or low.any() else high.view(DataType.BFLOAT16.numpy())


def _panels(matrix: Array) -> Array:
    """[panels, depth, 32], as the kernel reads them, with zeros after the last column."""
    (depth, columns), bits = matrix.shape, matrix.view(np.uint16)
    if extra := -columns % _PANEL:
        bits = np.pad(bits, [(0, 0), (0, extra)])
    sides = bits.reshape(depth, -1, 2, _PANEL // 2).swapaxes(0, 1)
    memory = np.empty(bits.size + _PANEL, np.uint16)
    start = -memory.ctypes.data // 2 % _PANEL  # so that each row of a panel is one cache line
    panels = memory[start : start + bits.size].reshape(-1, depth, _PANEL)
    for side in 0, 1:
        half = slice(side * _PANEL // 2, (side + 1) * _PANEL // 2)
        place = half if matrix.dtype == np.float16 else slice(side, None, 2)
        panels[..., place] = sides[:, :, side]
    return panels.view(matrix.dtype)
