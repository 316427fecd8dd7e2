"""An LSTM's or a GRU's loop over time: c/recurrent.c."""

from gradient_builders.core import COMPOSITE, Node, Tensor
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions


@form(f"{COMPOSITE}::Recurrence", f"{COMPOSITE}::RecurrenceGradient", kernels="cpu")
def over_time(node: Node, options: CompileOptions) -> tuple[Tensor, ...]:
    source, gates = kernels.source("recurrent.c"), node.attrs["gates"]
    arguments = {**node.attrs, "threads": options.threads, "wants_d_weight": False}
    if node.op_type == "Recurrence":
        return kernels.launch_for(node, kernels.Kernel(source, "recurrence"), arguments)
    # The gradient reads what the forward pass saved, in place of most of the forward inputs.
    inputs = [node.input(i) for i in (1, 3, *range(gates + 2, len(node.inputs)))]
    arguments["wants_d_weight"] = len(node.outputs) > gates
    kernel = kernels.Kernel(source, "recurrence_gradient")
    return kernels.launch(kernel, inputs, [y.spec for y in node.outputs], arguments)
