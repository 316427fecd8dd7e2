"""Which axes an operator leaves alone, for telling whether the rows of a batch stay apart.

A rule gives a label to each axis of a node's inputs and outputs, as an einsum equation does. Along
a label, each entry of an output is made from the same entry of the inputs, in the same way for all
entries. A label that no output has is summed over. Nothing is promised of an axis labelled None,
of an input that the rule leaves out, or of an operator that has no rule.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from gradient_builders import traits
from gradient_builders.core import Node, Tensor
from gradient_builders.core.einsum import spelled_out

Labels = Sequence[Hashable]
Equation = tuple[Sequence[Labels], Sequence[Labels]]  # for the inputs, and for the outputs
Rule = Callable[[Node], Equation | None]

_RULES: dict[str, Rule] = {}


def equation(node: Node) -> Equation | None:
    if not all(x is None or x.has_rank for x in (*node.inputs, *node.outputs)):
        return None
    return _RULES[node.operator](node) if node.operator in _RULES else None


def _rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _all_but(x: Tensor, axes: Iterable[int] = ()) -> list[int | None]:
    """Labels count from the last axis, so those of tensors that broadcast agree."""
    used = {axis % x.rank - x.rank for axis in axes if x.rank}
    return [None if axis in used else axis for axis in range(-x.rank, 0)]


def _alike(node: Node, labels: Labels, inputs: int = 1) -> Equation:
    return [labels] * inputs, [labels] * len(node.outputs)


def _integers(node: Node, position: int, default: Iterable[int] = ()) -> list[int] | None:
    """An input's contents, or None if they are not known."""
    if (x := node.optional(position)) is None:
        return list(default)
    return None if x.value is None else x.value.ravel().tolist()


@_rule(*traits.ELEMENTWISE, "Expand", "Dropout", "Bernoulli", "CastLike")
@_rule("RandomNormalLike", "RandomUniformLike")
def _elementwise(node: Node) -> Equation:
    inputs = node.inputs if node.operator in traits.ELEMENTWISE else node.inputs[:1]
    return [[] if x is None else _all_but(x) for x in inputs], [*map(_all_but, node.outputs)]


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantization(node: Node) -> Equation | None:
    is_per_tensor = node.input(1).shape in ((), (1,))
    labels = _all_but(node.input(), [] if is_per_tensor else [node.attr("axis")])
    return None if node.attr("block_size") else _alike(node, labels)


@_rule(*traits.ALONG_AXIS, "Split", "Concat", "GatherElements", "ScatterElements")
def _along_axis(node: Node) -> Equation:
    labels = _all_but(node.input(), [node.attr("axis")])
    if node.attr("keepdims") == 0:
        return [labels], [[label for label in labels if label is not None]]
    return _alike(node, labels, 1 if node.op_type in ("TopK", "Split") else len(node.inputs))


@_rule("LayerNormalization")
def _layer_norm(node: Node) -> Equation:
    x = node.input()
    labels = _all_but(x, range(node.attr("axis") % x.rank, x.rank))
    weights = [[] if w is None else labels[x.rank - w.rank :] for w in node.inputs[1:]]
    return [labels, *weights], [labels] * len(node.outputs)


@_rule("CumSum")
def _cumulative_sum(node: Node) -> Equation | None:
    axes = _integers(node, 1)
    return None if axes is None else _alike(node, _all_but(node.input(), axes))


@_rule(*traits.REDUCTION, "Squeeze")
def _reduction(node: Node) -> Equation | None:
    x = node.input()
    if (axes := _integers(node, 1)) is None or (node.op_type == "Squeeze" and not axes):
        return None
    kept = _all_but(x, axes or (() if node.attr("noop_with_empty_axes") else range(x.rank)))
    is_sum = node.op_type in ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1")
    result = kept if node.attr("keepdims") else [label for label in kept if label is not None]
    return [_all_but(x) if is_sum else kept], [result]


@_rule("Unsqueeze", "OneHot")
def _new_axes(node: Node) -> Equation | None:
    axes = [node.attr("axis")] if node.op_type == "OneHot" else _integers(node, 1)
    if axes is None:
        return None
    labels = _all_but(node.outputs[0], axes)
    return [[label for label in labels if label is not None]], [labels]


@_rule("SplitToSequence", "ConcatFromSequence")
def _sequence(node: Node) -> Equation:
    x, (y,) = node.input(), node.outputs
    labels = _all_but(x if x.rank >= y.rank else y, [node.attr("axis")])
    fewer = [label for label in labels if label is not None]
    return [fewer if x.rank < y.rank else labels], [fewer if y.rank < x.rank else labels]


