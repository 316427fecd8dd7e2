"""Operators that move the pixels of an image about, and LRN."""

from functools import reduce

from gradient_builders.core import Context, Tensor, dims, gradient, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import pad
from gradient_builders.windows.window import Window


@gradient("SpaceToDepth")
def space_to_depth(ctx: Context, dy: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return op.DepthToSpace(dy, blocksize=blocksize, mode=mode)


@gradient("DepthToSpace")
def depth_to_space(ctx: Context, dy: Tensor, *, blocksize: int, mode: str) -> Tensor:
    (x,) = ctx.inputs
    batch, _, height, width = x.sizes
    blocks = dy.reshape([batch, dy.size(1), height, blocksize, width, blocksize])
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape_like(x)


@gradient("CenterCropPad", wrt=[0])
def center_crop_pad(ctx: Context, dy: Tensor, *, axes: tuple[int, ...] | None) -> Tensor:
    x = ctx.inputs[0]
    return op.CenterCropPad(dy, [x.size(axis) for axis in axes] if axes else op.Shape(x), axes=axes)


@gradient("Col2Im", wrt=[0])
def col2im(ctx: Context, dy: Tensor) -> Tensor:
    x, image, block = ctx.inputs
    rank = image.shape[0]
    if not isinstance(rank, int):
        raise OrtgradError("The model does not tell how many axes the image has.")
    window = Window.given(ctx.node, [block.slice(0, i, i + 1) for i in range(rank)])
    if rank != 2 and max(window.dilations) > 1:
        raise OrtgradError("The runtime gets dilations wrong unless the image has two axes.")
    dy = dy.assume(dims.unknown(2 + rank))
    padded = pad(dy, window.before, window.after)
    places = window.positions(padded.sizes[2:], window.counts(dy.sizes[2:]))
    return op.Gather(op.Flatten(padded, axis=2), places, axis=1).reshape_like(x)


@gradient("LRN")
def lrn(ctx: Context, dy: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    (x,), (y,) = ctx.inputs, ctx.outputs

    def neighbours(values: Tensor, before: int) -> Tensor:
        rest = [0] * (x.rank - 2)
        padded = pad(values, [before, *rest], [size - 1 - before, *rest])
        shifted = [padded.slice(1, i, x.size(1) + i).assume(x.shape) for i in range(size)]
        return reduce(Tensor.__add__, shifted)

    scale = bias + alpha / size * neighbours(x * x, (size - 1) // 2)
    return dy * scale**-beta - 2 * alpha * beta / size * x * neighbours(dy * y / scale, size // 2)
