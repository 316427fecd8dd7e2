"""Telling probabilities from scores, by the bounds that the nodes after the last layer set.

Interval arithmetic finds them however a file spells them, and `quotients` adds what it cannot see.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, dims, topological
from gradient_builders.core.node import producer
from gradient_builders.core.properties import Property, properties
from ortgrad.graph import quotients
from ortgrad.graph.lookups import origin


class Holds(Enum):
    SCORES = auto()
    PROBABILITIES = auto()
    UNCLEAR = auto()  # made of probabilities, but not provably between 0 and 1
    FACTORS = auto()  # constants and masks, which leave it to the other operand


class Bounds(NamedTuple):
    holds: Holds
    low: float = -math.inf
    high: float = math.inf

    @property
    def of_probabilities(self) -> bool:
        return self.holds in (Holds.PROBABILITIES, Holds.UNCLEAR)

    @property
    def are_logarithms(self) -> bool:
        """Whether the exponentials would be probabilities."""
        return self.holds is Holds.SCORES and self.high <= _SLACK


Interval = tuple[float, float]

_SLACK = 1e-3  # for an epsilon that is added, and for rounded constants
_ANY, _UNIT, _POSITIVE = (-math.inf, math.inf), (0.0, 1.0), (0.0, math.inf)
_SQUASHING = frozenset("Sigmoid HardSigmoid Softmax Hardmax".split())
_RANGES: dict[str, Interval] = {
    **dict.fromkeys(_SQUASHING, _UNIT),
    **dict.fromkeys("Tanh Erf Softsign Sin Cos".split(), (-1.0, 1.0)),
    **dict.fromkeys("Softplus ReduceL1 ReduceL2 ReduceSumSquare".split(), _POSITIVE),
    "LogSoftmax": (-math.inf, 0.0),
}
_INCREASING: dict[str, Callable[[float], float]] = {
    "Exp": np.exp,
    "Log": lambda x: np.log(max(x, 0)),
    "Sqrt": lambda x: np.sqrt(max(x, 0)),
    "Relu": lambda x: max(x, 0),
}
# Each element of the result lies between those of the first input.
_AVERAGING = (traits.COPY | traits.MOVEMENT) | frozenset(
    "ReduceMean ReduceMax ReduceMin MaxPool AveragePool GlobalMaxPool GlobalAveragePool Resize "
    "TopK Compress DepthToSpace SpaceToDepth ReverseSequence Dropout".split()
)
_JOINING = frozenset("Concat Where Pad If Loop Scan ScatterND ScatterElements".split())
_BETWEEN = _AVERAGING | _JOINING | {"Mean"}
_WEIGHTLESS = traits.ELEMENTWISE | traits.REDUCTION | _BETWEEN | {*_RANGES}


def bounds(y: Tensor) -> Bounds:
    found: dict[Tensor, Bounds] = {}
    for x, operands in _since_the_layers(y).items():
        found[x] = _of_result(x, operands, found) if operands else _of_source(x)
    return found[y]


def last_layers(y: Tensor) -> list[Node]:
    """The nodes with weights that `y` is computed from, with no other in between."""
    sources = (x for x, operands in _since_the_layers(y).items() if not operands)
    return list(dict.fromkeys(x.node for x in sources if x.node and _is_layer(x.node)))


def is_fixed(x: Tensor) -> bool:
    """Whether it is made of stored tensors and sizes alone."""
    return Property.FIXED in properties(x)


def _since_the_layers(y: Tensor) -> dict[Tensor, list[Tensor]]:
    """Each tensor's operands. They come before it."""
    found: dict[Tensor, list[Tensor]] = {}
    pending = [y]
    while pending:
        if (x := pending.pop()) not in found:
            found[x] = _operands(x)
            pending += found[x]
    return dict(sorted(found.items(), key=lambda item: item[0].node.serial if item[0].node else -1))


def _operands(y: Tensor) -> list[Tensor]:
    """The float tensors whose values `y` is made of, unless a layer makes it."""
    if (node := y.node) is None:
        return []
    if bodies := (node.definition,) if node.definition else node.bodies:
        return [body.outputs[node.outputs.index(y) + (node.op_type == "Loop")] for body in bodies]
    if (rounded := _quantized(node)) is not None:
        return [rounded]
    if _is_layer(node):
        return []
    given = node.inputs[:1] if node.operator in _AVERAGING else node.inputs
    return [x for x in given if x is not None and x.is_float]


def _quantized(node: Node) -> Tensor | None:
    if node.op_type != "DequantizeLinear" or (maker := origin(node.input()).node) is None:
        return None
    return maker.input() if maker.op_type == "QuantizeLinear" else None


def _is_layer(node: Node) -> bool:
    if node.operator in _WEIGHTLESS or is_fixed(node.outputs[0]):
        return False
    return any(x is not None and x.dtype != DataType.INT64 and is_fixed(x) for x in node.inputs)


