"""Convolutions and pools over one or two axes, as kernels."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gradient_builders.core import COMPOSITE, DataType, Node, Size, Spec, Tensor, dims, vector
from gradient_builders.core.node import producer, site
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import biased
from gradient_builders.windows.convolution import input_sizes
from gradient_builders.windows.window import Window
from ortgrad.compiler import kernels
from ortgrad.compiler.channels_last.layout import NhwcCopies, channels_last

_CONVOLUTIONS = {
    "Conv": "convolution",
    "ConvTranspose": "input_gradient",
    f"{COMPOSITE}::ConvInputGradient": "input_gradient",
    f"{COMPOSITE}::ConvWeightGradient": "weight_gradient",
}
_POOLS = ("MaxPool", f"{COMPOSITE}::MaxPoolGradient")
_MOST_POOLED = 255  # elements of a window, so that a byte tells which is the largest
_FEWEST_IN_A_GROUP = 4  # channels; fewer would leave most of a vector idle
_FEWEST_FOR_WINOGRAD = 32  # channels; with fewer, its transforms cost what it saves


def launched(node: Node, original: Node, layout: NhwcCopies) -> list[Tensor] | None:
    if not (window := window_of(node)):
        return None
    if node.operator not in _POOLS:
        return _convolution(node, window, layout)
    if node.op_type == "MaxPool" and not layout.read.isdisjoint(original.outputs[1:]):
        return None
    return _max_pool(node, window, layout)


def window_of(node: Node) -> Window | None:
    """The window of a convolution or a pool that a kernel can run, or else None."""
    if node.operator not in (*_CONVOLUTIONS, *_POOLS):
        return None
    x, tensors = node.input(), [*node.inputs[:2], node.outputs[0]]
    if not all(t is not None and t.has_rank and t.dtype == DataType.FLOAT for t in tensors):
        return None
    if x.rank not in (3, 4):
        return None
    with suppress(OrtgradError):  # the runtime alone knows where the windows lie
        window = _pool_window(node) if node.operator in _POOLS else _convolution_window(node)
        return window if window and window.is_fixed else None
    return None


def _pool_window(node: Node) -> Window | None:
    x, kernel = node.input(), node.attr("kernel_shape")
    window = Window.over(x, node, kernel)
    if node.attr("ceil_mode"):
        pooled = node.outputs[0] if node.op_type == "MaxPool" else node.input(1)
        if not (sizes := dims.static(x.shape[2:])) or not (counts := dims.static(pooled.shape[2:])):
            return None
        after = window.fitted(sizes, counts).after
        window = replace(window, after=tuple(n if n > 0 else 0 for n in after))
    return window if math.prod(kernel) <= _MOST_POOLED else None


def _convolution_window(node: Node) -> Window | None:
    if not (shape := dims.static(_filter(node).shape)) or 0 in shape:
        return None
    group = node.attr("group")
    if group > 1 and not _narrow_group(node) and shape[0] // group < _FEWEST_IN_A_GROUP:
        return None
    if node.op_type == "Conv":
        return Window.over(node.input(), node, shape[2:])
    if node.op_type == "ConvTranspose":
        is_plain = not node.attr("output_shape") and node.attr("auto_pad") == "NOTSET"
        return Window.given(node, shape[2:]) if is_plain else None
    return node.attrs["window"]  # type: ignore[no-any-return]


def _filter(node: Node) -> Tensor:
    return node.outputs[0] if node.op_type == "ConvWeightGradient" else node.input(1)


def _narrow_group(node: Node) -> int | None:
    """The channels of each group, if a vector holds whole groups and c/depthwise.c can run it."""
    (c_out, c_in), group = _filter(node).shape[:2], node.attr("group")
    widths = (1, 2, 4, 8) if kernels.has_wide_vectors() else (1, 2, 4)
    return next(
        (n for n in widths if (c_out, c_in) == (group * n, n) and (group > 1 or n == 1)), None
    )


def _convolution(node: Node, window: Window, layout: NhwcCopies) -> list[Tensor] | None:
    x, w, y = node.input(), _filter(node), node.outputs[0]
    is_frozen = w.data is not None or producer(w, "DequantizeLinear")
    if node.op_type == "Conv" and is_frozen and not layout.is_nhwc(x):
        return None  # the runtime packs that filter once, and folds into it what follows
    if width := _narrow_group(node):
        source = f"#define GROUP {width}\n{kernels.source('depthwise.c')}"
    else:
        source = kernels.source("winograd.c" if _suits_winograd(node, window) else "im2col.c")
    kernel = kernels.Kernel(source, _CONVOLUTIONS[node.operator])
    arguments = {"window": _two_axes(window), "groups": node.attr("group")}

    inputs = [_images(x, layout)]
    if node.op_type == "ConvWeightGradient":
        spec = Spec(y.dtype, (*y.shape[:2], *_two(window.kernel, 1)))  # type: ignore[arg-type]
        (dw,) = kernels.launch(kernel, [*inputs, _images(node.input(1), layout)], [spec], arguments)
        return [dw if y.rank == 4 else dw.squeeze(2)]
    inputs.append(w if w.rank == 4 else w.unsqueeze(2))
    if node.op_type != "Conv":
        inputs.append(vector(_two(_transposed_sizes(node, window, layout), 1)))
    (result,) = kernels.launch(kernel, inputs, [_images_spec(y)], arguments)
    bias = None if node.domain else node.optional(2)
    return [layout.first(biased(_like(result, y), bias))]


def _suits_winograd(node: Node, window: Window) -> bool:
    is_small = any(isinstance(n, int) and n < 4 for n in node.input().shape[2:])
    is_wide = min(dims.static(_filter(node).shape[:2]) or [0]) >= _FEWEST_FOR_WINOGRAD
    is_dense = node.attr("group") == 1 and {*window.strides, *window.dilations} == {1}
    return window.kernel == (3, 3) and is_dense and is_wide and not is_small


def _transposed_sizes(node: Node, window: Window, layout: NhwcCopies) -> list[Size]:
    if node.op_type == "ConvInputGradient":
        return input_sizes(node)
    extra = node.attr("output_padding") or (0,) * window.rank
    counts = layout.last(node.input()).sizes[1:-1]
    parts = window.extents(counts), extra, window.before, window.after
    return [n + more - before - after for n, more, before, after in zip(*parts, strict=True)]


def _max_pool(node: Node, window: Window, layout: NhwcCopies) -> list[Tensor]:
    x, source, arguments = node.input(), kernels.source("max_pool.c"), {"window": _two_axes(window)}
    pooled = node.outputs[0] if node.op_type == "MaxPool" else node.input(1)
    if (key := (site().body, x, window)) not in layout.launched:
        spec = _images_spec(pooled)
        specs = [spec, replace(spec, dtype=DataType.UINT8)]
        kernel = kernels.Kernel(source, "max_pool")
        layout.launched[key] = kernels.launch(kernel, [_images(x, layout)], specs, arguments)
    y, choices = layout.launched[key]
    if node.op_type == "MaxPool":
        return [layout.first(_like(y, pooled)), *node.outputs[1:]]
    inputs = [_images(pooled, layout), choices, vector(_two(layout.last(x).sizes[1:-1], 1))]
    kernel = kernels.Kernel(source, "max_pool_gradient")
    (dx,) = kernels.launch(kernel, inputs, [_images_spec(x)], arguments)
    return [layout.first(_like(dx, x))]


# Kernels take two spatial axes, so a signal is an image of one row.


def _two(entries: Sequence[Size], missing: int) -> list[Size]:
    return [missing, *entries][-2:]


def _two_axes(window: Window) -> kernels.Arguments:
    """The `Window` of c/window.h."""
    missing = {"kernel": 1, "strides": 1, "dilations": 1, "before": 0, "after": 0}
    return {name: _two(getattr(window, name), n) for name, n in missing.items()}


def _images(x: Tensor, layout: NhwcCopies) -> Tensor:
    return layout.last(x) if x.rank == 4 else layout.last(x).unsqueeze(1)


def _images_spec(x: Tensor) -> Spec:
    batch, *rest = channels_last(x.shape)
    return Spec(x.dtype, (batch, *[1, *rest][-3:]))


def _like(images: Tensor, x: Tensor) -> Tensor:
    return images if x.rank == 4 else images.squeeze(1)
