"""Pools with `ceil_mode`, said so that the runtime infers the shape that it then computes.

Its kernels drop a last window that would start beyond the input. Its shape inference counts that
window, and then folds the wrong size into the graph or refuses to load it.
"""

from gradient_builders.core import NodeContext, Tensor, dims, lowering, op
from gradient_builders.windows.window import Window


@lowering("MaxPool", "AveragePool", "LpPool", when="always")
def without_dropped_window(
    ctx: NodeContext, x: Tensor, *, ceil_mode: int, auto_pad: str, kernel_shape: tuple[int, ...]
) -> tuple[Tensor, ...] | None:
    if not ceil_mode or not x.has_rank:
        return None
    pool, attrs, count = op[ctx.node.op_type], dict(ctx.node.attrs), len(ctx.outputs)
    window = Window.given(ctx.node, kernel_shape)
    if auto_pad.startswith("SAME"):  # these pads leave nothing to round
        return pool(x, outputs=count, **attrs | {"ceil_mode": 0})
    after, cropped = list(window.after), x
    for axis, stride in enumerate(window.strides):
        known = dims.static(
            [x.size(2 + axis), window.before[axis], after[axis], window.reach[axis]]
        )
        if known is None:
            continue
        size, before, trailing, reach = known
        last_start = -((reach - size - before - trailing) // stride) * stride - before
        if last_start >= size:  # end the input where the window before it ends
            end = last_start - stride + reach
            after[axis] = max(end - size, 0)
            if end < size and count == 1:  # cropping would change MaxPool's indices
                cropped = cropped.slice(2 + axis, 0, end)
    if cropped is x and tuple(after) == window.after:
        return None
    changes = {"auto_pad": None, "pads": (*window.before, *after)}
    return pool(cropped, outputs=count, **attrs | changes)
