"""The logits of a model that gives probabilities, whose logarithm would underflow."""

import logging
import math
from collections.abc import Callable
from functools import partial

from gradient_builders import traits
from gradient_builders.core import DataType, Node, Tensor, cond, op, replay
from gradient_builders.core.node import Body, producer
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import softplus, widened
from ortgrad.graph import quotients
from ortgrad.graph.axes import layer_axis, softmax_axis
from ortgrad.graph.lookups import origin
from ortgrad.graph.probabilities import Holds, bounds

Link = Callable[[Tensor], Tensor]  # `_log` or `_logit`. Both increase

# Each element of the result is one of the float operands', and an increasing map keeps which.
_CHOOSING = traits.MOVEMENT | {"Concat", "Where", "ReduceMax", "ReduceMin"}
_NOTHING = -1e30  # log 0, but finite, so that no gradient is NaN


def class_logits(y: Tensor, axis: int, from_logits: bool | None = None) -> Tensor:
    """Scores whose softmax along `axis` is `y`, if that holds probabilities, and otherwise `y`."""
    if not holds_probabilities(y, from_logits):
        return widened(y)
    last = origin(y, traits.COPY).node
    if last and last.operator == "Softmax" and last.attr("axis") % y.rank == axis:
        return widened(last.input())
    if last and last.operator == "Sigmoid" and _is_mirrored(scores := last.input()):
        # The same probabilities, with gradients that keep the rows opposite and so their sum at 1.
        return widened((scores - op.Gather(scores, [1, 0], axis=1)) / 4)
    if last and (share := quotients.normalized(last)) and share[1] == [axis]:
        return _log(share[0])
    return _log(y)


def binary_logits(y: Tensor, from_logits: bool | None = None) -> Tensor:
    """Scores whose sigmoid is `y`, if that holds probabilities, and otherwise `y`."""
    if from_logits is None:
        found = bounds(y)
        if (found.of_probabilities or found.are_logarithms) and softmax_axis(y) is not None:
            raise OrtgradError(
                f"{y.label} holds one probability for each class, not independent scores. "
                "Use cross_entropy, or name the tensor of scores with output."
            )
        if found.are_logarithms:
            raise OrtgradError(
                f"{y.label} is never positive, as the logarithm of a probability is, so its "
                "sigmoid could not pass 0.5. Name the logits with output (--output-name)."
            )
    return _logit(y) if holds_probabilities(y, from_logits) else widened(y)


def holds_probabilities(y: Tensor, from_logits: bool | None = None) -> bool:
    if from_logits is not None:
        return not from_logits
    holds = bounds(y).holds
    if holds is Holds.UNCLEAR:
        raise OrtgradError(
            f"{y.label} is made from probabilities, but need not lie between 0 and 1, so it is "
            "unclear whether it holds logits. Name the logits with output (--output-name), or give "
            "the loss from_logits=True, or False for probabilities."
        )
    if holds is Holds.PROBABILITIES:
        message = "%s holds probabilities, so the loss is taken from their logits."
        logging.getLogger("ortgrad").info(message, y.label)
    return holds is Holds.PROBABILITIES


def class_axis(y: Tensor, *, is_checked: bool = True) -> int:
    """`is_checked` says that the target lacks this axis, so that its shape tests the choice."""
    found = bounds(y)
    if (found.of_probabilities or found.are_logarithms) and (axis := softmax_axis(y)) is not None:
        return axis
    if y.rank < 3:
        return -1
    first, *between, last = y.shape[1:]
    if isinstance(first, int) != isinstance(last, int):
        return 1 if isinstance(first, int) else -1
    if (axis := layer_axis(y)) is not None:
        return axis
    if between and (first == between[0] != last or first != between[-1] == last):  # square images
        return -1 if first == between[0] != last else 1
    if is_checked and len({first, *between, last}) > 1:
        return 1 if between else -1
    raise OrtgradError(
        f"The classes of {y.label}, {y.spec}, could lie along axis 1 or the last. Give the loss "
        "its axis, as in ortgrad.losses.CrossEntropy(axis=1)."
    )


def label_axis(y: Tensor) -> int | None:
    """Along which independent scores differ in their label. None, if all have the same one."""
    if y.rank < 2:
        return None
    first, last = y.shape[1], y.shape[-1]
    if 1 in (first, last):
        return 1 if first == 1 else y.rank - 1
    if y.rank == 3 and isinstance(first, int) == isinstance(last, int):
        return layer_axis(y)  # or else an image that has lost its one channel
    return class_axis(y, is_checked=False) % y.rank


def _log(p: Tensor) -> Tensor:
    return _mapped(p, _log, _log_of, _safe_log)


