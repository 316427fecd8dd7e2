"""Telling whether trained weights belong to a model."""

import hashlib
import sys
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from gradient_builders.core import DataType, schemas
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import listing
from ortgrad.graph.traversal import all_nodes, is_standard

_SUBGRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS  # their nodes have their own turn


@dataclass(frozen=True)
class Fingerprint:
    """Files store it, so the same model must give the same hashes in every release.

    Attributes:
        model: Of the nodes, and of the weights that are not trained.
        attributes: Of the attributes, by operator. None if a file does not say.
    """

    model: str
    attributes: Mapping[str, str] | None

    def difference(self, stored: "Fingerprint") -> str | None:
        if stored.model != self.model:
            return "its nodes or its frozen weights differ"
        if stored.attributes is None or self.attributes is None:
            return None
        operators = {name for name, _ in stored.attributes.items() ^ self.attributes.items()}
        return f"the attributes of {listing(sorted(operators))} differ" if operators else None


def fingerprint(model: Graph, trained: Container[str]) -> Fingerprint:
    digest, checksums = hashlib.sha256(), defaultdict[str, int](int)
    learned = {origin for name, origin in model.origins.items() if name in trained}
    opsets = schemas.canonical_opsets(model.source_model.opset_imports)
    for position, node in enumerate(all_nodes(model.source_model)):
        digest.update(f"{node.op_type}{[x and x.name for x in node.inputs]}".encode())
        for name, value in _attributes(node, opsets):
            if (node, name) not in learned:
                data = f"{position}{name}".encode() + value
                checksums[node.op_type] = zlib.crc32(data, checksums[node.op_type])
    for name, x in sorted(model.weights.items()):
        if name not in trained and x.data is not None and x.dtype != DataType.STRING:
            digest.update(f"{name}{zlib.crc32(_bytes(x.data))}".encode())
    return Fingerprint(digest.hexdigest(), {name: f"{x:08x}" for name, x in checksums.items()})


def _bytes(data: ir.TensorProtocol) -> bytes | memoryview:
    """Without a copy, if the array's bytes are those of the file."""
    if data.dtype.bitwidth < 8 or sys.byteorder != "little":
        return data.tobytes()
    return data.numpy().ravel().view(np.uint8).data


def _attributes(node: ir.Node, opsets: Mapping[str, int]) -> Iterator[tuple[str, bytes]]:
    """Those that say what the node computes. Exporters differ in spelling out the defaults."""
    if is_standard(node, "Constant"):  # it is a weight
        return
    domain = schemas.canonical_domain(node.domain)
    schema = schemas.find(node.op_type, domain, opsets.get(domain, 1))
    formals = schema.attributes if schema else {}
    for name, attribute in sorted(node.attributes.items()):
        if attribute.type in _SUBGRAPHS or name == "training_mode":  # which exporting switches off
            continue
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            tensor = attribute.as_tensor()
            is_text = tensor.dtype == DataType.STRING
            yield name, repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes()
            continue
        proto = (
            ir.serde.serialize_reference_attribute(attribute)
            if attribute.is_ref()
            else ir.serde.serialize_attribute(attribute)
        )
        proto.ClearField("doc_string")
        if name not in formals or proto != formals[name].default_value:
            yield name, proto.SerializeToString()
