"""Protobufs to onnx-ir and back, for models that hold what onnx-ir cannot: maps and sparse tensors.

A map type, such as that of a scikit-learn classifier's output, travels as an opaque type that
holds its bytes. A sparse tensor becomes a dense one for good.
"""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ortgrad.graph.limits import check_constant

_MAP = "ortgrad.map"
_STREAMED = 1 << 16  # bytes


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    if any(_is_map(t) for t in _types(proto)) or any(map(_has_sparse, graph_protos(proto.graph))):
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
        for graph in graph_protos(proto.graph):
            _densify(graph)
        for type_ in filter(_is_map, _types(proto)):
            name = type_.SerializeToString().hex()
            type_.CopyFrom(onnx.TypeProto(opaque_type={"domain": _MAP, "name": name}))
    return ir.serde.deserialize_model(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for type_ in _types(proto):
        if type_.opaque_type.domain == _MAP:
            type_.ParseFromString(bytes.fromhex(type_.opaque_type.name))
    return proto


def write_streaming(model: ir.Model, stream: BinaryIO) -> None:
    """Write one protobuf without building it, which would take three copies of the weights.

    The fields of a message may come in any order, so the large ones go last.
    """
    model, large = model.clone(), {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _STREAMED:
            large[name], shape = tensor, ir.Shape(tensor.shape.numpy())
            stand_in = ir.ExternalTensor("", None, None, tensor.dtype, shape=shape, name=name)
            stand_in.doc_string = tensor.doc_string
            stand_in.metadata_props.update(tensor.metadata_props)
            value.const_value = stand_in
    proto, records = to_proto(model), []
    for header in proto.graph.initializer:
        size, start = 0, b""
        if (tensor := large.get(header.name)) is not None:
            header.ClearField("external_data")
            header.ClearField("data_location")
            size, start = tensor.nbytes, _field(header.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
        start = header.SerializeToString() + start
        field = _field(proto.graph.INITIALIZER_FIELD_NUMBER, len(start) + size)
        records.append((field + start, tensor, size))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(start) + size for start, _, size in records)
    stream.write(proto.SerializeToString() + _field(proto.GRAPH_FIELD_NUMBER, length) + graph)
    for start, tensor, _ in records:
        stream.writelines([start] if tensor is None else [start, tensor.tobytes()])


def _field(number: int, length: int) -> bytes:
    """What goes before a field of so many bytes: its tag, and the length in groups of 7 bits."""
    groups = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graph_protos(attribute.g)


def _types(proto: onnx.ModelProto) -> list[onnx.TypeProto]:
    graph = proto.graph
    return [value.type for value in (*graph.input, *graph.output, *graph.value_info)]


def _is_map(type_: onnx.TypeProto) -> bool:
    return any(t.HasField("map_type") for t in (type_, type_.sequence_type.elem_type))


def _sparse_attributes(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return [a for node in constants for a in node.attribute if a.name == "sparse_value"]


def _has_sparse(graph: onnx.GraphProto) -> bool:
    return bool(graph.sparse_initializer or _sparse_attributes(graph))


def _densify(graph: onnx.GraphProto) -> None:
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for attribute in _sparse_attributes(graph):
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    check_constant(sparse.dims, "A sparse initializer")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)
