"""Giving a target the shape that a loss needs, without moving any of its elements."""

from collections.abc import Sequence

from gradient_builders.core import Size, Tensor, dims, emitting, op
from gradient_builders.errors import OrtgradError

_MOST_AXES = 8


def fitted(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """`x` with axes of size 1 added or dropped. Any other difference fails, now or in the run."""
    with emitting(name=_purpose(x)):
        shaped = x.reshape(sizes)
        if not x.has_rank:
            return _checked_in_the_run(x, shaped)
        own, wanted = x.shape, shaped.shape
        if len(own) != len(wanted) or dims.differ(own, wanted):
            own, wanted = (tuple(n for n in shape if n != 1) for shape in (own, wanted))
            if dims.differ(own, wanted):
                raise OrtgradError(
                    f"{x.label} is {x.spec}, but the loss needs {shaped.spec}. Give it that shape."
                )
            kept = [size for size, n in zip(sizes, shaped.shape, strict=True) if n != 1]
            return x.squeeze().checked(kept).reshape(sizes)
        return x.checked(sizes)


def fitted_like(x: Tensor, other: Tensor) -> Tensor:
    if other.has_rank:
        return fitted(x, other.sizes)
    with emitting(name=_purpose(x)):
        return _checked_in_the_run(x, x.reshape_like(other))


def _purpose(x: Tensor) -> str:
    """The runtime's error names the node."""
    return f"loss/{x.name or 'target'} must have the shape that the output implies"


def _checked_in_the_run(x: Tensor, shaped: Tensor) -> Tensor:
    """Where a rank is unknown."""
    fits = _long_axes(x).equal(_long_axes(shaped)).all()
    return x.reshape(op.Where(fits, op.Shape(shaped), -2)).assume(shaped.spec.shape)  # -2 fails


def _long_axes(x: Tensor) -> Tensor:
    sizes = op.Shape(x)
    return op.Concat(op.Compress(sizes, ~sizes.equal(1)), [1] * _MOST_AXES, axis=0)[:_MOST_AXES]
