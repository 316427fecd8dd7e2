"""Frozen weights, shared by all sessions of a model.

A session uploads or packs its own copy of each initializer, and of whatever it folds them into. So
large weights become inputs that the caller never sees, and that are bound to the one copy. On the
CPU that copy is the model's own, which may be a mapped file.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core.schemas import MICROSOFT
from ortgrad.runtime.buffer import Buffer, as_buffer
from ortgrad.runtime.device import CPU, Device
from ortgrad.runtime.weights import can_be_shared

# Indices and masks gain more from being folded: much of their arithmetic has no CUDA kernel.
_LEFT_TO_FOLD = (ir.DataType.INT64, ir.DataType.BOOL)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

Choice = Callable[[ir.TensorProtocol], bool]


class Frozen(NamedTuple):
    """A stored tensor, in the type in which it is read. Equal means the same object and type."""

    tensor: ir.TensorProtocol
    dtype: ir.DataType

    def numpy(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.tensor.numpy().astype(self.dtype.numpy(), copy=False)


class FrozenWeights:
    """Give the same one to each session. A weight stays on its device while any reads it."""

    def __init__(self) -> None:
        self._buffers: WeakValueDictionary[tuple[Frozen, Device], Buffer] = WeakValueDictionary()

    def on(self, device: Device, weights: Mapping[str, Frozen]) -> dict[str, Buffer]:
        found = {w: self._buffers.get((w, device)) for w in weights.values()}
        buffers = {w: buffer for w, buffer in found.items() if buffer is not None}
        if device == CPU:
            for w in found.keys() - buffers.keys():
                buffers[w] = self._buffers[w, device] = as_buffer(w.numpy())
        for dtype in {w.dtype for w in found.keys() - buffers.keys()}:
            # One allocation, since the driver rounds each large one up to a multiple of 2 MB.
            new = [w for w in found if w.dtype == dtype and w not in buffers]
            _, views = Buffer.joined((w.tensor.shape.numpy() for w in new), dtype.numpy(), device)
            for w, view in zip(new, views, strict=True):
                view.copy_from(w.numpy())
                buffers[w] = self._buffers[w, device] = view
        return {name: buffers[w] for name, w in weights.items()}


def lift(graph: ir.Graph, only: Choice | None = None) -> dict[str, Frozen]:
    """Turn large weights into inputs, and return what to feed those.

    A weight that mixed precision narrows is fed in the new type, so that no step has to cast it.
    """
    lifted: dict[str, Frozen] = {}

    def as_input(value: ir.Value, weight: Frozen) -> None:
        assert value.name
        value.const_value, value.type = None, ir.TensorType(weight.dtype)
        value.shape, lifted[value.name] = ir.Shape(weight.tensor.shape.numpy()), weight
        graph.inputs.append(value)

    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is None or not _can_be_fed(value, tensor.dtype):
            continue
        if only and not only(tensor):
            continue
        while isinstance(tensor, ir.LazyTensor):  # each written graph wraps it under its own name
            tensor = tensor.raw()
        for node in value.consumers():
            if node.graph is graph and tensor.dtype in _FLOATS and (to := _float_cast(node)):
                if to.bitwidth > tensor.dtype.bitwidth:
                    continue
                cast = ir.Value(name=node.outputs[0].name)
                node.outputs[0].replace_all_uses_with(cast)
                graph.remove(node, safe=True)
                as_input(cast, Frozen(tensor, to))
        del graph.initializers[name]
        if value.uses():
            as_input(value, Frozen(tensor, tensor.dtype))
    return lifted


def _can_be_fed(weight: ir.Value, dtype: ir.DataType) -> bool:
    if dtype in _LEFT_TO_FOLD or weight.is_graph_input() or weight.is_graph_output():
        return False
    # A custom operator may read its weights when it is loaded.
    known = "", MICROSOFT, traits.KERNELS
    return can_be_shared(weight) and all(n.domain in known for n in weight.consumers())


def _float_cast(node: ir.Node) -> ir.DataType | None:
    """The type that it casts to, if it is a Cast that an input can stand for."""
    if (node.domain, node.op_type) != ("", "Cast") or node.outputs[0].is_graph_output():
        return None
    to = ir.DataType(node.attributes["to"].as_int())
    return to if to in _FLOATS else None
