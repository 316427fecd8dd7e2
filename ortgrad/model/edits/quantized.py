"""Quantization-aware training of a QDQ file, whose weights are integers.

Each such weight is trained as a float copy, which every step rounds again. A scale is trained as
the logarithm of a factor on the stored one, so that it stays positive, moves in proportion to its
size, and decays towards its calibrated value. The gradients are those of learned step size
quantization (Esser et al., 2020).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from gradient_builders.core import Array, DataType, Node, Rewriter, Tensor, emitting, op, weight
from gradient_builders.errors import OrtgradError
from gradient_builders.patterns.quantization import straight_through
from ortgrad.graph.graph import Graph
from ortgrad.graph.names import Namer
from ortgrad.graph.traversal import all_nodes
from ortgrad.model import surgery
from ortgrad.model.parameters import value_of
from ortgrad.model.weights import stored

_PAIR = "QuantizeLinear", "DequantizeLinear"
_FIXED_RANGE = "Softmax", "Sigmoid", "Tanh"  # accelerators insist on their outputs' scales
_LARGEST_BIAS = float(2**31 - 2**7)  # the last float32 that is an int32

_Numbers = TypeVar("_Numbers", Array, Tensor)


@dataclass(frozen=True)
class _Rounded:
    """An integer weight, by the names of the tensors.

    Attributes:
        zero: Its zero point, which is not trained.
        levels: The least and the greatest integer that it may take.
    """

    name: str
    copy: str
    scale: str
    zero: Array
    axis: int
    block: int
    shape: tuple[int, ...]
    levels: tuple[float, float]

    def spread(self, p: _Numbers, take: Callable[..., _Numbers]) -> _Numbers:
        """A scale or a zero point, to broadcast over the weight."""
        if tuple(p.shape) in ((), (1,)):
            return p.reshape([])
        if self.block:
            return take(p, np.arange(self.shape[self.axis]) // self.block, axis=self.axis)
        return p.reshape([-1, *[1] * (len(self.shape[self.axis :]) - 1)])


@dataclass(frozen=True)
class Quantization:
    """What is trained in place of a file's integers and scales.

    Attributes:
        factors: For each scale that moves, the parameters whose sum is the logarithm of its factor.
    """

    weights: Sequence[_Rounded]
    factors: Mapping[str, Sequence[str]]

    @property
    def parameters(self) -> list[str]:
        logarithms = dict.fromkeys(name for names in self.factors.values() for name in names)
        return [*(w.copy for w in self.weights), *logarithms]

    def for_file(self, graph: Graph, trained: Mapping[str, Array]) -> dict[str, Array]:
        """`trained`, with integers and scales in the place of what stood for them."""

        def value(name: str) -> Array:
            return trained[name] if name in trained else stored(graph, name)

        own = set(self.parameters)
        arrays = {name: array for name, array in trained.items() if name not in own}
        for name, logarithms in self.factors.items():
            factor = np.exp(sum(map(value, logarithms)))
            arrays[name] = (value(name) * factor).astype(stored(graph, name).dtype)
        for w in self.weights:
            scale = arrays[w.scale] if w.scale in arrays else value(w.scale)
            steps = np.rint(value(w.copy) / w.spread(scale, np.take))
            arrays[w.name] = (steps + w.spread(w.zero, np.take)).clip(*w.levels).astype(np.int32)
        return arrays


def with_float_copies(graph: Graph) -> tuple[Graph, Quantization]:
    """The graph with fake-quantized float weights. The file's integers stay in it, frozen."""
    names = {value_of(origin): name for name, origin in graph.origins.items()}
    pairs = [n for n in all_nodes(graph.source_model) if _is(n, *_PAIR) and n.inputs[1] in names]
    unique = Namer([*graph.inputs, *graph.weights])
    readers = {n.inputs[0]: n for n in pairs if n.inputs[0] in names and _is_weight(n)}
    weights = [_rounded(node, names, unique) for node in readers.values()]
    if not pairs:
        raise OrtgradError(
            "qat trains a file with QuantizeLinear and DequantizeLinear nodes, and this one has "
            "none. Quantize it in the QDQ format, or train it with LoRA."
        )
    plan = Quantization(weights, _factors(pairs, names, unique))

    new: dict[str, Tensor] = {}
    for name, (logarithm, *others) in plan.factors.items():
        if not others and logarithm not in new:
            zeros = np.zeros(stored(graph, name).shape, np.float32)
            new[logarithm] = weight(logarithm, ir.Tensor(zeros))
    for w in weights:
        centred = stored(graph, w.name).astype(np.float32) - w.spread(w.zero, np.take)
        floats = centred * w.spread(stored(graph, w.scale), np.take)
        new[w.copy] = weight(w.copy, ir.Tensor(np.asarray(floats)))
    rewritten = graph.rewritten(_rounding(graph, plan, new))
    return replace(rewritten, tensors={**rewritten.tensors, **graph.weights, **new}), plan