def _of_source(x: Tensor) -> Bounds:
    if cast := producer(x, "Cast"):  # of a mask or a count
        return Bounds(Holds.FACTORS, *(_UNIT if cast.input().dtype == DataType.BOOL else _POSITIVE))
    if x.node and is_fixed(x):
        return Bounds(Holds.FACTORS)
    if x.data is None or sum(size != 1 for size in x.shape) > 1 or not x.data.size:
        return Bounds(Holds.SCORES)
    values = x.data.numpy().astype(np.float64)
    low, high = float(values.min()), float(values.max())
    # Numbers that differ may be trained, so their present size proves nothing.
    return Bounds(Holds.FACTORS, *((low, high) if low == high else _POSITIVE if low >= 0 else _ANY))


def _of_result(y: Tensor, operands: list[Tensor], found: dict[Tensor, Bounds]) -> Bounds:
    node = y.node
    assert node is not None
    given = [_as_factor(x, node) or found[x] for x in operands]
    with np.errstate(all="ignore"):
        interval = _of_share(node, found) or _interval(node, [(b.low, b.high) for b in given])
    low, high = map(float, interval or _ANY)
    varied = [b for b in given if b.holds is not Holds.FACTORS]
    if -_SLACK <= low < high <= 1 + _SLACK and (varied or node.operator in _SQUASHING):
        return Bounds(Holds.PROBABILITIES, low, high)
    if not varied:
        return Bounds(Holds.FACTORS, low, high)

    if node.operator in _JOINING or node.definition:
        is_unclear = any(b.of_probabilities for b in varied)
    elif node.operator in ("Log", "LogSoftmax", "ReduceLogSum"):
        is_unclear = False
    elif all(b.of_probabilities for b in varied):  # `2 * p - 1` is a score, and `100 * p` is none
        is_unclear = interval is None or low >= 0 or any(b.holds is Holds.UNCLEAR for b in varied)
    else:  # a gate on scores gives scores, but this may be a softmax of an unknown spelling
        parts = quotients.quotient(node)
        is_unclear = bool(parts and producer(origin(parts[0]), "Exp") and low >= 0 and varied[1:])
    return Bounds(Holds.UNCLEAR if is_unclear else Holds.SCORES, low, high)


def _as_factor(x: Tensor, node: Node) -> Bounds | None:
    """An input of the model that multiplies what was not computed from it is taken for a mask."""
    source = origin(x)
    if node.operator != "Mul" or source.node or source.data is not None:
        return None
    other = node.input(1 if x is node.input(0) else 0)
    if other.node is None or any(source in maker.operands for maker in topological([other])):
        return None
    return Bounds(Holds.FACTORS, *_POSITIVE) if bounds(other).of_probabilities else None


def _of_share(node: Node, found: dict[Tensor, Bounds]) -> Interval | None:
    """A part of a sum, divided by that sum."""
    if quotients.log_normalized(node):
        return _RANGES["LogSoftmax"]
    parts = quotients.odds(node) or (quotients.normalized(node) or ())[:1]
    return _UNIT if parts and all(x in found and found[x].low >= 0 for x in parts) else None


def _interval(node: Node, given: list[Interval]) -> Interval | None:
    """None for an operator of which nothing is known."""
    (low, high), operator = given[0], node.operator
    if operator == "Pad":
        given = [*given, (0.0, 0.0)]
    lows, highs = zip(*given, strict=True)
    if operator in _BETWEEN or node.definition or _quantized(node) is not None:
        return min(lows), max(highs)
    if operator in _INCREASING:
        return _INCREASING[operator](low), _INCREASING[operator](high)
    match operator:
        case "Add" | "Sum":
            return sum(lows), sum(highs)
        case "Sub":
            return low - highs[1], high - lows[1]
        case "Neg":
            return -high, -low
        case "Abs":
            return max(low, 0), max(-low, high)
        case "Mul" if node.inputs[0] is node.inputs[1]:
            return 0, max(low * low, high * high)
        case "Mul":
            return _product(*given)
        case "Div":
            return _product(given[0], _inverse(*given[1]))
        case "Reciprocal":
            return _inverse(low, high)
        case "Pow" if (power := quotients.number(node.input(1))) is not None:
            ends = sorted(np.power([abs(low), abs(high)], power))
            return (ends[0], ends[1]) if low >= 0 else _POSITIVE if power % 2 == 0 else _ANY
        case "Max" | "Min":
            choose = max if operator == "Max" else min
            return choose(lows), choose(highs)
        case "Clip":
            if len(node.inputs) > 1 and node.inputs[1] is not None:
                low, high = max(low, lows[1]), max(high, highs[1])
            return (min(low, lows[-1]), min(high, highs[-1])) if node.inputs[2:] else (low, high)
        case "ReduceSum":
            return _product(given[0], _terms(node))
        case "ReduceProd" if low >= 0 and high <= 1:
            return _UNIT
    return _RANGES.get(operator)


def _product(a: Interval, b: Interval) -> Interval:
    ends = [x * y for x in a for y in b if not math.isnan(x * y)]
    return (min(ends), max(ends)) if ends else _ANY


def _inverse(low: float, high: float) -> Interval:
    if low < 0 <= high or high == 0:
        return _ANY
    return 1 / high, 1 / low if low else math.inf


def _terms(total: Node) -> Interval:
    x, y = total.input(), total.outputs[0]
    if x.has_rank and y.has_rank:
        count = dims.quotient(dims.product(x.shape), dims.product(y.shape))
        if isinstance(count, int):
            return count, count
    return 1, math.inf
