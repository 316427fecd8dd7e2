"""Reading, writing and enlarging the matrix of a linear layer or an embedding, quantized or not.

A row is what PyTorch's weight has as one: the weights of one output, or the vector of one token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.traversal import all_nodes, is_standard, reachable
from ortgrad.model.edits.layers import Layer, float_weight, traced, weight_position
from ortgrad.model.surgery import Surgeon, array_of, remove_if_unused, stored

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _Storage:
    """A matrix is `(layer.weight - zeros) * scales`.

    Attributes:
        axis: That of the rows in `layer.weight`.
        bits: Of each element, if they are packed into bytes.
        along: The axis of `layer.weight` that has several scales.
        block: How many neighbours along that axis share a scale. 0 is a scale for each.
    """

    axis: int
    scales: ir.Value | None = None
    zeros: ir.Value | None = None
    bits: int = 0
    along: int = 1
    block: int = 0


def sizes(layer: Layer) -> tuple[int, int]:
    """The number of rows, and the length of each."""
    inputs, outputs = layer.shape
    return (inputs, outputs) if layer.is_embedding else (outputs, inputs)


def is_readable(layer: Layer) -> bool:
    return _found_storage(layer) is not None


def rows(layer: Layer, indices: Sequence[int] | Array) -> Array:
    """In float32, or in float64 if the layer is."""
    storage, length = _storage(layer), sizes(layer)[1]
    total, block = _data(layer.weight).shape.numpy()[storage.axis], storage.block or 1
    at = np.asarray(indices, np.int64) + (layer.columns.start if layer.columns else 0)
    dtype = np.promote_types(layer.dtype.numpy(), np.float32)

    def read(value: ir.Value) -> Array:
        array = array_of(value)
        if not storage.bits:
            if array.ndim < 2:
                array = array.reshape((1, -1) if storage.along % 2 else (-1, 1))
            array = array.T if storage.axis else array
            picked = at // {1: total, total: 1}.get(len(array), block)
            return array[picked].astype(dtype)
        array = array.reshape(total, -1)[at]
        if array.dtype == np.uint8:
            shifts = np.arange(0, 8, storage.bits, dtype=np.uint8)
            array = (array[..., None] >> shifts & 2**storage.bits - 1).reshape(len(at), -1)
        return array.astype(dtype)

    def spread(array: Array) -> Array:
        is_blocked = storage.bits or array.shape[1] not in (1, length)
        return array[:, np.arange(length) // block] if is_blocked else array

    levels = read(layer.weight)[:, :length]
    if storage.scales is None:
        return levels
    centre = spread(read(storage.zeros)) if storage.zeros else 2**storage.bits // 2
    matrix: Array = (levels - centre) * spread(read(storage.scales))
    return matrix


def in_blocks(layer: Layer, count: int) -> Iterator[tuple[slice, Array]]:
    """The first `count` rows, without holding them all as floats."""
    for start in range(0, count, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, count)
        yield slice(start, stop), rows(layer, np.arange(start, stop))


def turned(layer: Layer, matrix: Array) -> Array:
    """A float layer's stored weight as rows, or its rows as they are stored."""
    return matrix.T if _storage(layer).axis else matrix


def add_to_rows(layer: Layer, indices: Sequence[int], change: Array) -> None:
    """For a layer whose weight is stored in floats."""
    weight = array_of(layer.weight).copy()
    turned(layer, weight)[list(indices)] = rows(layer, indices) + change
    _store(layer.weight, weight)


def own_weight(surgeon: Surgeon, group: Sequence[Layer], all_layers: Sequence[Layer]) -> str:
    """Let these layers, and no others, read one float initializer, and return its name."""
    first, nodes = group[0], {layer.node for layer in group}
    readers = {layer.node for layer in all_layers if layer.weight is first.weight}
    if readers == nodes and first.weight.is_initializer() and float_weight(first.node):
        return first.weight.name or ""
    matrix = np.empty(sizes(first), first.dtype.numpy())
    for span, block in in_blocks(first, len(matrix)):
        matrix[span] = block
    as_rows, name = _reads_rows(first), first.name.removesuffix(".Gather")
    weight = surgeon.weight(f"{name}.weight", matrix if as_rows else matrix.T.copy())
    for layer in group:
        node, read, old = layer.node, weight, layer.node.inputs[:]
        assert node.graph is not None
        if not is_standard(node, "MatMul", "Gemm", "Gather"):
            if any(node.inputs[4:]):
                raise _unsupported(layer)
            node.domain, node.op_type = "", "Gather" if layer.is_embedding else "MatMul"
            node.attributes.clear()
            node.resize_inputs(2)
            if layer.y is not node.outputs[0]:  # its rows were padded
                node.outputs[0].shape = None
        if _reads_rows(layer) != as_rows:
            read = surgeon.node(node.graph, f"{layer.name}/Transpose", "Transpose", weight)
        node.replace_input_with(weight_position(node), read)
        remove_if_unused(old)
    surgeon.model.graph.sort()
    return weight.name or ""


