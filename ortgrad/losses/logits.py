"""Getting behind a final Softmax or Sigmoid, whose logarithm would underflow."""

import logging
from collections.abc import Container

from gradient_builders import traits
from gradient_builders.core import Node, PatternContext, Rewriter, Tensor, op, topological
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from gradient_builders.patterns.logarithms import MOVES, log_of_probabilities

logger = logging.getLogger("ortgrad")


def class_logits(y: Tensor, axis: int) -> Tensor:
    """Scores whose softmax along `axis` is `y`, if that holds probabilities, and otherwise `y`."""
    last = _source(y, traits.COPY)
    if last and last.op_type == "Softmax" and last.attr("axis") % y.rank == axis:
        logits: Tensor | None = _operand(last)
    elif last and last.op_type == "Sigmoid" and _is_mirrored(scores := _operand(last)):
        # The same probabilities, with gradients that keep the rows opposite and so their sum at 1.
        logits = (scores - op.Gather(scores, [1, 0], axis=1)) / 4
    else:
        logits = _logarithm(_before_normalising(y))
    return widened(y) if logits is None else _announced(y, logits)


def softmax_axis(y: Tensor) -> int | None:
    last = _source(y, traits.COPY)
    return last.attr("axis") if last and last.op_type in ("Softmax", "LogSoftmax") else None


def class_axis(y: Tensor) -> int:
    if (axis := softmax_axis(y)) is not None:
        return axis
    if y.rank < 3:
        return -1
    first, last = y.shape[1], y.shape[-1]
    if isinstance(first, int) != isinstance(last, int):
        return 1 if isinstance(first, int) else -1
    is_square_image_first = y.shape[1] == y.shape[2] != last
    axis = -1 if y.rank == 3 or is_square_image_first else 1
    logger.info("The classes of %s, %s, are taken to lie along axis %d.", y.label, y.spec, axis)
    return axis


def label_axis(y: Tensor) -> int | None:
    """Along which independent scores differ in their label. None, if all have the same one."""
    if y.rank < 2:
        return None
    first, last = y.shape[1], y.shape[-1]
    if 1 in (first, last):
        return 1 if first == 1 else y.rank - 1
    is_image = y.rank == 3 and isinstance(first, int) == isinstance(last, int)
    return None if is_image else class_axis(y) % y.rank


def binary_logits(y: Tensor) -> Tensor:
    """Scores whose sigmoid is `y`, if that holds probabilities, and otherwise `y`."""
    last = _source(y, MOVES)
    if last and last.op_type == "Sigmoid":
        return _announced(y, Rewriter({last.outputs[0]: _operand(last)})([y])[0])
    if _logarithm(_before_normalising(y)) is not None:
        raise OrtgradError(
            f"{y.label} holds one probability for each class, not independent scores. "
            "Use cross_entropy, or name the tensor of scores with output."
        )
    return widened(y)


def _announced(y: Tensor, logits: Tensor) -> Tensor:
    logger.info("%s holds probabilities, so the loss is taken from the logits before it.", y.label)
    return widened(logits)


def _logarithm(y: Tensor) -> Tensor | None:
    """The logarithm of probabilities, computed from their logits."""
    return log_of_probabilities(PatternContext(y.node, lambda _: False), y) if y.node else None


def _is_mirrored(scores: Tensor) -> bool:
    """Whether these are `-z` and `z`, as scikit-learn's binary classifiers are exported."""
    linear = _source(scores, traits.COPY)
    if linear is None or linear.op_type != "Gemm" or not linear.attr("transB"):
        return False
    stored = [_operand(linear, i).data for i in range(1, len(linear.inputs))]
    pairs = [x.numpy() for x in stored if x is not None and tuple(x.shape.numpy())[:1] == (2,)]
    return len(pairs) == len(stored) and all((first == -second).all() for first, second in pairs)


def _before_normalising(y: Tensor) -> Tensor:
    """`p` if `y` is `p` divided by its sum, which makes no difference to a softmax of `log(p)`."""
    last = _source(y, traits.COPY)
    if last is None or last.op_type != "Div" or (maker := _operand(last).node) is None:
        return y
    steps = {node.op_type for node in topological([_operand(last, 1)], since=maker.serial)}
    return _operand(last) if steps - {"Abs", "Equal", "Where"} == {"ReduceSum"} else y


def _source(y: Tensor, through: Container[str]) -> Node | None:
    while y.node and not y.node.domain and y.node.op_type in through and _operand(y.node).is_float:
        y = _operand(y.node)
    return y.node if y.node and not y.node.domain else None


def _operand(node: Node, position: int = 0) -> Tensor:
    x = node.inputs[position]
    assert x is not None
    return x
