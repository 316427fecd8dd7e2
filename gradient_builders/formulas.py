"""Pieces of arithmetic that the rules and lowerings of several families share."""

from collections.abc import Callable, Iterable, Sequence

from gradient_builders.core import (
    DataType,
    Size,
    Tensor,
    arange,
    constant,
    dims,
    op,
    scalar,
    vector,
)

# Operators that hand an infinity on from a backward pass's division to the mask before it.
_PASSING = frozenset(
    "Add Sub Mul Neg Cast Identity Expand Reshape Flatten Squeeze Unsqueeze Transpose ReduceSum "
    "Where Concat Split Slice Pad Gather GatherElements ScatterElements CumSum".split()
)
_SEARCHED_NODES = 24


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
    gradients that come from a pole, as in sqrt(relu(x)).
    """
    return op.Where(keep, dy, 0) if _comes_from_pole(dy) else dy * keep.cast(dy.dtype)


def _comes_from_pole(dy: Tensor) -> bool:
    found = [dy]
    for index, tensor in enumerate(found):
        node = tensor.node
        if index == _SEARCHED_NODES:
            break
        if node is None or not node.internal:
            continue
        inputs = [x for x in node.inputs if x is not None and x.is_float]
        if node.op_type == "Pow" or (node.op_type == "Div" and not _is_count(inputs[-1])):
            return True
        if node.op_type in _PASSING or node.op_type == "Div":
            found += inputs
    return False


def _is_count(x: Tensor) -> bool:
    """Whether a divisor is a constant or an integer, as that of a mean is."""
    if x.node is None or x.value is not None:
        return x.data is not None or x.value is not None
    source = x.node.inputs[0] if x.node.op_type == "Cast" else None
    return source is not None and not source.is_float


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


def moments(x: Tensor, axes: Sequence[int], *, keepdims: bool = True) -> tuple[Tensor, Tensor]:
    """The mean and the variance, which is taken about the mean lest it cancel."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdims=keepdims)
    return mean if keepdims else mean.squeeze(axes), variance


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector with one entry for each channel of `x`, in a shape that broadcasts against it."""
    return values.unsqueeze(range(1, x.rank - 1))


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
