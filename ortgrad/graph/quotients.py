"""Recognising a softmax or a sigmoid that a file spells out as a quotient."""

from gradient_builders import traits
from gradient_builders.core import Node, Tensor, constant
from gradient_builders.core.node import producer
from gradient_builders.core.properties import stored_number
from ortgrad.graph.lookups import origin

_EPSILON = 1e-5  # the most that is added to a sum only so that it is never 0
_SPREADING = traits.COPY | traits.VIEW | {"Expand", "Tile"}

Share = tuple[Tensor, list[int]]  # a tensor, and the axes that it is summed over


def number(x: Tensor) -> float | None:
    """The one number that a constant holds, perhaps broadcast."""
    return stored_number(origin(x, _SPREADING))


def quotient(node: Node) -> tuple[Tensor, Tensor] | None:
    """The numerator and the denominator."""
    if node.operator == "Div":
        return node.input(0), node.input(1)
    if node.operator == "Reciprocal" or (node.operator == "Pow" and number(node.input(1)) == -1):
        return constant(1, node.input().dtype), node.input()
    if node.operator == "Mul":
        for a, b in _both_orders(node):
            if inverse := producer(origin(b, traits.COPY), "Reciprocal"):
                return a, inverse.input()
    return None


def odds(node: Node) -> tuple[Tensor, Tensor] | None:
    """`a` and `b` of `a / (a + b)`, such as `1 / (1 + exp(-x))`."""
    if (parts := quotient(node)) and (add := producer(origin(parts[1], traits.COPY), "Add")):
        return next(((a, b) for a, b in _both_orders(add) if _are_same(a, parts[0])), None)
    return None


def normalized(node: Node) -> Share | None:
    """`x` of `x / sum(x)`."""
    if node.operator == "LpNormalization" and node.attr("p") == 1 and node.input().has_rank:
        return node.input(), [node.attr("axis") % node.input().rank]
    if (parts := quotient(node)) is None:
        return None
    x, path = parts[0], _traced(parts[1])
    total = producer(path[-1], "ReduceSum", "ReduceL1")
    if total is None or not _are_same(origin(total.input(), {"Abs"}), x):
        return None
    return _share(x, total, path)


def log_normalized(node: Node) -> Share | None:
    """`x` of `x - log(sum(exp(x)))`."""
    if node.operator != "Sub":
        return None
    x, path = node.input(0), _traced(node.input(1))
    if total := producer(path[-1], "ReduceLogSumExp"):
        return _share(x, total, path) if _are_same(total.input(), x) else None
    if log := producer(path[-1], "Log"):
        path += _traced(log.input())
    total = producer(path[-1], "ReduceSum" if log else "ReduceLogSum")
    if total and (exp := producer(origin(total.input(), traits.COPY), "Exp")):
        return _share(x, total, path) if _are_same(exp.input(), x) else None
    return None


def _traced(x: Tensor) -> list[Tensor]:
    """The way back from a denominator, through broadcasts and guards against 0."""
    path = [x]
    while node := path[-1].node:
        given = [operand for operand in node.inputs if operand is not None]
        if node.operator in _SPREADING:
            path.append(given[0])
        elif node.operator == "Where" and number(given[1]) is not None:
            path.append(given[2])
        elif node.operator in ("Add", "Max", "Clip") and any(map(_is_epsilon, given[:2])):
            path.append(given[1] if _is_epsilon(given[0]) else given[0])
        else:
            break
    return path


def _share(x: Tensor, total: Node, path: list[Tensor]) -> Share | None:
    """None, unless the sum is broadcast back along the axes that it was taken over."""
    given = total.optional(1)
    if not x.has_rank or (given is not None and given.value is None):
        return None
    listed = [] if given is None or given.value is None else given.value.ravel().tolist()
    axes = [axis % x.rank for axis in listed or range(x.rank) if x.shape[axis] != 1]
    shapes = (y.shape for y in path if y.has_rank and y.rank == x.rank)
    lines_up = not listed or any(all(shape[axis] == 1 for axis in axes) for shape in shapes)
    return (x, axes) if lines_up else None


def _is_epsilon(x: Tensor) -> bool:
    return (value := number(x)) is not None and 0 <= value <= _EPSILON


def _are_same(a: Tensor, b: Tensor) -> bool:
    """An exporter may write a constant, or `exp(x)`, once for each use."""
    a, b = origin(a, traits.COPY), origin(b, traits.COPY)
    if a is b or (number(a) is not None and number(a) == number(b)):
        return True
    first, second = (producer(x, "Exp", "Neg") for x in (a, b))
    if first is None or second is None or first.op_type != second.op_type:
        return False
    return _are_same(first.input(), second.input())


def _both_orders(node: Node) -> list[tuple[Tensor, Tensor]]:
    a, b = node.input(0), node.input(1)
    return [(a, b), (b, a)]
