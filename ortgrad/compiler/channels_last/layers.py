"""Convolutions and pools, as the kernels of a device."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gradient_builders.core import DataType, DeviceTarget, Node, Size, Tensor, dims, op
from gradient_builders.core.node import producer, site
from gradient_builders.core.registry import rewrite
from gradient_builders.core.rewrite import with_inputs
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import biased
from gradient_builders.rules.pooling import max_pool_gradient
from gradient_builders.windows.convolution import input_sizes
from gradient_builders.windows.window import Window
from ortgrad.compiler import kernels
from ortgrad.compiler.channels_last.cpu import CpuKernels
from ortgrad.compiler.channels_last.cuda import CudaKernels
from ortgrad.compiler.channels_last.devices import (
    CONVOLUTIONS,
    POOLS,
    ImageKernels,
    at_least_two,
    filter_of,
    images_spec,
    window_arguments,
)
from ortgrad.compiler.channels_last.layout import NhwcCopies
from ortgrad.compiler.options import CompileOptions

_MOST_POOLED = 255  # elements of a window, so that a byte tells which is the largest


def kernels_of(target: DeviceTarget) -> ImageKernels:
    return CudaKernels(target.gpu) if target.gpu else CpuKernels()


def launched(node: Node, original: Node, layout: NhwcCopies) -> list[Tensor] | None:
    if node.operator == "Cast" and node.input() in layout.unrounded:
        return [layout.unrounded[node.input()].cast(node.outputs[0].dtype)]
    if not (window := window_of(node, layout.kernels)):
        return None
    if node.operator not in POOLS:
        return _convolution(node, window, layout)
    if node.op_type != "MaxPool" or layout.read.isdisjoint(original.outputs[1:]):
        return _max_pool(node, window, layout)
    if (x := node.input()).dtype != DataType.BFLOAT16:
        return None
    y, indices = with_inputs(node, [x.cast(DataType.FLOAT)])  # the runtime has no other kernel
    return [y.cast(x.dtype), indices]


def window_of(node: Node, device: ImageKernels) -> Window | None:
    """The window of a convolution or a pool that a kernel can run, or else None."""
    if node.operator not in (*CONVOLUTIONS, *POOLS):
        return None
    x, tensors = node.input(), [*node.inputs[:2], node.outputs[0]]
    if not all(t is not None and t.has_rank and t.dtype == x.dtype for t in tensors) or x.rank < 3:
        return None
    window = None
    with suppress(OrtgradError):  # the runtime alone knows where the windows lie
        window = _pool_window(node) if node.operator in POOLS else _convolution_window(node)
    return window if window and window.is_fixed and device.fits(node, window) else None


@rewrite("half_precision", *POOLS, kernels=["cpu", "cuda"])
def _pool_of_halves(
    node: Node, options: CompileOptions, rounded: Callable[[Tensor], Tensor]
) -> list[Tensor] | None:
    """A convolution would round the result anyway, and the largest stays the largest."""
    if node.input().dtype != DataType.FLOAT or not window_of(node, kernels_of(options.target)):
        return None
    if options.half not in options.target.half_types:
        return None
    x, attrs = rounded(node.input()), node.attrs
    if node.op_type != "MaxPool":
        return [max_pool_gradient(x, rounded(node.input(1)), attrs).cast(DataType.FLOAT)]
    y, *indices = op.MaxPool(x, outputs=2, **attrs)
    return [y.cast(DataType.FLOAT), *indices]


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
    if not (shape := dims.static(filter_of(node).shape)) or 0 in shape:
        return None
    if node.op_type == "Conv":
        return Window.over(node.input(), node, shape[2:])
    if node.op_type == "ConvTranspose":
        is_plain = not node.attr("output_shape") and node.attr("auto_pad") == "NOTSET"
        return Window.given(node, shape[2:]) if is_plain else None
    return node.attrs["window"]  # type: ignore[no-any-return]


def _convolution(node: Node, window: Window, layout: NhwcCopies) -> list[Tensor] | None:
    x, w, y, device = node.input(), filter_of(node), node.outputs[0], layout.kernels
    is_frozen = node.op_type == "Conv" and (w.data is not None or producer(w, "DequantizeLinear"))
    prefers_runtime = device.prefers_runtime_for_frozen and x.dtype == DataType.FLOAT
    filters_tokens = x.rank == 3 and w.shape[1] == 1 and producer(x, "Transpose")  # depthwise
    if is_frozen and prefers_runtime and not layout.is_nhwc(x) and not filters_tokens:
        return None
    images = _images(x, layout)
    if node.op_type == "ConvWeightGradient":
        dw = device.convolved(node, window, images, _images(node.input(1), layout), ())
        dw = dw if y.rank > 3 else dw.squeeze(2)
        if (rounded := dw.cast(y.dtype)) is not dw:
            layout.unrounded[rounded] = dw
        return [rounded]
    sizes = (
        [] if node.op_type == "Conv" else at_least_two(_transposed_sizes(node, window, layout), 1)
    )
    if device.takes_filters_as_images:
        w = _images(w, layout)
    result = device.convolved(node, window, images, w if w.rank > 3 else w.unsqueeze(2), sizes)
    bias = None if node.domain else node.optional(2)
    return [layout.first(biased(_like(result, y), bias))]


def _transposed_sizes(node: Node, window: Window, layout: NhwcCopies) -> list[Size]:
    if node.op_type == "ConvInputGradient":
        return input_sizes(node)
    extra = node.attr("output_padding") or (0,) * window.rank
    counts = layout.last(node.input()).sizes[1:-1]
    parts = window.extents(counts), extra, window.before, window.after
    return [n + more - before - after for n, more, before, after in zip(*parts, strict=True)]


def _max_pool(node: Node, window: Window, layout: NhwcCopies) -> list[Tensor]:
    x, device = node.input(), layout.kernels
    arguments = {"window": window_arguments(window, device.pooled_axes)}
    pooled = node.outputs[0] if node.op_type == "MaxPool" else node.input(1)
    if (key := (site().body, x, window)) not in layout.launched:
        spec = images_spec(pooled)
        specs = [spec, replace(spec, dtype=DataType.UINT8)]
        kernel = device.max_pool("max_pool", x.dtype, window)
        layout.launched[key] = kernels.launch(kernel, [_images(x, layout)], specs, arguments)
    y, choices = layout.launched[key]
    if node.op_type == "MaxPool":
        return [layout.first(_like(y, pooled)), *node.outputs[1:]]
    sizes = device.sizes(at_least_two(layout.last(x).sizes[1:-1], 1))
    kernel = device.max_pool("max_pool_gradient", x.dtype, window)
    (dx,) = kernels.launch(
        kernel, [_images(pooled, layout), choices, sizes], [images_spec(x)], arguments
    )
    return [layout.first(_like(dx, x))]


# Kernels take at least two spatial axes, so a signal is an image of one row.


def _images(x: Tensor, layout: NhwcCopies) -> Tensor:
    return layout.last(x) if x.rank > 3 else layout.last(x).unsqueeze(1)


def _like(images: Tensor, x: Tensor) -> Tensor:
    return images if x.rank > 3 else images.squeeze(1)
