"""Convolutions. A ConvTranspose is a Conv's input gradient, so the two share their gradients."""

from gradient_builders.core import Context, Size, Tensor, gradient
from gradient_builders.windows.convolution import convolve, input_gradient, weight_gradient
from gradient_builders.windows.window import Window


@gradient("Conv")
def conv(ctx: Context, dy: Tensor, *, group: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = ctx.inputs[:2]
    window = Window.over(x, ctx.node, _kernel(ctx))
    dx = input_gradient(dy, w, x.sizes[2:], window, group)
    return dx, weight_gradient(x, dy, window, group), _bias_gradient(dy)


@gradient("ConvTranspose")
def conv_transpose(ctx: Context, dy: Tensor, *, group: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = ctx.inputs[:2]
    window = Window.of_transposed(ctx.node, x, _kernel(ctx))
    return convolve(dy, w, window, group), weight_gradient(dy, x, window, group), _bias_gradient(dy)


def _kernel(ctx: Context) -> list[Size]:
    return list(ctx.attrs["kernel_shape"] or ctx.inputs[1].sizes[2:])


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum(range(2, dy.rank)).sum(0)  # the runtime is slow to sum axes that are apart