def _logit(p: Tensor) -> Tensor:
    return _mapped(p, _logit, _logit_of, lambda p: _safe_log(p) - _safe_log(1 - p))


def _mapped(p: Tensor, link: Link, exact: Callable[[Node], Tensor | None], direct: Link) -> Tensor:
    """`link(p)`, from as near the logits as the graph allows."""
    node, y = p.node, None
    if node is None:
        pass
    elif (same := _unchanged(node)) is not None:
        y = link(same)
    elif node.operator == "If":
        branches = (node.attr(name) for name in ("then_branch", "else_branch"))
        place = node.outputs.index(p)
        (y,) = cond(node.input(), *(partial(_in_branch, b, place, link) for b in branches))
    elif node.operator in _CHOOSING:
        inputs = [link(x) if x is not None and x.is_float else x for x in node.inputs]
        y = with_inputs(node, inputs)[node.outputs.index(p)]
    else:
        y = exact(node)
    dtype = DataType.DOUBLE if p.dtype == DataType.DOUBLE else DataType.FLOAT
    return (direct(p) if y is None else y).cast(dtype).assume(p.spec.shape)


def _in_branch(body: Body, place: int, link: Link) -> list[Tensor]:
    return [link(replay(body, [])[place])]


def _unchanged(node: Node) -> Tensor | None:
    """The operand that a node hands on as it is."""
    if node.operator in traits.COPY and node.input().is_float:
        return node.input()
    if node.operator == "Mul":
        for x, other in (node.inputs, node.inputs[::-1]):
            assert x is not None and other is not None
            if quotients.number(other) == 1 and x.same_shape(node.outputs[0]):
                return x
    if node.operator == "Clip" and bounds(node.input()) == bounds(node.outputs[0]):
        return node.input() if bounds(node.input()).holds is Holds.PROBABILITIES else None
    return None


def _log_of(node: Node) -> Tensor | None:
    match node.operator:
        case "Exp":
            return widened(node.input())
        case "Softmax":
            return op.LogSoftmax(widened(node.input()), axis=node.attr("axis"))
        case "ReduceMean":
            return _log_of_mean(node, _log(node.input()))
    if (share := quotients.normalized(node)) and len(share[1]) == 1:
        return op.LogSoftmax(_log(share[0]), axis=share[1][0])
    return None if (z := _logit_of(node)) is None else -softplus(-z)


def _logit_of(node: Node) -> Tensor | None:
    y = node.outputs[0]
    match node.operator:
        case "Sigmoid":
            return widened(node.input())
        case "Softmax":
            return _against_the_rest(_log(y), node.attr("axis"))
        case "Sub" if quotients.number(node.input()) == 1 and node.input(1).same_shape(y):
            return -_logit(node.input(1))
        case "ReduceMean":
            z = _logit(node.input())
            return _log_of_mean(node, -softplus(-z)) - _log_of_mean(node, -softplus(z))
    if (share := quotients.normalized(node)) and len(share[1]) == 1:
        return _against_the_rest(_log(y), share[1][0])
    return _log(parts[0]) - _log(parts[1]) if (parts := quotients.odds(node)) else None


def _log_of_mean(mean: Node, log_p: Tensor) -> Tensor:
    total = op.ReduceLogSumExp(log_p, *mean.inputs[1:], **mean.attrs)
    return total - op.Log(op.Size(log_p).cast(total.dtype) / op.Size(total).cast(total.dtype))


def _against_the_rest(log_p: Tensor, axis: int) -> Tensor:
    """Each class's logit. For the likeliest, `1 - p` would cancel, so the others are summed."""
    is_most = log_p > math.log(0.6)
    others = op.ReduceLogSumExp(op.Where(is_most, _NOTHING, log_p), [axis])
    return log_p - op.Where(is_most, others, op.Log(1 - op.Exp(op.Where(is_most, -1, log_p))))


def _safe_log(p: Tensor) -> Tensor:
    """The logarithm, clamped where its gradient would overflow the type of `p`."""
    return op.Log(widened(p).clip(2**-14 if p.dtype == DataType.FLOAT16 else 1e-30))


def _is_mirrored(scores: Tensor) -> bool:
    """Whether these are `-z` and `z`, as scikit-learn's binary classifiers are exported."""
    linear = producer(origin(scores, traits.COPY), "Gemm")
    if linear is None or not linear.attr("transB"):
        return False
    stored = [linear.input(i).data for i in range(1, len(linear.inputs))]
    pairs = [x.numpy() for x in stored if x is not None and tuple(x.shape.numpy())[:1] == (2,)]
    return len(pairs) == len(stored) and all((first == -second).all() for first, second in pairs)
