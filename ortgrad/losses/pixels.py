"""Scores for each pixel that are coarser than their image, and so than its mask."""

from collections.abc import Sequence

from gradient_builders.core import DataType, Size, Tensor, dims, op
from gradient_builders.core.ops import vector
from ortgrad.graph.graph import Graph

_MOST_CHANNELS = 4  # of an image


def coarse_axes(scores: Tensor, channels: int, graph: Graph, *, even_if_fixed: bool) -> list[int]:
    """The height's and the width's, unless the scores are known to be as large as the image."""
    images = [x for x in graph.inputs.values() if x.has_rank and x.rank == 4]
    if not images or scores.rank != 4 or channels not in (1, 3):
        return []
    if scores.dtype == DataType.DOUBLE:  # the runtime cannot resize them
        return []
    axes = [2, 3] if channels == 1 else [1, 2]
    own, sizes = tuple(scores.shape[axis] for axis in axes), [*map(_size, images)]
    if own in sizes:
        return []
    if not any(isinstance(n, int) for n in own):
        return axes
    fixed, whole = dims.static(own), dims.static(sizes[0])
    is_smaller = fixed and whole and all(1 < n <= m for n, m in zip(fixed, whole, strict=True))
    return axes if even_if_fixed and is_smaller else []


def upsampled(scores: Tensor, axes: Sequence[int], size: Sequence[Size]) -> Tensor:
    """PyTorch's bilinear interpolation without `align_corners`. No axis becomes shorter."""
    x = scores if axes[0] == 2 else scores.moveaxis(3, 1)
    sizes = op.Max(vector([1, 1, *size]), vector(x.sizes))
    y = op.Resize(x, None, None, sizes, mode="linear", coordinate_transformation_mode="half_pixel")
    y = y.assume((*x.shape[:2], *dims.unknown(2)))
    return y if axes[0] == 2 else y.moveaxis(1, 3)


def _size(image: Tensor) -> dims.Shape:
    first, last = (isinstance(n, int) and n <= _MOST_CHANNELS for n in image.shape[1::2])
    return image.shape[1:3] if last and not first else image.shape[2:]
