"""Pieces of arithmetic that the rules and lowerings of several families share."""

import math
from collections.abc import Callable, Iterable, Sequence

from gradient_builders.core import (
    DataType,
    Node,
    Size,
    Tensor,
    arange,
    composite,
    constant,
    dims,
    op,
    scalar,
    vector,
)
from gradient_builders.core.node import site
from gradient_builders.core.properties import Property, properties, stored_number


def widened(x: Tensor) -> Tensor:
    """`x` in at least single precision, where sums and squares do not overflow."""
    return x if x.dtype == DataType.DOUBLE else x.cast(DataType.FLOAT)


def count(x: Tensor, axes: Iterable[int], dtype: DataType) -> Tensor:
    """The number of elements along `axes`, as a scalar."""
    sizes = [x.size(axis) for axis in axes]
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return constant(dims.product(fixed), dtype)
    return scalar(op.ReduceProd(vector(sizes), keepdims=0), dtype)


def masked(dy: Tensor, keep: Tensor) -> Tensor:
    """`dy` where `keep` holds, and zero elsewhere.

    On the CPU a product is several times as fast as Where, but 0 × inf is NaN. So Where is kept for
    gradients that may come from a pole, which the reverse pass knows.
    """
    return op.Where(keep, dy, 0) if site().singular else dy * keep.cast(dy.dtype)


def has_flat_root(x: Tensor) -> bool:
    """Whether a root of `x` is given the slope 0 where `x` is 0, as PyTorch's norms are.

    That is so for sums, and for whatever cannot be negative: 0 is then a subgradient.
    """
    return bool(
        properties(x) & (Property.SUM | Property.NONNEGATIVE)
    ) and Property.NONZERO not in properties(x)


def singular_input(node: Node) -> Tensor | None:
    """The input of `node` that may take a value at which the gradient is infinite."""
    match node.operator:
        case "Asin" | "Acos" | "Acosh" | "Atanh" | "ReduceLogSum":
            return node.input()
        case "Pow" if (stored_number(node.input(1)) or 0) >= 1:
            return None
        case "Sqrt" | "Pow" if has_flat_root(node.input()):
            return None
        case "Sqrt" | "Pow" | "Log" | "Reciprocal" | "Div":
            x = node.input(1 if node.op_type == "Div" else 0)
            return None if Property.NONZERO in properties(x) else x
    return None


def softplus(x: Tensor) -> Tensor:
    if x.dtype != DataType.DOUBLE:
        return op.Softplus(x)
    # Softplus has no float64 kernel. The usual form with Relu and Abs has a wrong slope at zero.
    positive = x > 0
    return op.Where(positive, x, 0) + op.Log(1 + op.Exp(op.Where(positive, -x, x)))


def product_of_others(
    x: Tensor, total: Callable[[Tensor], Tensor], product: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each element, the product of the others in its group, with no division by zero.

    `total` and `product` give each element the sum and the product of its group.
    """
    is_zero = x.equal(0)
    nonzero, zero, flag = op.Where(is_zero, 1, x), op.Where(is_zero, x, 0), is_zero.cast(x.dtype)
    zeros, sums, squares = (total(t) - t for t in (flag, zero, zero * zero))
    # The product of the other zeros is 0, but its derivatives are not. Newton's identities say it
    # in sums. That of three or more is left out: it first shows in a derivative of order four.
    of_zeros = op.Where(zeros.equal(2), (sums * sums - squares) / 2, zeros.equal(0).cast(x.dtype))
    return product(nonzero) / nonzero * op.Where(zeros.equal(1), sums, of_zeros)


def batch_norm_affine(node: Node, dtype: DataType) -> tuple[Tensor, Tensor]:
    """The gain and the shift, for each channel, of a BatchNormalization in inference mode."""
    scale, bias, mean, variance = (node.input(i).cast(dtype) for i in range(1, 5))
    gain = scale / op.Sqrt(variance + node.attr("epsilon"))
    return gain, bias - mean * gain


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, which is taken about the mean lest it cancel."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).mean(axes, keepdims=True)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector with one entry for each channel of `x`, in a shape that broadcasts against it."""
    return values.unsqueeze(range(1, x.rank - 1))


def shared_among(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the group of `q`'s heads that reads it."""
    if x.shape[1] == q.shape[1]:
        return x
    batch, heads, length, size = x.sizes
    repeated = op.Expand(x.unsqueeze(2), [batch, heads, q.size(1) // heads, length, size])
    return repeated.reshape([batch, q.size(1), length, size])


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """The softmax of `scores + mask`, with zeros and not NaN where a whole row is -inf."""
    # The mask alone tells which rows are dead, and it is much smaller than the scores.
    alive = (mask > -math.inf).cast(mask.dtype).max(-1, keepdims=True)
    finite = op.Where(alive > 0, mask, 0)

    def definition(x: Tensor, alive: Tensor) -> list[Tensor]:
        return [op.Softmax(x, axis=-1) * alive]

    return composite("SafeSoftmax", definition, scores + finite, alive, axis=-1)[0]


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def eye(size: Size) -> Tensor:
    """The identity matrix, in booleans."""
    positions = arange(size)
    return positions.unsqueeze(1).equal(positions)


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size]) -> Tensor:
    """Add zeros to the last axes of `x`, or crop them where a pad is negative."""
    if all(n == 0 for n in (*before, *after)):
        return x
    leading = [0] * (x.rank - len(before))
    padded = op.Pad(x, [*leading, *before, *leading, *after])
    return padded.assume(x.shape[: len(leading)] + padded.shape[len(leading) :])


def unless_empty(x: Tensor | None) -> Tensor | None:
    """Exporters leave an input out by giving an empty one."""
    return None if x is None or x.spec.shape == (0,) else x
