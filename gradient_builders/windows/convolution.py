"""The gradients of any convolution, as convolutions.

Where attributes can describe the window, each is one composite node, for which the compiler may
have a faster form: ConvInputGradient(dy, w, *open sizes) and ConvWeightGradient(x, dy).
"""

from collections.abc import Sequence
from dataclasses import replace

from gradient_builders.core import Node, Size, Tensor, composite, dims, op, scalar
from gradient_builders.formulas import pad
from gradient_builders.windows.window import Window


def convolve(x: Tensor, w: Tensor, window: Window, group: int = 1) -> Tensor:
    x, window = window.made_plain(x)
    return op.Conv(x, w, group=group, **window.attrs)


def input_gradient(
    dy: Tensor, w: Tensor, sizes: Sequence[Size], window: Window, group: int
) -> Tensor:
    """`sizes` are those of the input's spatial axes."""
    if not window.is_fixed:
        return _transposed(dy, w, sizes, window, group)
    fixed = tuple(n if isinstance(n, int) else None for n in sizes)

    def definition(dy: Tensor, w: Tensor, *given: Tensor) -> list[Tensor]:
        rest = iter(given)
        return [_transposed(dy, w, [next(rest) if n is None else n for n in fixed], window, group)]

    given = [scalar(n) for n in sizes if not isinstance(n, int)]
    attrs = {"window": window, "group": group, "sizes": fixed}
    return composite("ConvInputGradient", definition, dy, w, *given, **attrs)[0]


def input_sizes(node: Node) -> list[Size]:
    """The `sizes` that a ConvInputGradient was made with."""
    given = (node.input(i) for i in range(2, len(node.inputs)))
    return [next(given) if n is None else n for n in node.attrs["sizes"]]


def weight_gradient(x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    def definition(x: Tensor, dy: Tensor) -> list[Tensor]:
        shape = (dy.shape[1], dims.quotient(x.shape[1], group), *(dims.static(window.kernel) or ()))
        return [_correlated(x, dy, window, group).assume(shape)]

    if not window.is_fixed:
        return _correlated(x, dy, window, group)
    return composite("ConvWeightGradient", definition, x, dy, window=window, group=group)[0]


def _transposed(dy: Tensor, w: Tensor, sizes: Sequence[Size], window: Window, group: int) -> Tensor:
    window = window.fitted(sizes, dy.sizes[2:])
    if dims.static(window.pads) is not None:
        # CUDA takes only symmetric pads, and every provider only output_padding below the stride.
        extra = [a - b for a, b in zip(window.before, window.after, strict=True)]
        symmetric = replace(window, after=window.before)
        pairs = zip(extra, window.strides, strict=True)
        if symmetric.is_plain and all(e in range(stride) for e, stride in pairs):
            return op.ConvTranspose(dy, w, group=group, output_padding=extra, **symmetric.attrs)
    whole = op.ConvTranspose(dy, w, group=group, **window.unpadded.attrs)
    after = window.after
    if window.starts_in_padding:
        # Where a Pad crops all and then grows, the oldest runtime leaves garbage. So grow first.
        whole = pad(whole, [0] * window.rank, window.strides)
        after = tuple(n + stride for n, stride in zip(after, window.strides, strict=True))
    return pad(whole, [-n for n in window.before], [-n for n in after])


def _correlated(x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    """Slides `dy` over `x`, with the batch in the place of the channels."""
    if group == 1:
        by_channel = x.swapaxes(0, 1)
    else:
        batch, channels, *sizes = x.sizes
        grouped = x.reshape([batch, group, channels // group, *sizes]).swapaxes(0, 2)
        by_channel = grouped.reshape([channels // group, batch * group, *sizes])
    swapped = replace(window, strides=window.dilations, dilations=window.strides)
    dw = convolve(by_channel, dy.swapaxes(0, 1), swapped, group).swapaxes(0, 1)
    if all(stride == 1 for stride in window.strides):
        return dw
    # Where the last window stops short of the edge, `dy` has had room to slide further.
    return op.Slice(dw, [0] * window.rank, window.kernel, list(range(2, dw.rank)))
