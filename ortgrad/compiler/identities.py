"""Exact algebraic identities. Each returns a simpler form of a node's only output, or None."""

from functools import partial

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, op, vector
from gradient_builders.core.node import producer, site
from gradient_builders.core.ops import emit
from gradient_builders.core.registry import rewrite

_identity = partial(rewrite, "identities")


@_identity("Identity")
def _copy(node: Node) -> Tensor | None:
    # One that alone knows the rank stays, since a graph's outputs must declare theirs.
    return node.input() if node.input().has_rank or not node.outputs[0].has_rank else None


@_identity("Cast")
def _cast_to_same_type(node: Node) -> Tensor | None:
    return node.input() if node.input().dtype == node.outputs[0].dtype else None


@_identity("Cast")
def _widening_undone(node: Node) -> Tensor | None:
    inner, y = producer(node.input(), "Cast"), node.outputs[0]
    is_exact = node.input().dtype == DataType.FLOAT and y.is_float and y.dtype.bitwidth == 16
    return inner.input() if inner and is_exact and inner.input().dtype == y.dtype else None


@_identity(*traits.RESHAPE, "Expand")
def _same_shape(node: Node) -> Tensor | None:
    return node.input() if node.input().same_shape(node.outputs[0]) else None


@_identity(*traits.RESHAPE)
def _reshape_undone(node: Node) -> Tensor | None:
    inner = producer(node.input(), *traits.RESHAPE)
    return inner.input() if inner and inner.input().same_shape(node.outputs[0]) else None


@_identity("Transpose")
def _transposes_merged(node: Node) -> Tensor | None:
    x, order = node.input(), node.attr("perm")
    if order and list(order) == sorted(order):
        return x
    if order and (inner := producer(x, "Transpose")) and (first := inner.attr("perm")):
        return op.Transpose(inner.input(), perm=[first[axis] for axis in order])
    return None


@_identity("Mul", "Div")
def _times_one(node: Node) -> Tensor | None:
    for position in (1, 0) if node.op_type == "Mul" else (1,):
        one, other = node.input(position).value, node.input(1 - position)
        if one is not None and (one == 1).all() and other.same_shape(node.outputs[0]):
            return other
    return None


@_identity("Pad")
def _pads_for_every_axis(node: Node) -> Tensor | None:
    """The runtime moves a Transpose through a Pad as if that had no `axes`, and then fails."""
    x, pads = node.input(), node.input(1)
    if len(node.inputs) < 4 or not x.has_rank or (axes := node.input(3).value) is None:
        return None
    places = [int(axis) % x.rank + side for side in (0, x.rank) for axis in axes]
    sources = [places.index(i) if i in places else -1 for i in range(2 * x.rank)]
    return op.Pad(x, op.Gather(vector([pads, 0]), sources), node.inputs[2], **node.attrs)


def _matrix_transposed(x: Tensor) -> Tensor | None:
    """The matrix of which `x` is the transpose."""
    inner = producer(x, "Transpose")
    swaps = inner and x.has_rank and x.rank == 2 and inner.attr("perm") in (None, (1, 0))
    return inner.input() if inner and swaps else None


@_identity("Gemm")
def _transposes_as_flags(node: Node) -> Tensor | None:
    for position, flag in enumerate(("transA", "transB")):
        x = node.input(position)
        if x.node and x.node.serial < (site().body or 0):
            continue  # outside of a loop it is done once, and as a flag it would be every time
        if (matrix := _matrix_transposed(x)) is not None:
            inputs = list(node.inputs)
            inputs[position] = matrix
            return emit("Gemm", inputs, {**node.attrs, flag: 1 - node.attr(flag)}).outputs[0]
    return None


@_identity("Transpose")
def _transposed_product(node: Node) -> Tensor | None:
    product = _matrix_transposed(node.outputs[0])
    gemm = None if product is None else producer(product, "Gemm")
    # A product from the file may have other readers, and would then be computed twice.
    if gemm is None or not gemm.internal or len(gemm.inputs) != 2 or gemm.outputs[0].name:
        return None
    a, b = gemm.inputs
    flags = {"transA": 1 - gemm.attr("transB"), "transB": 1 - gemm.attr("transA")}
    return emit("Gemm", [b, a], {**gemm.attrs, **flags}).outputs[0]


@_identity("MatMul")
def _product_with_transposed_matrix(node: Node) -> Tensor | None:
    x, matrix = node.input(), _matrix_transposed(node.input(1))
    if matrix is None or not x.has_rank or not x.is_float:
        return None
    product = op.Gemm(op.Flatten(x, axis=-1), matrix, transB=1)
    return product.reshape([*x.sizes[:-1], matrix.size(0)])


@_identity(*traits.ARITHMETIC)
def _broadcast_without_expand(node: Node) -> Tensor | None:
    for position in (0, 1):
        expand = producer(node.input(position), "Expand")
        if expand and node.input(1 - position).same_shape(node.outputs[0]):
            inputs = list(node.inputs)
            inputs[position] = expand.input()
            return op[node.op_type](*inputs)
    return None


@_identity("Neg")
def _negated_twice(node: Node) -> Tensor | None:
    inner = producer(node.input(), "Neg")
    return inner.input() if inner else None


@_identity("Add")
def _plus_negated(node: Node) -> Tensor | None:
    for position in (1, 0):
        if negation := producer(node.input(position), "Neg"):
            return node.input(1 - position) - negation.input()
    return None


@_identity("MatMul", fixed_in=(1, 32))
def _transposed_doubles(node: Node) -> Tensor | None:
    """onnxruntime 1.19 would fuse the two into an operator that it lacks for float64."""
    a, b = node.input(), node.input(1)
    if a.dtype != DataType.DOUBLE:
        return None
    if producer(a, "Transpose"):
        return -(-a @ b)
    return -(a @ -b) if producer(b, "Transpose") else None


@_identity("Clip", fixed_in=(1, 32))
def _open_ended_halves(node: Node) -> Tensor | None:
    """In float16, onnxruntime 1.19 takes a bound that is left out for 0."""
    x, low, high = (*node.inputs, None, None)[:3]
    if node.input().dtype != DataType.FLOAT16 or (low is not None and high is not None):
        return None
    most = float(DataType.FLOAT16.max)
    return op.Clip(x, -most if low is None else low, most if high is None else high)
