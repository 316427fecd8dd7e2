"""Group and instance normalisation for native kernels, in whichever layout the channels have.

Each channel is summed over its positions, and only those few sums are gathered into groups. So the
activations are never reshaped, and keep their channels last between two convolutions.
"""

from gradient_builders.core import (
    COMPOSITE,
    Context,
    DataType,
    PatternContext,
    Tensor,
    composite,
    gradient,
    op,
    pattern,
)
from gradient_builders.core.node import producer
from gradient_builders.formulas import count, per_channel


@pattern("InstanceNormalization", "GroupNormalization", kernels=["cpu"])
def by_channel(
    ctx: PatternContext,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float,
    num_groups: int | None,
) -> Tensor | None:
    if x.dtype != DataType.FLOAT or not x.has_rank or x.rank < 3:
        return None
    if not isinstance(rows := x.shape[1], int):
        return None
    images = x if num_groups else _before_grouping(x, rows)
    channels, groups = images.shape[1], num_groups or rows
    if not isinstance(channels, int) or not channels:
        return None
    scale, bias = (_repeated(t, channels // rows) for t in (scale, bias))

    def definition(x: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
        centred, rstd = _statistics(x, groups, epsilon)
        return [centred * (rstd * per_channel(scale, x)) + per_channel(bias, x)]

    (y,) = composite("GroupNorm", definition, images, scale, bias, groups=groups, epsilon=epsilon)
    return y.reshape_like(x)


@gradient("GroupNorm", domain=COMPOSITE)
def group_norm(ctx: Context, dy: Tensor, *, groups: int, epsilon: float) -> list[Tensor]:
    x, positions = ctx.inputs[0], range(2, dy.rank)
    scale, (centred, rstd) = per_channel(ctx.inputs[1], x), _statistics(x, groups, epsilon)
    total, moment = (t.sum(positions, keepdims=True) for t in (dy, dy * centred))
    weight = scale * rstd / count(x, positions, x.dtype)
    shift, tilt = (_group_mean(t * weight, groups) for t in (total, moment))
    dx = dy * (scale * rstd) - centred * (tilt * rstd * rstd) - shift
    return [dx, *(t.sum([0, *positions]) for t in (moment * rstd, total))]


def _before_grouping(x: Tensor, groups: int) -> Tensor:
    """PyTorch exports GroupNorm as the InstanceNormalization of a reshaped tensor."""
    view = producer(x, "Reshape")
    if not view or not view.input().has_rank or view.input().rank < 3:
        return x
    batch, channels = view.input().shape[:2]
    is_grouped = (
        batch == x.shape[0] and isinstance(channels, int) and groups and not channels % groups
    )
    # Not that tensor itself, since `x` may be one whose gradient is wanted.
    return x.reshape_like(view.input()) if is_grouped else x


def _statistics(x: Tensor, groups: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` less its group's mean, and for each channel 1 over its group's deviation."""
    positions = range(2, x.rank)
    centred = x - _group_mean(x.mean(positions, keepdims=True), groups)
    variance = _group_mean((centred * centred).mean(positions, keepdims=True), groups)
    return centred, 1 / op.Sqrt(variance + epsilon)


def _group_mean(x: Tensor, groups: int) -> Tensor:
    """Of a tensor with one number for each row and channel, in its shape."""
    if x.shape[1] == groups:
        return x
    grouped = x.reshape([x.size(0), groups, x.size(1) // groups])
    return grouped.mean(2, keepdims=True).expand_like(grouped).reshape_like(x)


def _repeated(values: Tensor, times: int) -> Tensor:
    return op.Expand(values.unsqueeze(1), [1, times]).flatten() if times > 1 else values
