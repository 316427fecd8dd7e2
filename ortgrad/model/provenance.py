"""Reading which PyTorch call a node came from, as PyTorch's dynamo exporter records it."""

import re
from typing import NamedTuple

import onnx_ir as ir

_KEY = "pkg.torch.onnx.fx_node"
_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*)\), kwargs = ")


class AtenCall(NamedTuple):
    name: str  # such as "embedding", or empty if the file does not say
    arguments: list[str]  # as they were printed, split at every comma


def aten_call(node: ir.Node) -> AtenCall:
    found = _CALL.search(str(node.metadata_props.get(_KEY, "")))
    return AtenCall(found[1], found[2].split(", ")) if found else AtenCall("", [])
