"""Other forms of the nodes that the CUDA provider cannot run, or cannot record, at every size.

They do not depend on the installed wheel, since a written file may run on any.
"""

import math
from collections.abc import Callable

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Rewriter, Tensor, emitting, op
from gradient_builders.formulas import per_channel, widened
from ortgrad.compiler.reductions import reduced_axes

_MOST_CUDNN_ROWS = 65_535
_MOST_ELEMENTS = 2**31  # of any tensor that cuDNN is given
_FLOATS = (DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE)


def cuda_forms(*, keep_named: bool = False, before_fusion: bool = False) -> Rewriter:
    """With `keep_named`, the model's own nodes keep their derivatives too."""

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if before_fusion and node.operator != "Size":  # the host's values must be known by then
            return None
        form = _FORMS.get(node.operator)
        if form is _extremum and keep_named and not node.internal:
            form = None  # a maximum shares its gradient among ties, and a gather does not
        with emitting(name=node.name, internal=True):
            y = form(node) if form else None
            if y is None and node.operator in traits.REDUCTION:
                y = _with_kept_axes(node)
        return None if y is None else [y]

    return Rewriter(visit=visit, exact=True)


def _size(node: Node) -> Tensor:
    """Size waits for the device, which is forbidden during a capture."""
    return op.ReduceProd(op.Shape(node.input()), keepdims=0)


def _equal(node: Node) -> Tensor | None:
    """onnxruntime 1.26 has no kernel for Equal in this opset."""
    a, b = node.input(0), node.input(1)
    if a.dtype == DataType.BOOL:
        return ~op.Xor(a, b)
    return (a >= b) & (a <= b) if a.dtype in (*_FLOATS, DataType.INT32, DataType.INT64) else None


def _adjacent_axes_first(node: Node) -> Tensor | None:
    """Axes that lie apart take a slow path through cuDNN."""
    x, axes = node.input(), reduced_axes(node)
    if not axes or axes[-1] - axes[0] < len(axes) or axes[-1] != x.rank - 1 or not x.is_float:
        return None
    gap = max(set(range(x.rank)) - set(axes))
    for some in ([axis for axis in axes if axis > gap], [axis for axis in axes if axis < gap]):
        x = op[node.op_type](x, some, keepdims=1)
    return x if node.attr("keepdims") else x.squeeze(axes)


def _extremum(node: Node) -> Tensor | None:
    """Nor has it one for ReduceMax and ReduceMin."""
    x, axes = node.input(), reduced_axes(node)
    if not axes or x.dtype not in _FLOATS or 0 in x.shape:
        return None
    find = op[node.op_type.replace("Reduce", "Arg")]
    for axis in reversed(axes):
        x = op.GatherElements(x, find(x, axis=axis), axis=axis)
    return x if node.attr("keepdims") else x.squeeze(axes)


def _with_kept_axes(node: Node) -> Tensor | None:
    """A reduction refuses to drop an axis that is empty."""
    x, axes = node.input(), reduced_axes(node)
    if node.attr("keepdims") or axes == []:
        return None
    if axes and all(isinstance(n := x.shape[axis], int) and n for axis in axes):
        return None
    # Its kernel for all axes at once leaves an empty one empty, unless they are listed.
    listed = axes or (*node.inputs, None)[1]
    kept = op[node.op_type](x, listed, **{**node.attrs, "keepdims": 1})
    if listed is None:
        return None if node.attr("noop_with_empty_axes") else kept.reshape([])
    is_some = isinstance(listed, list) or (listed.has_rank and isinstance(listed.shape[0], int))
    return op.Squeeze(kept, listed) if is_some else None


def _batch_norm(node: Node) -> Tensor | None:
    """cuDNN takes at most 65,535 rows. So many long rows would be too large for it anyway."""
    x = node.input()
    if node.attr("training_mode") or not x.has_rank:
        return None
    rows, *row = x.shape
    length = math.prod(n for n in row if isinstance(n, int))
    if isinstance(rows, int) and 0 < rows <= _MOST_CUDNN_ROWS:
        return None
    if length * (_MOST_CUDNN_ROWS + 1) >= _MOST_ELEMENTS:
        return None
    wide = widened(x)
    scale, bias, mean, variance = (node.input(i).cast(wide.dtype) for i in range(1, 5))
    gain = scale / op.Sqrt(variance + node.attr("epsilon"))
    return (wide * per_channel(gain, x) + per_channel(bias - mean * gain, x)).cast(x.dtype)


_FORMS: dict[str, Callable[[Node], Tensor | None]] = {
    "Size": _size,
    "Equal": _equal,
    "ReduceSum": _adjacent_axes_first,
    "ReduceMean": _adjacent_axes_first,
    "ReduceMax": _extremum,
    "ReduceMin": _extremum,
    "BatchNormalization": _batch_norm,
}
