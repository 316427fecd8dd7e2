"""Bounds on what a model may ask for, set far above real models. docs/limits.md lists them."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from gradient_builders.core import Node, Rewriter, Tensor, constant, dims, topological
from gradient_builders.errors import OrtgradError, quoted

MAX_NODES = 1_000_000
MAX_DEPTH = 24
MAX_CONSTANT_ELEMENTS = 2**30

_GENERATORS = ("ConstantOfShape", "Expand", "Tile", "Range")


def check_node_count(count: int, counted: str = "") -> None:
    if count > MAX_NODES:
        raise OrtgradError(
            f"The model has over {MAX_NODES:,} nodes{counted}, which is ortgrad's limit. "
            "Export loops as Loop nodes rather than unrolled, or split the model."
        )


def check_structure(model: ir.Model) -> None:
    """Measure the model as it will be with its functions expanded, without expanding them."""
    measured: dict[ir.Function, tuple[int, int]] = {}

    def measure(graph: ir.Graph, path: list[ir.Function | None]) -> tuple[int, int]:
        _check_depth(len(path))
        count, depth = len(graph), 0
        for node in graph:
            inner = [measure(body, [*path, None]) for body in _subgraphs(node)]
            if function := model.functions.get(node.op_identifier()):
                if function in path:
                    raise OrtgradError(
                        f"The function {quoted(function.name)} calls itself, which ONNX forbids. "
                        "The file is damaged: get or export it again."
                    )
                if function not in measured:
                    measured[function] = measure(function.graph, [*path, function])
                inner.append(measured[function])
            count += sum(nodes for nodes, _ in inner)
            depth = max([depth, *(levels + 1 for _, levels in inner)])
        check_node_count(count, " once its functions are expanded")
        _check_depth(depth)
        return count, depth

    measure(model.graph, [])


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)]


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise OrtgradError(
            f"The model nests subgraphs and function calls over {MAX_DEPTH} deep, which is "
            "ortgrad's limit. Export it with fewer levels."
        )


def check_constants(nodes: Iterable[Node]) -> None:
    """ortgrad computes no large constant, but the runtime would, before the first step."""
    for node in nodes:
        if node.op_type in _GENERATORS and node.outputs:
            y = node.outputs[0]
            y = _folded(y) if node.op_type == "Range" and y.is_float else y
            check_constant(dims.static(y.spec.shape) or (), repr(node))


def _folded(y: Tensor) -> Tensor:
    """`y` made of literals. Inference reads no stored float, since it may be trained."""
    nodes = topological([y])
    if any(node.operator == "Shape" for node in nodes):  # it is as long as another tensor
        return y
    stored = (x for node in nodes for x in node.inputs if x is not None and x.is_float)
    scalars = {x: constant(x.data.numpy()) for x in stored if x.data is not None and not x.rank}
    return Rewriter(scalars)([y])[0]


def check_constant(shape: Iterable[int], maker: str) -> None:
    if (size := math.prod(shape)) > MAX_CONSTANT_ELEMENTS:
        raise OrtgradError(
            f"{maker} makes a tensor of {size:,} elements, and ortgrad's limit for one of fixed "
            f"shape is {MAX_CONSTANT_ELEMENTS:,}. Export the model for smaller sizes."
        )
