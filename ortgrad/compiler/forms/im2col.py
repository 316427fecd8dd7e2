"""Weight gradients as matmuls, which beat sliding a kernel as large as the image."""

from gradient_builders.core import Tensor, op
from gradient_builders.core.sizes import product
from gradient_builders.formulas import pad
from gradient_builders.windows.window import Window


def pointwise_input_gradient(dy: Tensor, w: Tensor) -> Tensor:
    return op.Conv(dy, w.swapaxes(0, 1))


def pointwise_weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    return (_planes(dy) @ _planes(x).mT).sum(0).unsqueeze(range(2, x.rank))


def weight_gradient(x: Tensor, dy: Tensor, window: Window) -> Tensor:
    """One matmul of `dy` and a copy of every window.

    With the batch last, the copy moves runs of numbers and the result needs no transposing.
    """
    padded = pad(x, window.before, window.after)
    places = window.positions(padded.sizes[2:], dy.sizes[2:])
    patches = op.Flatten(op.Gather(_planes(padded).moveaxis(0, 2), places, axis=1), axis=2)
    dw = op.Gemm(op.Flatten(_planes(dy).moveaxis(0, 2), axis=1), patches, transB=1)
    return dw.reshape([dy.size(1), x.size(1), *window.kernel])


def _planes(x: Tensor) -> Tensor:
    return x.reshape([x.size(0), x.size(1), product(x.sizes[2:])])
