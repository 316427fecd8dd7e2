"""Other forms of the nodes that the CUDA provider cannot run, or cannot record, at every size."""

import math

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, dims, op
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.formulas import batch_norm_affine, per_channel, unless_empty, widened
from ortgrad.compiler.large_tensors import misses_elements
from ortgrad.compiler.options import CompileOptions
from ortgrad.compiler.reductions import reduced_axes

_MOST_CUDNN_ROWS = 65_535
_MOST_ELEMENTS = 2**31  # of any tensor that cuDNN is given
_FLOATS = (DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE)


@rewrite("cuda_forms", "Equal", fixed_in=(1, 32))
def _equal(node: Node, _options: CompileOptions) -> Tensor | None:
    """onnxruntime 1.26 has no kernel for Equal in this opset."""
    a, b = node.input(0), node.input(1)
    if a.dtype == DataType.BOOL:
        return ~op.Xor(a, b)
    return (a >= b) & (a <= b) if a.dtype in (*_FLOATS, DataType.INT32, DataType.INT64) else None


@rewrite("cuda_forms", "ReduceSum", "ReduceMean")
def _adjacent_axes_first(node: Node, _options: CompileOptions) -> Tensor | None:
    """Axes that lie apart take a slow path through cuDNN."""
    x, axes = node.input(), reduced_axes(node)
    if not axes or axes[-1] - axes[0] < len(axes) or axes[-1] != x.rank - 1 or not x.is_float:
        return None
    gap = max(set(range(x.rank)) - set(axes))
    for some in ([axis for axis in axes if axis > gap], [axis for axis in axes if axis < gap]):
        x = op[node.op_type](x, some, keepdims=1)
    return x if node.attr("keepdims") else x.squeeze(axes)


@rewrite("cuda_forms", "ReduceMax", "ReduceMin", fixed_in=(1, 32))
def _extremum(node: Node, options: CompileOptions) -> Tensor | None:
    """onnxruntime 1.26 has no kernel for these in this opset."""
    if options.keep_named and not node.internal:
        return None  # a maximum shares its gradient among ties, and a gather does not
    x, axes = node.input(), reduced_axes(node)
    if not axes or x.dtype not in _FLOATS or 0 in x.shape:
        return None
    find = op[node.op_type.replace("Reduce", "Arg")]
    for axis in reversed(axes):
        x = op.GatherElements(x, find(x, axis=axis), axis=axis)
    return x if node.attr("keepdims") else x.squeeze(axes)


@rewrite("cuda_forms", *traits.REDUCTION)
def _with_kept_axes(node: Node, _options: CompileOptions) -> Tensor | None:
    """A reduction refuses to drop an axis that is empty."""
    x, axes = node.input(), reduced_axes(node)
    if node.attr("keepdims") or axes == []:
        return None
    if axes and all(isinstance(n := x.shape[axis], int) and n for axis in axes):
        return None
    # Its kernel for all axes at once leaves an empty one empty, unless they are listed.
    listed = axes or unless_empty(node.optional(1))
    kept = op[node.op_type](x, listed, **{**node.attrs, "keepdims": 1})
    if listed is None:
        return None if node.attr("noop_with_empty_axes") else kept.reshape([])
    is_some = isinstance(listed, list) or (listed.has_rank and isinstance(listed.shape[0], int))
    return op.Squeeze(kept, listed) if is_some else None


@rewrite("cuda_forms", "BatchNormalization")
def _batch_norm(node: Node, _options: CompileOptions) -> Tensor | None:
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
    gain, shift = batch_norm_affine(node, wide.dtype)
    return wide * per_channel(gain, x) + per_channel(shift, x)


@rewrite("cuda_forms", "Pad", fixed_in=(1, 32))
def _pad_in_float32(node: Node, options: CompileOptions) -> Tensor | None:
    """onnxruntime 1.26 has no kernel for bfloat16."""
    if node.input().dtype != DataType.BFLOAT16:
        return None
    inputs = [widened(x) if x is not None and x.is_float else x for x in node.inputs]
    (y,) = with_inputs(node, inputs)
    assert y.node
    longer = _with_a_thread_for_each_element(y.node, options)
    return y if longer is None else longer


@rewrite("cuda_forms", "Gather", "Pad", "Transpose", "Clip", "Trilu")
def _with_a_thread_for_each_element(node: Node, _options: CompileOptions) -> Tensor | None:
    """These would skip their last elements at some sizes, so they make a few that nothing reads."""
    shape = dims.static(node.outputs[0].spec.shape)
    if not shape or not misses_elements(count := math.prod(shape)):
        return None
    axis = shape.index(length := max(shape))
    safe = (n for n in range(1, length) if not misses_elements(count + n * count // length))
    if not (extra := next(safe, None)) or not (inputs := _lengthened(node, axis, extra)):
        return None
    return with_inputs(node, inputs)[0].slice(axis, 0, length)


def _lengthened(node: Node, axis: int, extra: int) -> list[Tensor | None] | None:
    """Inputs from which `node` makes `extra` more entries at the end of its output's `axis`."""
    inputs, position, x = list(node.inputs), 0, node.input()
    if not x.has_rank:
        return None
    if node.op_type == "Pad":
        if node.attr("mode") != "constant" or node.optional(3) is not None:
            return None
        inputs[1] = node.input(1) + [extra * (i == x.rank + axis) for i in range(2 * x.rank)]
        return inputs
    if node.op_type == "Transpose":
        axis = (node.attr("perm") or range(x.rank)[::-1])[axis]
    elif node.op_type == "Gather":
        first, count = node.attr("axis") % x.rank, node.outputs[0].rank - x.rank + 1
        if first <= axis < first + count:
            position, axis = 1, axis - first
        elif axis >= first:
            axis -= count - 1
    x = node.input(position)
    inputs[position] = op.Concat(x, x.slice(axis, 0, extra), axis=axis)
    return inputs
