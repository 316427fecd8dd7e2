"""An LSTM's or a GRU's loop over time: c/recurrent.c."""

from gradient_builders.core import COMPOSITE, Node, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::Recurrence", f"{COMPOSITE}::RecurrenceGradient", kernels="cpu")
def over_time(node: Node, options: CompileOptions) -> tuple[Tensor, ...] | None:
    if options.half:
        return None
    gates = node.attrs["gates"]
    arguments = [gates, node.attrs["reverse"], options.threads, len(node.outputs) > gates]
    if node.op_type == "Recurrence":
        return kernels.launch_for(node, "recurrent.c", "recurrence", arguments)
    # What the forward pass saved stands in for its other inputs.
    inputs = [node.input(i) for i in (1, 3, *range(gates + 2, len(node.inputs)))]
    kernel = kernels.Kernel(kernels.source("recurrent.c"), "recurrence_gradient")
    return kernels.launch(kernel, inputs, [y.spec for y in node.outputs], arguments)