def _rounding(graph: Graph, plan: Quantization, new: Mapping[str, Tensor]) -> Rewriter:
    scales = {}
    for name, logarithms in plan.factors.items():
        scale, (first, *others) = graph.tensors[name], (new[n] for n in logarithms)
        with emitting(name=name):
            moved = scale.cast(DataType.FLOAT) * op.Exp(sum(others, first))
            scales[scale] = moved.cast(scale.dtype).reshape(scale.sizes)
    by_integers = {graph.tensors[w.name]: w for w in plan.weights}

    def visit(node: Node, _original: Node) -> list[Tensor] | None:
        if node.op_type != "DequantizeLinear" or (w := by_integers.get(node.input())) is None:
            return None
        with emitting(name=node.name):
            scale = w.spread(node.input(1).cast(DataType.FLOAT), op.Gather)
            return [_fake_quantized(w, new[w.copy], scale).cast(node.outputs[0].dtype)]

    return Rewriter(scales, visit, exact=True)


def _fake_quantized(w: _Rounded, copy: Tensor, scale: Tensor) -> Tensor:
    low, high = (np.asarray(end - w.spread(w.zero, np.take), np.float32) for end in w.levels)
    steps = copy / scale
    rounded = op.Round(steps)
    inside = op.Where((rounded >= low) & (rounded <= high), steps, 0)
    return straight_through(op.Min(op.Max(rounded, low), high), inside) * scale


def _is(node: ir.Node | None, *op_types: str) -> bool:
    """Below opset 21, ONNX Runtime's quantizer writes 4 and 16 bits in its own domain."""
    domains = "", "ai.onnx", "com.microsoft"
    return node is not None and node.op_type in op_types and node.domain in domains


def _is_weight(node: ir.Node) -> bool:
    """Whether `node` dequantizes stored integers, which nothing reads in any other way."""
    q, _, zero = [*node.inputs, None][:3]
    data = surgery.stored(q)
    if q is None or data is None or not data.dtype.is_integer() or data.size < 2:
        return False
    return (zero is None or surgery.stored(zero) is not None) and all(
        _is(other, "DequantizeLinear")
        and other.inputs == node.inputs
        and _axis_and_block(other) == _axis_and_block(node)
        for other in q.consumers()
    )


def _axis_and_block(node: ir.Node) -> tuple[int, int]:
    return node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)


def _array(node: ir.Node, position: int) -> Array:
    data = surgery.stored(node.inputs[position]) if position < len(node.inputs) else None
    return np.zeros((), np.float32) if data is None else data.numpy()


def _rounded(node: ir.Node, names: Mapping[Any, str], unique: Namer) -> _Rounded:
    """A weight keeps to the integers that it has, which may be 7 bits or 4 in a byte on purpose."""
    name, q = names[node.inputs[0]], _array(node, 0)
    dtype, wide = DataType.from_numpy(q.dtype), q.astype(np.int32)
    levels = float(wide.min()), float(wide.max())
    if dtype == DataType.INT32:
        levels = -_LARGEST_BIAS, _LARGEST_BIAS
    elif levels[0] == levels[1]:
        levels = float(dtype.min), float(dtype.max)
    plain = name.removesuffix("_quantized")
    copy, scale = unique(f"{name}_float" if plain == name else plain), names[node.inputs[1]]
    zero = _array(node, 2).astype(np.float32)
    return _Rounded(name, copy, scale, zero, *_axis_and_block(node), q.shape, levels)


def _factors(
    pairs: Sequence[ir.Node], names: Mapping[Any, str], unique: Namer
) -> dict[str, list[str]]:
    """Scales move together wherever the file's integer arithmetic relies on how they relate."""
    fixed = {node.inputs[1] for node in pairs if not _may_move(node)}
    factors: dict[Any, list[str]] = {}
    biases = [node for node in pairs if _array(node, 0).dtype == np.int32]
    for node in (node for node in pairs if node not in biases):
        scale, maker = node.inputs[1], _maker(node, 0, "QuantizeLinear")
        if maker and np.array_equal(_array(maker, 1), _array(node, 1)):  # stored for each of a pair
            factors.setdefault(scale, factors.get(maker.inputs[1], []))
        elif scale not in factors:
            factors[scale] = [] if scale in fixed else [unique(f"{names[scale]}_log")]
    for node in biases:
        for layer in node.outputs[0].consumers():
            x, w = (_maker(layer, position, "DequantizeLinear") for position in (0, 1))
            if x and w and _is_product(_array(node, 1), _array(x, 1), _array(w, 1)):
                parts = (name for n in (x, w) for name in factors.get(n.inputs[1], ()))
                factors.setdefault(node.inputs[1], list(parts))
    return {names[scale]: logarithms for scale, logarithms in factors.items() if logarithms}


def _may_move(node: ir.Node) -> bool:
    scale = node.inputs[1]
    assert scale is not None
    is_own = all(_is(use.node, *_PAIR) and use.idx == 1 for use in scale.uses())
    return is_own and not _maker(node, 0, *_FIXED_RANGE)


def _maker(node: ir.Node, position: int, *op_types: str) -> ir.Node | None:
    x = node.inputs[position] if position < len(node.inputs) else None
    return x.producer() if x and _is(x.producer(), *op_types) else None


def _is_product(scale: Array, of_input: Array, of_weight: Array) -> bool:
    """An integer kernel adds the bias to its sums as it is, without reading the bias's scale."""
    if of_input.size != 1 or scale.size != of_weight.size:
        return False
    return np.allclose(scale.ravel(), of_input.item() * of_weight.ravel(), rtol=1e-3, atol=0)