@_rule("Transpose")
def _transpose(node: Node) -> Equation:
    axes = range(node.input().rank)
    return [axes], [node.attr("perm") or axes[::-1]]


@_rule("Slice", "Tile", "Resize", "CenterCropPad")
def _same_size(node: Node) -> Equation | None:
    """An open size keeps its name only if the axis is left alone. A fixed one may be reversed."""
    if (node.attr("coordinate_transformation_mode") or "").startswith("tf_"):
        return None
    pairs = enumerate(zip(node.input().shape, node.outputs[0].shape, strict=True))
    changed = [axis for axis, (old, new) in pairs if old != new or isinstance(old, int)]
    return _alike(node, _all_but(node.input(), changed))


@_rule("Pad")
def _pad(node: Node) -> Equation | None:
    x, pads = node.input(), node.input(1).spec.value
    if pads is None or (axes := _integers(node, 3, range(x.rank))) is None:
        return None
    pairs = zip(axes, pads.reshape(2, -1).T.tolist(), strict=True)
    return _alike(node, _all_but(x, [axis for axis, widths in pairs if widths != [0, 0]]))


@_rule("Trilu", "Det")
def _on_matrices(node: Node) -> Equation:
    labels = _all_but(node.input(), [-2, -1])
    return [labels], [labels[: node.outputs[0].rank]]


@_rule(*traits.PER_IMAGE, "GridSample")
def _per_image(node: Node) -> Equation | None:
    if node.attr("training_mode") or len(node.outputs) > 1:  # MaxPool's indices count all images
        return None
    images = node.inputs[: 2 if node.op_type == "GridSample" else 1]
    return [[0]] * len(images), [[0]]


@_rule("MatMul", "MatMulInteger")
def _matmul(node: Node) -> Equation:
    a, b = node.input(0), node.input(1)
    left, right = ["i"] * (a.rank > 1), ["k"] * (b.rank > 1)
    inputs = [[*_all_but(a)[:-2], *left, "j"], [*_all_but(b)[:-2], "j", *right]]
    return inputs, [[*range(-max(a.rank, b.rank), -2), *left, *right]]


@_rule("com.microsoft::MatMulNBits")
def _packed_matmul(node: Node) -> Equation:
    return _alike(node, _all_but(node.input(), [-1]))


@_rule("Gemm")
def _gemm(node: Node) -> Equation:
    a, b, c = "ji" if node.attr("transA") else "ij", "kj" if node.attr("transB") else "jk", "ik"
    bias = node.optional(2)
    return [a, b, "" if bias is None else c[2 - bias.rank :]], [c]


@_rule("Einsum")
def _einsum(node: Node) -> Equation:
    ranks = [x.rank for x in node.inputs if x is not None]
    terms, result = spelled_out(node.attr("equation"), ranks)
    return terms, [result]


@_rule("Gather", "com.microsoft::GatherBlockQuantized")
def _gather(node: Node) -> Equation:
    x, picked = node.input(), range(node.input(1).rank)
    axis = (node.attr("axis") or node.attr("gather_axis") or 0) % x.rank
    labels = _all_but(x, [axis])
    return [labels, picked], [[*labels[:axis], *picked, *labels[axis + 1 :]]]


@_rule("GatherND", "ScatterND")
def _by_tuples(node: Node) -> Equation | None:
    x, indices, batch = node.input(), node.input(1), node.attr("batch_dims") or 0
    if not isinstance(depth := indices.shape[-1], int):
        return None
    tuples, rest = range(indices.rank - 1), _all_but(x)[batch + depth :]
    data = [*tuples[:batch], *[None] * depth, *rest]
    if node.op_type == "GatherND":
        return [data, tuples], [[*tuples, *rest]]
    return [data, [], [*[None] * len(tuples), *rest]], [data]


@_rule("LSTM", "GRU", "RNN")
def _recurrent(node: Node) -> Equation:
    steps, state = ([0], [0]) if node.attr("layout") else ([None, None, 0], [None, 0])
    return [state, [], [], [], [0], state, state], [steps, state, state]


@_rule("ReverseSequence")
def _reverse_sequence(node: Node) -> Equation:
    labels = _all_but(node.input(), [node.attr("time_axis")])
    return [labels, [labels[node.attr("batch_axis")]]], [labels]
