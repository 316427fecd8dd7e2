"""Taking an attention's masks apart, so that a kernel need not be given one as large as the scores.

Exporters join causal, window and padding masks into one dense tensor. Here that becomes a band
around the diagonal, which takes no memory, and terms that keep only the axes along which they vary.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, constant, op
from gradient_builders.core.node import producer
from gradient_builders.core.properties import stored_number
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.rules.attention import Attention

_HIDING = -10_000  # the mildest penalty that models use for a key that must not be seen
_QUERIES, _KEYS = -2, -1


@dataclass
class Masks:
    """Query i sees the keys from i - `behind` to i + `ahead` for which all of `allowed` hold.

    Its scores get the sum of `biases`. Tensors broadcast to [batch, heads, queries, keys].
    """

    behind: int | None = None
    ahead: int | None = None
    allowed: list[Tensor] = field(default_factory=list)
    biases: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, attention: Attention) -> Self | None:
        """None if scores are replaced by a number that does not hide them."""
        masks, conditions = cls(), []
        if attention.allowed is not None:
            if not _hides(attention.fill):
                return None
            conditions.append(attention.allowed)
        for term in () if attention.bias is None else _terms(attention.bias):
            (conditions if term.dtype == DataType.BOOL else masks.biases).append(term)
        bands = {x: _band(x) for condition in conditions for x in _conjuncts(condition)}
        for x, band in bands.items():
            if band is None or not masks._narrow_to(band, attention):
                masks.allowed.append(x)
        return masks

    def bias(self, hidden: float) -> Tensor | None:
        """All but the band as one tensor, in which nothing is below `hidden`."""
        if not self.allowed and not self.biases:
            return None
        total = sum(self.biases[1:], self.biases[0]) if self.biases else constant(0.0)
        total = op.Max(total, hidden) if self.biases else total
        for allowed in self.allowed:
            total = op.Where(allowed, total, hidden)
        return total.unsqueeze(range(4 - total.rank))

    def _narrow_to(self, band: "_Band", attention: Attention) -> bool:
        """Only if every query still sees a key in it."""
        is_square = attention.q.shape[1] == attention.k.shape[1]
        if min(band) < 0 or (band.behind < math.inf and not is_square):
            return False
        for name, limit in band._asdict().items():
            if limit < math.inf and ((old := getattr(self, name)) is None or limit < old):
                setattr(self, name, int(limit))
        return True


def _inputs(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x is not None]


def _hides(x: Tensor | None) -> bool:
    return x is not None and (number := _number(x)) is not None and number <= _HIDING


def _number(x: Tensor) -> float | None:
    """The one number that fills `x`."""
    if node := producer(x, "Expand", *traits.VIEW):
        return _number(node.input())
    if node := producer(x, "ConstantOfShape"):
        return 0.0 if node.attr("value") is None else float(node.attr("value").numpy().item())
    return stored_number(x)


def _terms(bias: Tensor) -> Iterator[Tensor]:
    """Tensors whose sum is `bias`. A boolean one hides where it is false."""
    bias = _unexpanded(bias)
    node = producer(bias, "Add", "Sub", "Cast", "Where", "Trilu", "Slice", "Unsqueeze")
    if _number(bias) == 0:
        return
    if bias.data is not None and (((stored := bias.data.numpy()) == 0) | (stored <= _HIDING)).all():
        yield constant(stored == 0)
    elif node is None:
        yield bias
    elif node.op_type == "Add":
        for x in _inputs(node):
            yield from _terms(x)
    elif node.op_type == "Cast":
        parts = _terms(node.input()) if node.input().is_float else [bias]
        yield from (x if x.dtype == DataType.BOOL else x.cast(bias.dtype) for x in parts)
    elif node.op_type == "Sub":
        yield from (*_terms(node.input()), -node.input(1))
    elif node.op_type == "Where" and any(map(_hides, node.inputs[1:])):
        condition, chosen, other = _inputs(node)
        yield condition if _hides(other) else ~condition
        yield from _terms(chosen if _hides(other) else other)
    elif node.op_type == "Trilu" and _hides(node.input()):
        ones = op.Expand(constant(1.0), op.Shape(node.input()))
        yield ~with_inputs(node, [ones, *node.inputs[1:]])[0].cast(DataType.BOOL)
    elif view := _view(node):
        yield from map(view, _terms(node.input()))
    else:
        yield bias


def _conjuncts(x: Tensor, is_negated: bool = False) -> Iterator[Tensor]:
    """Booleans that all hold where `x` does, or where it does not."""
    x = _unexpanded(x)
    node = producer(x, "And", "Or", "Not", "Slice", "Unsqueeze")
    if node and node.op_type == "Not":
        yield from _conjuncts(node.input(), not is_negated)
    elif node and node.op_type == ("Or" if is_negated else "And"):
        for operand in _inputs(node):
            yield from _conjuncts(operand, is_negated)
    elif node and (view := _view(node)):
        yield from map(view, _conjuncts(node.input(), is_negated))
    else:
        yield ~x if is_negated else x


def _view(node: Node) -> Callable[[Tensor], Tensor] | None:
    """For a node that adds axes or cuts off ends: the same, done to a part of its input."""
    if node.op_type not in ("Slice", "Unsqueeze") or not node.input().has_rank:
        return None
    if node.op_type == "Slice" and not _is_crop(node):
        return None
    rank = node.input().rank
    return lambda x: with_inputs(node, [x.unsqueeze(range(rank - x.rank)), *node.inputs[1:]])[0]


def _is_crop(node: Node) -> bool:
    """Whether a Slice leaves each element where it was, however long the axes are."""
    starts, ends, steps = node.input(1).value, node.input(2).spec.value, node.optional(4)
    if starts is None or starts.any() or ends is None:
        return False
    are_sizes = all(n is not None and not (isinstance(n, int) and n < 1) for n in ends.tolist())
    return are_sizes and (steps is None or (steps.value is not None and (steps.value == 1).all()))


def _unexpanded(x: Tensor) -> Tensor:
    """A tensor that broadcasts to `x`, without the copies that Expand made on the way."""

    @cache
    def visit(x: Tensor) -> Tensor:
        if (node := x.node) is None or not all(t.has_rank for t in (*_inputs(node), x)):
            return x
        if node.operator in ("Expand", "Identity"):
            return visit(node.input())
        if node.operator not in traits.ELEMENTWISE or node.operator in traits.RANDOM:
            return x
        inputs = tuple(None if t is None else visit(t) for t in node.inputs)
        is_same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
        return x if is_same else with_inputs(node, inputs)[node.outputs.index(x)]

    return visit(x)


class _Band(NamedTuple):
    behind: float = math.inf
    ahead: float = math.inf


class _Index(NamedTuple):
    """`offset`, plus each axis's position times its step. Axes count from the end."""

    steps: dict[int, int]
    offset: int

    def plus(self, other: "_Index", sign: int) -> "_Index":
        axes = {*self.steps, *other.steps}
        steps = {a: self.steps.get(a, 0) + sign * other.steps.get(a, 0) for a in axes}
        return _Index({a: n for a, n in steps.items() if n}, self.offset + sign * other.offset)

    def negated(self) -> "_Index":
        """An index that is negative just where this one is not."""
        return _Index({}, -1).plus(self, -1)


