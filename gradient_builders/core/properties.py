"""What a tensor's formula tells about its elements, such as that none is negative.

Properties decide only what a gradient is at a pole. So, unlike `Tensor.value`, they may read a
stored scalar: if it is trained and changes sign, no gradient that exists becomes wrong.
"""

from __future__ import annotations

import operator
from enum import Flag, auto
from functools import reduce
from typing import TYPE_CHECKING

from gradient_builders import traits
from gradient_builders.core.node import Node
from gradient_builders.core.spec import DataType

if TYPE_CHECKING:
    from gradient_builders.core.tensor import Tensor


class Property(Flag):
    NONE = 0
    NONNEGATIVE = auto()
    NONZERO = auto()
    SUM = auto()  # a sum over axes, perhaps scaled
    FIXED = auto()  # made of stored tensors and sizes alone
    POSITIVE = NONNEGATIVE | NONZERO


_SUMS = frozenset("ReduceSum ReduceMean AveragePool GlobalAveragePool CumSum MatMul Einsum".split())
_NEVER_NEGATIVE = frozenset(
    "Abs Relu Exp Sigmoid HardSigmoid Softplus Softmax ReduceL1 ReduceL2 ReduceSumSquare".split()
)


def properties(x: Tensor) -> Property:
    """Each tensor keeps the answer, so all questions together visit a node once."""
    pending = [x]
    while pending:
        tensor = pending[-1]
        node = tensor.node
        if tensor.properties is not None:
            pending.pop()
        elif node is None or tensor.value is not None:
            tensor.properties = _of_contents(tensor)
        elif unknown := [t for t in node.operands if t is not None and t.properties is None]:
            pending += unknown
        else:
            tensor.properties = _of_result(node)
    return x.properties or Property.NONE


def is_single(x: Tensor) -> bool:
    return x.has_rank and all(size == 1 for size in x.shape)


def stored_number(x: Tensor) -> float | None:
    """The contents of a constant or a weight of one element."""
    if not is_single(x) or not (x.is_float or x.dtype.is_integer() or x.dtype == DataType.BOOL):
        return None
    contents = x.value if x.data is None else x.data.numpy()
    return None if contents is None else float(contents.item())


def _of_contents(x: Tensor) -> Property:
    if (number := stored_number(x)) is None:
        return Property.NONE if x.data is None and x.value is None else Property.FIXED
    return (
        Property.FIXED
        | _when(number >= 0, Property.NONNEGATIVE)
        | _when(number != 0, Property.NONZERO)
    )


def _of_result(node: Node) -> Property:
    if node.operator in ("Shape", "Size"):
        return Property.FIXED | Property.NONNEGATIVE
    inputs = [properties(x) if x is not None else Property.NONE for x in node.inputs]
    if not inputs or node.domain or node.bodies:
        return Property.NONE
    is_fixed = all(x is None or Property.FIXED in properties(x) for x in node.inputs)
    return _sign(node, inputs) | _when(is_fixed, Property.FIXED) | _sum(node, inputs)


def _sign(node: Node, inputs: list[Property]) -> Property:
    """Products and powers can underflow, so they are never known to be other than zero."""
    first, shared = inputs[0] & Property.POSITIVE, reduce(operator.and_, inputs) & Property.POSITIVE
    match node.op_type:
        case name if name in traits.MOVEMENT:
            return first
        case name if name in _NEVER_NEGATIVE:
            return Property.NONNEGATIVE
        case "Cast":
            source, target = node.input().dtype, node.outputs[0].dtype
            if source == DataType.BOOL:
                return Property.NONNEGATIVE
            return first if source == target else first & Property.NONNEGATIVE
        case "Sqrt":
            return first | Property.NONNEGATIVE
        case "Add" | "Sum":
            return _of_largest(inputs) if Property.NONNEGATIVE in shared else Property.NONE
        case "Max":
            return _of_largest(inputs)
        case "Clip":
            high = inputs[2:]
            return reduce(operator.and_, high, _of_largest(inputs[:2]))
        case "Where":
            return inputs[1] & inputs[2] & Property.POSITIVE
        case "Min" | "Concat":
            return shared
        case "Mul" if node.inputs[0] is node.inputs[1]:
            return Property.NONNEGATIVE
        case "Mul" | "Div" | "MatMul":
            return shared & Property.NONNEGATIVE
        case "Pow" if (power := stored_number(node.input(1))) is not None and power % 2 == 0:
            return Property.NONNEGATIVE
        case "Pow" | "Sign" | "Reciprocal" | "ReduceMax" | "ReduceMin" | "MaxPool":
            return first & Property.NONNEGATIVE
        case "ReduceSum" | "ReduceMean" | "AveragePool" | "GlobalAveragePool" | "CumSum":
            return first & Property.NONNEGATIVE
    return Property.NONE


def _of_largest(inputs: list[Property]) -> Property:
    bounds = (t & Property.POSITIVE for t in inputs if Property.NONNEGATIVE in t)
    return reduce(operator.or_, bounds, Property.NONE)


def _sum(node: Node, inputs: list[Property]) -> Property:
    if node.op_type in traits.MOVEMENT or node.op_type == "Cast":
        return inputs[0] & Property.SUM
    if node.op_type in ("Mul", "Div"):
        pairs = [(0, 1), (1, 0)] if node.op_type == "Mul" else [(0, 1)]
        scaled = (Property.SUM in inputs[i] and Property.FIXED in inputs[j] for i, j in pairs)
        return _when(any(scaled), Property.SUM)
    return _when(node.op_type in _SUMS, Property.SUM)


def _when(condition: bool, found: Property) -> Property:
    return found if condition else Property.NONE
