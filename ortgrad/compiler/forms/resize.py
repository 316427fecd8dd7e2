"""Resize as the runtime's kernels take it."""

from gradient_builders.core import DataType, Node, Tensor
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from ortgrad.compiler.options import CompileOptions


@rewrite("forms", "Resize")
def _with_a_float_region(node: Node, _options: CompileOptions) -> tuple[Tensor, ...] | None:
    """ONNX allows `roi` in any float type, but on every provider it is read as float32."""
    roi = node.optional(1)
    if roi is None or roi.dtype == DataType.FLOAT:
        return None
    return with_inputs(node, [node.input(), roi.cast(DataType.FLOAT), *node.inputs[2:]])