_ZERO = _Index({}, 0)


def _band(x: Tensor) -> _Band | None:
    """The band in which a boolean holds, if that is all there is to it."""
    if (stored := x.value if x.data is None else x.data.numpy()) is not None:
        return _stored_band(stored)
    if (node := producer(x, "Slice", "Unsqueeze")) and node.input().has_rank:
        adds_leading_axes = node.input().shape[-2:] == x.shape[-2:]
        if _is_crop(node) if node.op_type == "Slice" else adds_leading_axes:
            return _band(node.input())
    margin = _margin(x)
    if margin is None:
        return None
    if margin.steps == {_QUERIES: 1, _KEYS: -1}:
        return _Band(ahead=margin.offset)
    if margin.steps == {_QUERIES: -1, _KEYS: 1}:
        return _Band(behind=margin.offset)
    return _Band() if min([margin.offset, *margin.steps.values()]) >= 0 else None


def _stored_band(mask: np.ndarray) -> _Band | None:
    if mask.all():
        return _Band()
    if mask.ndim < 2 or 1 in mask.shape[-2:] or not mask.any():
        return None
    queries, keys = mask.shape[-2:]
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    seen = ahead[mask.reshape(-1, queries, keys)[0]]
    if not seen.size or (mask != ((ahead >= seen.min()) & (ahead <= seen.max()))).any():
        return None
    limits = (-seen.min(), queries - 1), (seen.max(), keys - 1)
    return _Band(*(int(limit) if limit < most else math.inf for limit, most in limits))


