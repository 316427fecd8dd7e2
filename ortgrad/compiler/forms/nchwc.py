"""Convolutions on the CPU's NCHWc kernels, for graphs that ortgrad runs itself.

The runtime gives these kernels only to constant weights. They keep channels in blocks as wide as
a vector register: a tensor of shape [N, C, H, W] lies in memory as [N, C/b, H, W, b]. A filter of
shape [O, I, H, W] lies as [O/b, I/b, H, W, b of I, b of O], or as [O/b, I, H, W, b] when I is
less than a block. So a blocked image is also a filter with one input channel, which is what makes
the weight gradients cheap.

All tensors here are float32 with four axes, and every size but the batch is fixed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradient_builders.core import DataType, Size, Spec, Tensor, arange, constant, dims, op, scan
from gradient_builders.core.dims import Dim
from gradient_builders.core.ops import emit
from gradient_builders.core.sizes import at_least, product
from gradient_builders.formulas import pad
from gradient_builders.windows.window import Window

DOMAIN = "com.microsoft.nchwc"

Shape = Sequence[Dim]


def fits(x: Shape, w: Shape, window: Window, group: int, block: int) -> bool:
    """Whether these kernels can run the Conv of an image and a filter of these shapes."""
    sizes = dims.static((*x[1:], *w))
    if not block or not sizes or window.rank != 2:
        return False
    channels, _, _, filters, *_ = sizes
    if filters % block or not window.is_plain or 0 in sizes:
        return False
    if group == 1:
        return channels % block == 0 or channels < block
    return group == channels == filters


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int, block: int
) -> Tensor:
    blocked = _filters_blocked(_blocked(w) if w.size(1) % block == 0 else w)
    source = _blocked(x) if x.size(1) % block == 0 else x
    return _plain(_conv(source, blocked.reshape(w.sizes), window, group, bias))


def fits_input_gradient(
    channels: int, sizes: Sequence[int], window: Window, group: int, block: int
) -> bool:
    # Spacing `dy` out multiplies the arithmetic, of which only a depthwise Conv has little.
    if group == 1 and (channels % block or window.strides != (1, 1)):
        return False
    return window.reversed(sizes).is_plain


def input_gradient(
    dy: Tensor, w: Tensor, sizes: Sequence[Size], window: Window, group: int, block: int
) -> Tensor:
    """A Conv of `dy`, spaced out with zeros to undo the stride, by the filter turned round."""
    filters, depth, *kernel = w.sizes
    if group == 1:
        # Whole blocks move, and Gather copies those on all threads, where Transpose uses one.
        places = arange(product([filters, depth, *kernel]) // block)
        places = places.reshape([filters // block, block, depth // block, -1]).transpose(2, 0, 3, 1)
        turned = op.Gather(_blocked(w).reshape([-1, block]), _reversed(places, 2))
        turned = turned.reshape([depth, filters, *kernel])
    else:
        turned = _filters_blocked(w).reshape([filters // block, -1, block])
        turned = _reversed(turned, 1).reshape(w.sizes)
    spaced = _spaced(_blocked(dy), window.strides, block)
    return _plain(_conv(spaced, turned, window.reversed(sizes), group))


def weight_gradient(x: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    """The sum over the batch of each image's channels, convolved with that image's `dy`."""
    window = window.fitted(x.sizes[2:], dy.sizes[2:])
    swapped = replace(window, strides=window.dilations, dilations=window.strides)

    def depthwise(image: Tensor, d_image: Tensor) -> list[Tensor]:
        cropless = replace(swapped, after=tuple(at_least(n, 0) for n in swapped.after))
        return [_conv(image.unsqueeze(0), d_image.unsqueeze(1), cropless, group)]

    def dense(image: Tensor, d_image: Tensor) -> list[Tensor]:
        # The kernel is several times as fast where it need not look out for the edge.
        channels = pad(image, swapped.before, swapped.after).unsqueeze(1)
        return [_conv(channels, d_image.unsqueeze(1), swapped.unpadded, 1)]

    body, images = (dense, x) if group == 1 else (depthwise, _blocked(x))
    (each,) = scan(body, [], [images, _blocked(dy)])
    dw = _plain(each.sum(0)).swapaxes(0, 1)
    return op.Slice(dw, [0, 0], window.kernel, [2, 3])


def _reversed(x: Tensor, axis: int) -> Tensor:
    return op.Gather(x, op.Range(x.size(axis) - 1, -1, -1), axis=axis)


def _spaced(x: Tensor, strides: Sequence[int], block: int) -> Tensor:
    """Blocked `x`, with zeros after each row and each column."""
    if tuple(strides) == (1, 1):
        return x
    sizes = [n * stride for n, stride in zip(dims.static(x.shape[2:]) or (), strides, strict=True)]
    mask = np.zeros([*sizes, block], np.float32)
    mask[:: strides[0], :: strides[1]] = 1
    repeated = _node("Upsample", [x], (*x.shape[:2], *sizes), scales=(1, 1, *strides))
    return (repeated.reshape([-1, mask.size]) * constant(mask.ravel())).reshape(repeated.sizes)


def _conv(x: Tensor, w: Tensor, window: Window, group: int, bias: Tensor | None = None) -> Tensor:
    counts = dims.static(replace(window, kernel=tuple(w.sizes[2:])).counts(x.sizes[2:]))
    assert counts is not None
    shape = (x.shape[0], w.shape[0], *counts)
    return _node("Conv", [x, w, bias], shape, group=group, **window.attrs)


def _blocked(x: Tensor) -> Tensor:
    return _node("ReorderInput", [x], x.shape)


def _filters_blocked(w: Tensor) -> Tensor:
    """In memory as [O/b, I, H, W, b]."""
    return _blocked(w.reshape([1, *w.sizes[:2], -1]))


def _plain(x: Tensor) -> Tensor:
    return _node("ReorderOutput", [x], x.shape, channels=x.shape[1])


def _node(
    op_type: str, inputs: Sequence[Tensor | None], shape: Sequence[Dim], **attrs: Any
) -> Tensor:
    outputs = [Spec(DataType.FLOAT, tuple(shape))]
    return emit(op_type, inputs, attrs, outputs, domain=DOMAIN, version=1).outputs[0]