def enlarge(surgeon: Surgeon, layers: Sequence[Layer], count: int) -> None:
    """Give each of these layers of one vocabulary `count` rows. The new ones are zeros."""
    old, done = sizes(layers[0])[0], set[ir.Value]()

    def pad(value: ir.Value | None, array: Array, axis: int, fill: float = 0) -> None:
        if value is not None and value not in done:
            done.add(value)
            shape = [*array.shape[:axis], count - old, *array.shape[axis + 1 :]]
            longer = np.concatenate([array, np.full(shape, fill).astype(array.dtype)], axis)
            _store(value, longer.ravel() if array_of(value).ndim == 1 else longer)

    def follow(node: ir.Node, axis: int) -> None:
        """The operands that depend on the number of rows: a shape, a bias or a mask."""
        for position, x in enumerate(node.inputs):
            if x is None or x in done or (data := stored(x)) is None:
                continue
            if node.op_type == "Reshape" and data.size and data.numpy()[axis] == old:
                shape = data.numpy().copy()
                shape[axis] = count
                node.replace_input_with(position, surgeon.weight(f"{node.name}.shape", shape))
                remove_if_unused([x])
            elif axis and data.shape.numpy()[-1:] == (old,):
                usual = data.numpy().astype(np.float32).mean() * data.dtype.is_floating_point()
                pad(x, data.numpy(), len(data.shape) - 1, usual)

    for layer in layers:
        storage, node = _storage(layer), layer.node
        pad(layer.weight, array_of(layer.weight), storage.axis)
        for value in filter(None, (storage.scales, storage.zeros)):
            array, fill = array_of(value), float(value is storage.scales and not storage.bits)
            if value in done:
                continue
            if storage.bits:
                pad(value, array.reshape(old, -1), 0)
            elif array.ndim == 2 and array.shape[storage.axis] == old:
                pad(value, array, storage.axis, fill)
            elif array.size > 1 and storage.along % 2 == storage.axis:
                if storage.block:
                    raise _unsupported(layer)
                pad(value, array, 0, fill)
        read = node.inputs[weight_position(node)]
        while read is not None and read is not layer.weight and (step := read.producer()):
            follow(step, 0)
            read.shape, read = None, step.inputs[0]
        if node.op_type == "MatMulNBits":
            node.attributes["N"] = ir.AttrInt64("N", count)
    logits = [layer.y for layer in layers if not layer.is_embedding]
    for y in reachable(logits, partial(_made_from, surgeon.model)):
        if maker := y.producer():
            follow(maker, -1)
        if y.shape is not None and len(y.shape) and y.shape[-1] == old:
            y.shape = ir.Shape([*y.shape[:-1], count])


def _made_from(model: ir.Model, y: ir.Value) -> list[ir.Value]:
    """The values that are computed from `y`, also by the If that has it as a result."""
    found = [z for node in y.consumers() for z in node.outputs]
    for node in all_nodes(model) if y.is_graph_output() else ():
        for branch in node.attributes.values() if is_standard(node, "If") else ():
            pairs = zip(branch.as_graph().outputs, node.outputs, strict=True)
            found += [outer for inner, outer in pairs if inner is y]
    return found


def _reads_rows(layer: Layer) -> bool:
    return layer.is_embedding or bool(layer.node.attributes.get_int("transB"))


def _storage(layer: Layer) -> _Storage:
    if (storage := _found_storage(layer)) is None:
        raise _unsupported(layer)
    return storage


def _found_storage(layer: Layer) -> _Storage | None:
    node, number = layer.node, layer.node.attributes.get_int
    _, _, scales, zeros, groups = [*node.inputs, None, None, None][:5]
    storage = None
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
        bits, block = number("bits", 4), number("block_size", 128)
        if not (groups or number("weight_prepacked") or 8 % bits):
            is_packed = _data(layer.weight).dtype == ir.DataType.UINT8
            storage = _Storage(0, scales, zeros, bits * is_packed, block=block)
    elif is_standard(node, "MatMul", "Gemm", "Gather"):
        steps = traced(node.inputs[weight_position(node)])[1]
        turns = sum(
            x.op_type == "Transpose" and x.attributes.get_ints("perm") != (0, 1) for x in steps
        )
        axis = (turns + (not _reads_rows(layer))) % 2
        if float_weight(node):
            storage = _Storage(axis)
        elif steps[0].op_type == "DequantizeLinear":
            _, scales, zeros = [*steps[0].inputs, None][:3]
            number = steps[0].attributes.get_int
            storage = _Storage(axis, scales, zeros, 0, number("axis", 1), number("block_size", 0))
    if storage and any(x and stored(x) is None for x in (storage.scales, storage.zeros)):
        return None
    return storage


def _unsupported(layer: Layer) -> OrtgradError:
    return OrtgradError(
        f"ortgrad cannot change the rows of {quoted(layer.name)} as its {layer.node.op_type} node "
        "stores them. Use an export in floats, or in 4 or 8 bits for the CPU."
    )


def _data(value: ir.Value) -> ir.TensorProtocol:
    data = stored(value)
    assert data is not None
    return data


def _store(value: ir.Value, array: Array) -> None:
    tensor = ir.Tensor(array, name=value.name)
    if (constant := value.producer()) is None:
        value.const_value = tensor
    else:
        constant.attributes["value"] = ir.AttrTensor("value", tensor)
    value.shape = tensor.shape
