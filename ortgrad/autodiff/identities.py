"""Exact algebraic identities. Each returns a simpler form of a node's only output, or None."""

from collections.abc import Callable

from gradient_builders.core import Node, Tensor, op

Identity = Callable[[Node], Tensor | None]
IDENTITIES: dict[str, list[Identity]] = {}

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _identity(*op_types: str) -> Callable[[Identity], Identity]:
    def register(function: Identity) -> Identity:
        for op_type in op_types:
            IDENTITIES.setdefault(op_type, []).append(function)
        return function

    return register


def _input(node: Node, position: int = 0) -> Tensor:
    x = node.inputs[position]
    assert x is not None
    return x


def _producer(x: Tensor, *op_types: str) -> Node | None:
    return x.node if x.node and x.node.op_type in op_types and not x.node.domain else None


@_identity("Identity")
def _copy(node: Node) -> Tensor:
    return _input(node)


@_identity("Cast")
def _cast_to_same_type(node: Node) -> Tensor | None:
    return _input(node) if _input(node).dtype == node.outputs[0].dtype else None


@_identity(*_RESHAPES, "Expand")
def _same_shape(node: Node) -> Tensor | None:
    return _input(node) if _input(node).same_shape(node.outputs[0]) else None


@_identity(*_RESHAPES)
def _reshape_undone(node: Node) -> Tensor | None:
    inner = _producer(_input(node), *_RESHAPES)
    return _input(inner) if inner and _input(inner).same_shape(node.outputs[0]) else None


@_identity("Transpose")
def _transposes_merged(node: Node) -> Tensor | None:
    x, order = _input(node), node.attr("perm")
    if order and list(order) == sorted(order):
        return x
    if order and (inner := _producer(x, "Transpose")) and (first := inner.attr("perm")):
        return op.Transpose(_input(inner), perm=[first[axis] for axis in order])
    return None


@_identity("Mul", "Div")
def _times_one(node: Node) -> Tensor | None:
    for position in (1, 0) if node.op_type == "Mul" else (1,):
        one, other = _input(node, position).value, _input(node, 1 - position)
        if one is not None and (one == 1).all() and other.same_shape(node.outputs[0]):
            return other
    return None
