"""Quantized weights. They are unpacked in one pass by unpack.c, in c/ and in cuda/."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gradient_builders.core import COMPOSITE, DataType, Node, NodeContext, Spec, Tensor, op, weight
from gradient_builders.core.ops import emit_like
from gradient_builders.core.schemas import MICROSOFT
from gradient_builders.core.targets import Gpu
from ortgrad.compiler import kernels
from ortgrad.compiler.forms.registry import form
from ortgrad.compiler.options import CompileOptions

_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level


@form(f"{COMPOSITE}::Unpack", kernels="cpu")
def unpack(node: Node, _options: CompileOptions) -> Sequence[Tensor] | None:
    return _launch(node, _kernel()) if fits(node) else None


@form(f"{COMPOSITE}::Unpack", kernels="cuda")
def unpack_on_cuda(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    gpu, is_power_of_two = options.gpu, node.attrs["block_size"].bit_count() == 1
    if not (gpu and fits(node) and is_power_of_two and gpu.allows("unpack")):
        return None
    return _launch(node, _cuda_kernel(gpu), type=DataType.FLOAT)


@form("Cast", kernels="cuda")
def unpack_to_half(node: Node, options: CompileOptions) -> Sequence[Tensor] | None:
    """The weight then never exists in float32."""
    maker, y = node.input().node, node.outputs[0]
    if not (maker and options.gpu and y.dtype in options.target.half_types):
        return None
    if not (given := kernels.arguments_of(maker, kernel := _cuda_kernel(options.gpu))):
        return None
    return kernels.launch(kernel, NodeContext(maker).inputs, [y.spec], {**given, "type": y.dtype})


@form("Cast", kernels="cpu")
def unpack_to_bfloat16(node: Node, _options: CompileOptions) -> Sequence[Tensor] | None:
    maker, y = node.input().node, node.outputs[0]
    if not maker or y.dtype != DataType.BFLOAT16:
        return None
    if not (given := kernels.arguments_of(maker, _kernel())):
        return None
    return kernels.launch(_kernel(y.dtype), NodeContext(maker).inputs, [y.spec], given)


@form(f"{MICROSOFT}::MatMulNBits")
def with_stored_scales(node: Node, options: CompileOptions) -> Tensor | None:
    """With int8 activations, the CPU's kernel gives zeros unless its scales are an initializer.

    They are none after the casts with which the runtime moves a lone float16 node to float32.
    """
    x, scales = node.input(), node.input(2)
    if options.target.kind != "cpu" or node.attrs.get("accuracy_level") != _INT8_ACTIVATIONS:
        return None
    if scales.data is None:
        return emit_like(node, node.inputs, accuracy_level=0).outputs[0]
    if x.dtype == DataType.FLOAT:
        return None
    inputs = [t.cast(DataType.FLOAT) if t is not None and t.is_float else t for t in node.inputs]
    inputs[2] = weight(f"{scales.name}.float32", ir.Tensor(scales.data.numpy().astype(np.float32)))
    return op.MatMulNBits(*inputs, domain=MICROSOFT, outputs=None, **node.attrs).cast(x.dtype)


def still_packed(w: Tensor) -> tuple[Sequence[Tensor], kernels.Arguments] | None:
    """If `w` is a whole weight that `unpack` makes: the packed tensors and their `Quantization`."""
    if not w.node or not (given := kernels.arguments_of(w.node, _kernel())):
        return None
    is_whole = given["stop"] - given["start"] == given["quantization"]["N"]
    return (NodeContext(w.node).inputs, given["quantization"]) if is_whole else None


def fits(node: Node) -> bool:
    """Whether c/packed.h can read what this `Unpack` does."""
    bits, block_size, dtype = node.attrs["bits"], node.attrs["block_size"], node.outputs[0].dtype
    return bits in (2, 4, 8) and not block_size % 16 and dtype != DataType.DOUBLE


def operands(stored: Sequence[Tensor]) -> list[Tensor]:
    return [x.cast(DataType.FLOAT) if x.is_float else x for x in stored]


def arguments(attrs: Mapping[str, Any]) -> dict[str, Any]:
    quantization = {name: attrs[name] for name in ("N", "K", "block_size", "bits")}
    return {"quantization": quantization, "start": attrs["start"], "stop": attrs["stop"]}


def _launch(node: Node, kernel: kernels.Kernel, **further: int) -> list[Tensor]:
    y, inputs = node.outputs[0], operands(NodeContext(node).inputs)
    outputs = [Spec(DataType.FLOAT, y.shape)]
    (weights,) = kernels.launch(kernel, inputs, outputs, arguments(node.attrs) | further)
    return [weights.cast(y.dtype)]


def _kernel(dtype: DataType = DataType.FLOAT) -> kernels.Kernel:
    return kernels.cpu_kernel("unpack.c", "unpack", dtype)


def _cuda_kernel(gpu: Gpu) -> kernels.Kernel:
    return kernels.cuda_kernel("unpack.c", "unpack", kernels.cuda_source("unpack.cu"), gpu)
