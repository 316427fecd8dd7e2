"""What a profile says of a native kernel: its name, its operands' bytes, and perhaps its FLOPs.

A kernel that is not listed here goes by the name of its C function. FLOPs are those of the plain
definition's matmuls, so whatever a kernel skips or saves shows as a higher rate.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core import DataType
from ortgrad.compiler.kernels.declarations import Arguments, decoded
from ortgrad.compiler.kernels.library import kernel_with_key

Shape = Sequence[int]
_Operands = Sequence[Mapping[str, Shape]]  # as a trace lists them: [{"float": [2, 3]}]


class Launch(NamedTuple):
    """One run of a kernel, with the shapes that it had."""

    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    arguments: Arguments


_NAMES = {
    "loops": "fused loop",
    "linear_cross_entropy": "last layer",
    "recurrence": "recurrent",
    "recurrence_gradient": "recurrent gradient",
    "input_gradient": "convolution input gradient",
    "weight_gradient": "convolution weight gradient",
    "rotate_axes": "transpose",
}

_FLOPS: dict[str, Callable[[Launch], int]] = {
    "matmul": lambda k: 2 * prod(k.outputs[0]) * k.inputs[1][k.arguments["transpose_b"]],
    "grouped_matmul": lambda k: 2 * prod(k.outputs[0]) * k.inputs[0][1],
    "grouped_outer": lambda k: 2 * prod(k.inputs[0]) * k.inputs[2][1],
    "int8_matmul": lambda k: 2 * prod(k.outputs[0]) * k.inputs[0][-1],
    "prepacked_matmul": lambda k: 2 * prod(k.outputs[0]) * k.inputs[0][-1],
    "attention": lambda k: _attention(k, of_keys=1, of_values=1),
    "attention_gradient": lambda k: _attention(k, of_keys=3, of_values=2),
    "convolution": lambda k: _convolution(y=k.outputs[0], w=k.inputs[1]),
    "input_gradient": lambda k: _convolution(y=k.inputs[0], w=k.inputs[1]),
    "weight_gradient": lambda k: _convolution(y=k.inputs[1], w=k.outputs[0]),
    "linear_cross_entropy": lambda k: _last_layer(k),
    "recurrence": lambda k: 2 * prod(k.inputs[0]) * k.outputs[0][-1],
    "recurrence_gradient": lambda k: (
        2 * prod(k.outputs[0]) * k.outputs[1][-1] * (1 + k.arguments["wants_d_weight"])
    ),
}


def _attention(k: Launch, of_keys: int, of_values: int) -> int:
    """With so many matmuls over the width of a key, and over that of a value."""
    (*queries, key_size), (_, keys, _, value_size) = k.inputs[0], k.inputs[2]
    return 2 * prod(queries) * keys * (of_keys * key_size + of_values * value_size)


def _convolution(y: Shape, w: Shape) -> int:
    return 2 * prod(y) * prod(w[1:])


def _last_layer(k: Launch) -> int:
    x, flops = 2 + k.arguments["has_gradients"], 0
    for term in k.arguments["terms"]:
        matmuls = 1 + term["wants_dx"] + term["wants_dw"]
        flops += 2 * matmuls * prod(k.inputs[x]) * term["classes"]
        x += 1 + term["weight_inputs"]
    return flops


def _name(function: str, arguments: Arguments) -> str:
    if function == "convolution" and "result" in arguments:  # CUDA's makes x, w or y
        function = ("input_gradient", "weight_gradient", function)[arguments["result"]]
    name = _NAMES.get(function, function.replace("_", " "))
    return f"grouped {name}" if arguments.get("groups", 1) > 1 else name


def describer(model: ir.Model) -> Callable[[str, Mapping[str, Any]], dict[str, Any]]:
    """From a node's name and what a trace says of one run of it, what the trace should gain."""
    launches = {
        node.name: {name: attribute.value for name, attribute in node.attributes.items()}
        for node in model.graph.all_nodes()
        if node.domain == traits.KERNELS
    }

    def describe(node: str, run: Mapping[str, Any]) -> dict[str, Any]:
        if not (attrs := launches.get(node)):
            return {}
        kernel = kernel_with_key(attrs["key"])
        arguments = decoded(kernel.source, iter(attrs["arguments"]))
        found: dict[str, Any] = {"op_name": _name(kernel.function, arguments)}
        if kernel.uses_cuda:  # its time is that of queueing the work, which gives no rate
            return found
        inputs, outputs = run["input_type_shape"], run["output_type_shape"]
        read = (
            arguments["count"] if kernel.function == "flatten" else len(inputs) - attrs["awaited"]
        )
        inputs = inputs[:read]  # the others only have to be complete first
        found["bytes"] = _bytes([*inputs, *outputs])
        if flops := _FLOPS.get(kernel.function):
            found["flops"] = flops(Launch(_shapes(inputs), _shapes(outputs), arguments))
        return found

    return describe


def _shapes(operands: _Operands) -> list[Shape]:
    return [shape for x in operands for shape in x.values()]


def _bytes(operands: _Operands) -> int:
    pairs = (pair for x in operands for pair in x.items())
    return sum(getattr(DataType, dtype.upper()).bitwidth // 8 * prod(s) for dtype, s in pairs)
