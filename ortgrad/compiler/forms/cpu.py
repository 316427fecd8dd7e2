"""Forms that suit the runtime's kernels, for graphs that ortgrad runs itself."""

import math

import numpy as np
import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core import COMPOSITE, DataType, Node, Tensor, dims, emitting, op, weight
from gradient_builders.core.node import producer, site, source
from gradient_builders.core.registry import rewrite
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

UNDOING_OPTIMIZERS = ("GemmTransposeFusion",)
"""The runtime's, which a session of such a graph must leave out."""

_MANY_ZEROS = 1 << 20
_WIDE = 256  # columns


@form(f"{COMPOSITE}::LayerNorm")
def _layer_norm(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    """One node, for a later pass to spell out. On CUDA, SkipLayerNormFusion drops statistics."""
    if {"fusion", "long_sums"}.isdisjoint(options.target.passes):
        return None
    return op.LayerNormalization(*node.inputs, outputs=3, **node.attrs)


def before_reshaping(y: Tensor) -> Tensor:
    """The same numbers in the shape in which they are made. To reshape an output is to copy it."""
    node = producer(source(y), *traits.RESHAPE)
    return node.input() if node and dims.static(node.input().spec.shape) else y


@rewrite("tuning", "Expand")
def _unwritten_zeros(node: Node, _options: CompileOptions) -> Tensor | None:
    """An embedding's gradient starts from zeros, which the runtime would fold and keep for good.

    Pages that are never written take no memory, and the session reads a weight where it lies.
    """
    fill, y = node.input().value, node.outputs[0]
    sizes = dims.static(y.spec.shape) or ()
    if fill is None or fill.any() or math.prod(sizes) < _MANY_ZEROS:
        return None
    return weight("zeros", ir.Tensor(np.zeros(sizes, y.dtype.numpy())))


@rewrite("tuning", "Gemm")
def _transposed_once(node: Node, _options: CompileOptions) -> Tensor | None:
    """Gemm transposes its first factor again for every 128 columns of the result."""
    if not node.attr("transA") or site().body is not None:
        return None
    y = node.outputs[0]
    if y.dtype != DataType.FLOAT or min(dims.static(y.spec.shape) or [0]) < _WIDE:
        return None
    with emitting(name=node.name.rpartition("/")[0] or node.name):
        turned = op.Transpose(node.input(), perm=[1, 0])
        return op.Gemm(turned, *node.inputs[1:], **{**node.attrs, "transA": None})
