"""Finding a rank that inference has lost, as after the If with which exporters guard a Squeeze."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from gradient_builders import traits
from gradient_builders.core import Node, Tensor, constant, dims, emitting, op, topological
from gradient_builders.core.node import site
from ortgrad.graph.graph import Graph

_FIXED = {"RNN": 3, "GRU": 3, "LSTM": 3, "SpaceToDepth": 4, "DepthToSpace": 4}


def forget_doubtful_ranks(graph: Graph) -> None:
    """Take back the declared rank of each output whose rank depends on the inputs' sizes.

    An exporter declares that of one branch of its If, whichever the model takes.
    """
    nodes = graph.nodes
    read = {x for node in nodes for x in node.operands}
    doubtful: set[Node | None] = set()
    for node in nodes:
        inherited = (x is not None and not x.has_rank and x.node in doubtful for x in node.inputs)
        if _has_two_ranks(node) or (
            node.operator in traits.ELEMENTWISE | traits.SOFTMAX and any(inherited)
        ):
            doubtful.add(node)
    for y in graph.outputs.values():
        if y.node in doubtful and y not in read:
            y.spec = replace(y.spec, shape=None)


def _has_two_ranks(node: Node) -> bool:
    if node.operator != "If" or len(node.outputs) != 1 or node.outputs[0].spec.kind != "tensor":
        return False
    return len({y.rank for body in node.bodies for y in body.outputs if y.has_rank}) > 1


def as_declared_scalar(value: ir.Value, y: Tensor | None) -> Tensor | None:
    """`y`, reshaped if only the file says that it is a scalar. Its seed needs that shape.

    Some writers say "scalar" for "unknown". Taking their word would skip a sum in silence, where
    the Reshape fails.
    """
    if y is None or y.has_rank or y.spec.kind != "tensor" or value.shape is None or value.shape:
        return y
    if not value.is_graph_output() or site().body is not None:
        return y
    # An exporter that traced a batch of one through a Squeeze says so too.
    unranked = (node for node in topological([y]) if not node.outputs[0].has_rank)
    if any(node.op_type == "Squeeze" or _has_two_ranks(node) for node in unranked):
        return y
    with emitting(name=value.name, internal=True):
        scalar = y.reshape([]).assume(())
    scalar.name = value.name
    return scalar


def with_pinned_axes(squeeze: ir.Node, inputs: list[Tensor | None]) -> list[Tensor | None]:
    """The inputs that keep a Squeeze of all axes to its declared rank, even for a batch of one."""
    x, declared = inputs[0], squeeze.outputs[0].shape
    if x is None or not x.has_rank or declared is None:
        return inputs
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    fits = ones and len(declared) == x.rank - len(ones)
    return [x, constant(ones)] if fits else inputs


def with_implied_ranks(
    op_type: str, inputs: list[Tensor | None], attrs: Mapping[str, Any]
) -> list[Tensor | None]:
    """`inputs`, each with the only rank at which the operator can run, if there is one."""
    if all(x is None or x.has_rank for x in inputs):
        return inputs
    if op_type == "Gemm" and (a := inputs[0]) is not None and not a.has_rank:
        # The runtime also takes a vector, which is what Squeeze leaves of a batch of one.
        return [op.Flatten(a, axis=-1).assume(dims.unknown(2)), *inputs[1:]]
    ranks = dict(enumerate(_implied_ranks(op_type, inputs, attrs)))
    return [
        x
        if x is None or x.has_rank or (rank := ranks.get(i)) is None
        else x.assume(dims.unknown(rank))
        for i, x in enumerate(inputs)
    ]


def _implied_ranks(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
) -> list[int | None]:
    """Those of the leading inputs."""
    if op_type in _FIXED:
        return [_FIXED[op_type]]
    if op_type == "Transpose" and "perm" in attrs:
        return [len(attrs["perm"])]
    if op_type == "Einsum":
        terms = attrs["equation"].replace(" ", "").partition("->")[0].split(",")
        return [None if "..." in term else len(term) for term in terms]
    if op_type in ("Conv", "ConvTranspose", "GridSample", "Concat"):
        alike = inputs if op_type == "Concat" else inputs[:2]
        return [next((x.rank for x in alike if x is not None and x.has_rank), None)] * len(alike)
    if op_type in traits.POOL:
        return [len(attrs["kernel_shape"]) + 2]
    return []
