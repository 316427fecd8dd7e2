"""Pools. As in PyTorch, the first of equal maxima gets the whole gradient."""

from dataclasses import replace

import numpy as np

from gradient_builders.core import (
    Context,
    DataType,
    Tensor,
    arange,
    composite,
    constant,
    full,
    gradient,
    op,
    scalar,
    scatter_add,
    zeros_like,
)
from gradient_builders.core.schemas import Attrs
from gradient_builders.core.sizes import product
from gradient_builders.formulas import pad
from gradient_builders.windows import convolution
from gradient_builders.windows.window import Window


@gradient("MaxPool")
def max_pool(ctx: Context, dy: Tensor, _: None) -> Tensor:
    (x,) = ctx.inputs
    _window(ctx)  # refuses windows whose number is in doubt
    attrs = {**ctx.node.attrs, "storage_order": 0}
    if len(ctx.outputs) == 1 or not ctx.attrs["storage_order"]:
        ctx.replace_outputs(op.MaxPool(x, outputs=2, **attrs)[: len(ctx.outputs)])
    return max_pool_gradient(x, dy, ctx.attrs)


def max_pool_gradient(x: Tensor, dy: Tensor, given: Attrs) -> Tensor:
    attrs = {**given, "storage_order": 0}

    def definition(x: Tensor, dy: Tensor) -> list[Tensor]:
        _, indices = op.MaxPool(x, outputs=2, **attrs)  # the forward pass's, once nodes are shared
        # Where a window holds only -inf, older runtimes give an index before its first element.
        ones = full([1, 1, *x.sizes[2:]], 1, x.dtype)
        inside, firsts = op.MaxPool(ones, outputs=2, **attrs)
        planes = arange(x.size(0) * x.size(1)).reshape([*x.sizes[:2], *[1] * (x.rank - 2)])
        indices = op.Max(indices, planes * product(x.sizes[2:]) + firsts)
        zeros, values = full([op.Size(x)], 0, x.dtype), dy * (inside > 0).cast(dy.dtype)
        return [scatter_add(zeros, indices.flatten(), values.flatten(), 0).reshape_like(x)]

    return composite("MaxPoolGradient", definition, x, dy, **given)[0]


@gradient("MaxUnpool", wrt=[0])
def max_unpool(ctx: Context, dy: Tensor) -> Tensor:
    x, indices = ctx.inputs[0], ctx.inputs[1].flatten()
    # Of the values that go to one place, the last stays.
    order = arange(indices.size(0))
    unwritten = full([op.Size(dy)], 0, DataType.INT64)
    last = op.ScatterElements(unwritten, indices, order, reduction="max")
    stays = op.GatherElements(last, indices).equal(order)
    return (op.GatherElements(dy.flatten(), indices) * stays.cast(x.dtype)).reshape_like(x)


@gradient("AveragePool")
def average_pool(ctx: Context, dy: Tensor) -> Tensor:
    (x,), window = ctx.inputs, _window(ctx)
    if _tiles(window) and window.is_plain and not any(window.pads) and not ctx.attrs["ceil_mode"]:
        return _spread(dy / product(window.kernel), x, window)
    # What a window at the edge is divided by differs between runtimes, so ask this one.
    ones = full([1, 1, *x.sizes[2:]], 1, x.dtype)
    inside = convolution.convolve(ones, _box(window, x), window.fitted(x.sizes[2:], dy.sizes[2:]))
    share = op.AveragePool(ones, **ctx.node.attrs) / op.Max(inside, 1)
    return _spread(dy * op.Where(inside > 0.5, share, 0), x, window)


@gradient("LpPool")
def lp_pool(ctx: Context, dy: Tensor, *, p: int) -> Tensor:
    (x,), (y,) = ctx.inputs, ctx.outputs
    return _spread(_over_norm(dy, y, p), x, _window(ctx)) * _signed_power(x, p - 1)


@gradient("GlobalAveragePool")
def global_average_pool(ctx: Context, dy: Tensor) -> Tensor:
    (x,) = ctx.inputs
    return (dy / scalar(product(x.sizes[2:]), x.dtype)).expand_like(x)


@gradient("GlobalMaxPool")
def global_max_pool(ctx: Context, dy: Tensor) -> Tensor:
    (x,) = ctx.inputs
    planes = op.Flatten(x, axis=2)
    first = op.ArgMax(planes, axis=1)
    return scatter_add(zeros_like(planes), first, op.Flatten(dy, axis=2), 1).reshape_like(x)


@gradient("GlobalLpPool")
def global_lp_pool(ctx: Context, dy: Tensor, *, p: int) -> Tensor:
    return _over_norm(dy, ctx.outputs[0], p) * _signed_power(ctx.inputs[0], p - 1)


def _window(ctx: Context) -> Window:
    x, kernel = ctx.inputs[0], ctx.attrs["kernel_shape"]
    window = Window.over(x, ctx.node, kernel)
    if not (ctx.attrs["ceil_mode"] and _tiles(window) and not any(n != 0 for n in window.pads)):
        return window
    # A window far larger than the image, as EfficientNet's last, covers no more than the image.
    sizes = zip(kernel, x.shape[2:], strict=True)
    kernel = tuple(min(k, n) if isinstance(n, int) and n else k for k, n in sizes)
    return replace(window, kernel=kernel, strides=kernel)


def _tiles(window: Window) -> bool:
    return window.kernel == window.strides and set(window.dilations) == {1}


def _box(window: Window, like: Tensor) -> Tensor:
    return constant(np.ones([1, 1, *window.kernel]), like.dtype)


def _spread(dy: Tensor, x: Tensor, window: Window) -> Tensor:
    """Add each element of `dy` to all the elements of its window over `x`."""
    batch, channels, *counts = dy.sizes
    if not _tiles(window):
        planes = dy.reshape([batch * channels, 1, *counts])
        return convolution.input_gradient(
            planes, _box(window, x), x.sizes[2:], window, 1
        ).reshape_like(x)
    apart = dy.unsqueeze(range(3, 2 + 2 * window.rank, 2))
    repeated = op.Expand(apart, [n for length in window.kernel for n in (1, length)])
    whole = repeated.reshape([batch, channels, *window.extents(counts)])
    window = window.fitted(x.sizes[2:], counts)
    return pad(whole, [-n for n in window.before], [-n for n in window.after])


def _over_norm(dy: Tensor, norm: Tensor, p: int) -> Tensor:
    """`dy / norm ** (p - 1)`. A norm of 0 has only zeros under it, which get no gradient."""
    return dy / op.Where(norm.equal(0), 1, norm) ** float(p - 1)


def _signed_power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return op.Sign(x)
    return x if exponent == 1 else x * abs(x) ** float(exponent - 1)
