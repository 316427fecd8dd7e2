"""Fourier transforms. The last axis holds a real part, and perhaps an imaginary one.

The window operators read only integers, so they need no rule.
"""

from gradient_builders.core import (
    Context,
    NodeContext,
    Size,
    Tensor,
    arange,
    gradient,
    lowering,
    no_gradient,
    op,
    scalar,
)
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import pad

no_gradient("MelWeightMatrix")


@lowering("DFT")
def dft_of_any_axis(
    ctx: NodeContext, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor | None:
    """Where the axis is only known at run time, merge the axes on either side of it."""
    if axis is None or axis.value is not None:
        return None
    shape, position = op.Shape(x), axis.reshape([1]) % x.rank
    before, after = shape.slice(0, 0, position), shape.slice(0, position + 1, -1)
    sizes = [op.ReduceProd(before), op.Gather(shape, position), op.ReduceProd(after), x.size(-1)]
    y = op.DFT(x.reshape(sizes), length, 1, **ctx.node.attrs)
    return y.reshape(op.Concat(before, [y.size(1)], after, [y.size(3)], axis=0).assume((x.rank,)))


@gradient("DFT", wrt=[0])
def dft(ctx: Context, dy: Tensor, *, inverse: int, onesided: int) -> Tensor:
    x, given_length, given_axis = ctx.inputs[0], ctx.optional(1), ctx.optional(2)
    known = None if given_axis is None else given_axis.value  # `dft_of_any_axis` sees to that
    axis = (-2 if known is None else known.item()) % x.rank
    if inverse and onesided:
        return _real_inverse_gradient(x, dy, axis)
    length = x.size(axis) if given_length is None else given_length.reshape([1])
    spectrum = _with_length(dy, axis, length) if onesided else dy
    dx, count = op.DFT(spectrum, None, axis, inverse=1 - inverse), scalar(length, dy.dtype)
    dx = dx / count if inverse else dx * count
    return _with_length(dx, axis, x.size(axis)).slice(-1, 0, x.size(-1))


def _real_inverse_gradient(x: Tensor, dy: Tensor, axis: int) -> Tensor:
    length, given = dy.size(axis), x.size(axis)
    bins = length // 2 + 1
    if isinstance(bins, int) and isinstance(given, int) and bins != given:
        raise OrtgradError(
            f"A real signal of length {length} has {bins} bins, not {given}, and the runtime does "
            "not pad or crop them as the specification says. Do that before the DFT."
        )
    # Each bin stands for its mirror image too, unless it is its own.
    doubled = arange(bins) * 2 % scalar(length) > 0
    share = (doubled.cast(dy.dtype) + 1) / scalar(length, dy.dtype)
    dx = op.DFT(dy, None, axis, onesided=1) * share.unsqueeze(range(1, x.rank - axis))
    return dx.reshape(x.sizes)  # fails if sizes that were not known above do not fit


def _with_length(x: Tensor, axis: int, length: Size) -> Tensor:
    after = [length - x.size(axis), *[0] * (x.rank - 1 - axis)]
    return pad(x, [0] * len(after), after)


@lowering("STFT")
def stft(
    ctx: NodeContext,
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    if signal.rank == 2:  # the runtime takes a real signal without its last axis
        signal = signal.unsqueeze(2)
    size = signal.size(1)
    length = scalar(
        window.size(0) if window is not None else size if frame_length is None else frame_length
    )
    starts = op.Range(0, scalar(size) - length + 1, scalar(step))
    frames = op.Gather(signal, starts.unsqueeze(1) + op.Range(0, length, 1), axis=1)
    if window is not None:
        frames = frames * window.unsqueeze(1)
    return op.DFT(frames, None, 2, onesided=onesided)
