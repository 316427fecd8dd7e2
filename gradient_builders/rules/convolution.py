"""Convolutions. A ConvTranspose is a Conv's input gradient, so the two share their forms.

The forms are in `gradient_builders.windows`. All give the same numbers; shapes choose the fastest.
"""

from gradient_builders.core import Context, Size, Tensor, gradient
from gradient_builders.core.sizes import fixed, product
from gradient_builders.windows import blocked, direct, products
from gradient_builders.windows.window import Window

# In windows per image. Copies of all the windows of a larger image would take too much memory.
MOST_PATCHES = 64 * 64
# With fewer, summing a weight gradient for each image costs more than the blocked kernel saves.
FEWEST_FOR_BLOCKED = 20 * 20


@gradient("Conv")
def conv(ctx: Context, dy: Tensor, *, group: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = ctx.inputs[:2]
    window = Window.over(x, ctx.node, _kernel(ctx))
    if _is_blocked(x, w, window, group):
        ctx.replace_outputs([blocked.convolve(x, w, ctx.optional(2), window, group)])
    dx = _input_gradient(x, w, dy, window, group)
    return dx, _weight_gradient(x, w, dy, window, group), _bias_gradient(dy)


@gradient("ConvTranspose")
def conv_transpose(ctx: Context, dy: Tensor, *, group: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = ctx.inputs[:2]
    window = Window.of_transposed(ctx.node, x, _kernel(ctx))
    dx = direct.convolve(dy, w, window, group)
    return dx, _weight_gradient(dy, w, x, window, group), _bias_gradient(dy)


def _kernel(ctx: Context) -> list[Size]:
    return list(ctx.attrs["kernel_shape"] or ctx.inputs[1].sizes[2:])


def _is_blocked(x: Tensor, w: Tensor, window: Window, group: int) -> bool:
    return not window.is_pointwise and blocked.fits(x, w, window, group)


def _input_gradient(x: Tensor, w: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    if window.is_pointwise and group == 1:
        return products.pointwise_input_gradient(dy, w)
    if _is_blocked(x, w, window, group) and blocked.fits_input_gradient(x, window, group):
        return blocked.input_gradient(dy, w, x.sizes[2:], window, group)
    return direct.input_gradient(dy, w, x.sizes[2:], window, group)


def _weight_gradient(x: Tensor, w: Tensor, dy: Tensor, window: Window, group: int) -> Tensor:
    if window.is_pointwise and group == 1:
        return products.pointwise_weight_gradient(x, dy)
    windows = fixed(product(dy.sizes[2:]), otherwise=MOST_PATCHES + 1)
    if _is_blocked(x, w, window, group) and (group > 1 or windows >= FEWEST_FOR_BLOCKED):
        return blocked.weight_gradient(x, dy, window, group)
    if group == 1 and windows <= MOST_PATCHES:
        return products.patches_weight_gradient(x, dy, window)
    return direct.weight_gradient(x, dy, window, group)


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum(range(2, dy.rank)).sum(0)  # the runtime is slow to sum axes that are apart