def _margin(x: Tensor) -> _Index | None:
    """An index that is not negative just where the boolean `x` holds."""
    node = x.node
    if node is None or not x.has_rank:
        return None
    match node.operator:
        case "Not":
            inner = _margin(node.input())
            return inner and inner.negated()
        case "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual":
            a, b = map(_index, _inputs(node)[:: -1 if node.op_type.startswith("Less") else 1])
            gap = _Index({}, 0 if node.op_type.endswith("Equal") else 1)
            return a and b and a.plus(b, -1).plus(gap, -1)
        case "Cast" if node.input().dtype == DataType.BOOL or producer(node.input(), "Trilu"):
            return _margin(node.input())
        case "Equal" if _number(node.input(1)) == 0 and producer(node.input(), "Trilu"):
            inner = _margin(node.input())
            return inner and inner.negated()
        case "Trilu" if (_number(node.input()) or 0) != 0 and 1 not in x.shape[-2:]:
            k = _ZERO if (given := node.optional(1)) is None else _index(given)
            ahead = k and _Index({_QUERIES: -1, _KEYS: 1}, 0).plus(k, -1)
            return ahead and (ahead if node.attr("upper") else _ZERO.plus(ahead, -1))
    return _moved(node, _margin)


def _index(x: Tensor) -> _Index | None:
    """An integer tensor that follows from its elements' positions."""
    if x.dtype not in (DataType.INT32, DataType.INT64) or not x.has_rank:
        return None
    if (stored := x.value) is not None:
        return _stored_index(stored)
    if (node := x.node) is None:
        return None
    match node.operator:
        case "Range" if x.shape != (1,):
            start, step = (_index(node.input(i)) for i in (0, 2))
            return start and step and _Index({-1: step.offset}, start.offset)
        case "Add" | "Sub":
            a, b = map(_index, _inputs(node))
            return a and b and a.plus(b, 1 if node.op_type == "Add" else -1)
        case "Cast":
            return _index(node.input())
    return _moved(node, _index)


def _stored_index(stored: np.ndarray) -> _Index | None:
    if not stored.size:
        return None
    first, axes = int(stored.flat[0]), [a for a in range(-stored.ndim, 0) if stored.shape[a] > 1]
    steps = {axis: int(stored.take(1, axis).flat[0]) - first for axis in axes}
    is_even = all((np.diff(stored, axis=axis) == step).all() for axis, step in steps.items())
    return _Index(steps, first).plus(_ZERO, 1) if is_even else None


def _moved(node: Node, read: Callable[[Tensor], _Index | None]) -> _Index | None:
    """What `read` finds in the input of a node that only adds, drops or crops axes."""
    is_crop = node.operator == "Slice" and _is_crop(node)
    if not (is_crop or node.operator in (*traits.VIEW, "Expand")):
        return None
    x, y = node.input(), node.outputs[0]
    index = read(x) if x.has_rank else None
    if index is None or is_crop or node.operator == "Expand":
        return index
    old, new = ([a for a in range(-t.rank, 0) if t.shape[a] != 1] for t in (x, y))
    if len(old) != len(new) or (
        len(old) > 1 and [x.shape[a] for a in old] != [y.shape[a] for a in new]
    ):
        return None
    places = dict(zip(old, new, strict=True))
    return _Index({places[a]: n for a, n in index.steps.items() if a in places}, index.offset)
