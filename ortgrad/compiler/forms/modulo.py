"""An integer remainder on CUDA that the host takes no part in."""

from gradient_builders.core import DataType, Node, Tensor, op
from gradient_builders.core.registry import rewrite
from ortgrad.compiler.options import CompileOptions

_INTEGERS = (DataType.INT32, DataType.INT64, DataType.UINT32, DataType.UINT64)  # the kernel's


@rewrite("cuda_forms", "Mod")
def _by_division(node: Node, _options: CompileOptions) -> Tensor | None:
    """Mod waits for the device to see whether a divisor is zero, which breaks a capture."""
    a, b = node.input(0), node.input(1)
    if a.dtype not in _INTEGERS or b.data is not None:
        return None
    rest = a - op.Div(a, b) * b  # Div rounds towards zero, so this has the dividend's sign
    if node.attr("fmod") or not a.dtype.is_signed():
        return rest
    return op.Where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
