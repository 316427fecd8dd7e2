"""Layer and batch normalisation, in as few passes over the activations as they allow."""

from functools import partial

from gradient_builders.core import (
    COMPOSITE,
    Context,
    DataType,
    NodeContext,
    Tensor,
    composite,
    gradient,
    lowering,
    op,
    zeros_like,
)
from gradient_builders.formulas import count, moments, per_channel, widened


@gradient("LayerNormalization", broadcasts=True, materialize_grads=False)
def layer_norm(
    ctx: Context,
    dy: Tensor | None,
    d_mean: Tensor | None,
    d_rstd: Tensor | None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> tuple[Tensor, Tensor, Tensor]:
    x, scale, dtype = widened(ctx.inputs[0]), widened(ctx.inputs[1]), ctx.inputs[0].dtype
    axes = range(axis, 0 if axis < 0 else x.rank)

    def statistics(x: Tensor) -> list[Tensor]:
        mean, variance = moments(x, axes)
        return [mean, op.Reciprocal(op.Sqrt(variance + epsilon))]

    def with_statistics(*inputs: Tensor) -> list[Tensor]:
        return [op.LayerNormalization(*inputs, **ctx.node.attrs), *statistics(inputs[0])]

    if dtype == stash_type == DataType.FLOAT:
        outputs = composite("LayerNorm", with_statistics, *ctx.inputs, axis=axis, epsilon=epsilon)
        ctx.replace_outputs(outputs[: len(ctx.outputs)])
        _, mean, rstd = outputs
    else:
        mean, rstd = statistics(x)

    dy = zeros_like(ctx.inputs[0]) if dy is None else dy
    centred, scaled = x - mean, widened(dy) * rstd
    direct = scaled * scale
    shift, tilt = direct.mean(axes, keepdims=True), (direct * centred).mean(axes, keepdims=True)
    if d_mean is not None:
        shift -= d_mean.cast(x.dtype) / count(x, axes, x.dtype)
    if d_rstd is not None:
        tilt += d_rstd.cast(x.dtype) * rstd / count(x, axes, x.dtype)
    dx = direct - shift - centred * (tilt * rstd * rstd)
    return dx.cast(dtype), (scaled * centred).cast(dtype), dy


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


def _channel_sums(dy: Tensor, centred: Tensor, like: Tensor) -> list[Tensor]:
    """The sums of dy and of dy (x - mean). Taking the mean out afterwards would cancel."""
    return [t.sum(_all_but_channels(centred)).reshape_like(like) for t in (dy, dy * centred)]


@gradient("BatchNormalization")
def batch_norm_inference(ctx: Context, dy: Tensor, *_: None, epsilon: float) -> list[Tensor]:
    dy, x = widened(dy), widened(ctx.inputs[0])
    scale, _bias, mean, variance = (t.cast(x.dtype) for t in ctx.inputs[1:])
    rstd = op.Reciprocal(op.Sqrt(variance + epsilon))
    gain = scale * rstd
    d_bias, moment = _channel_sums(dy, x - per_channel(mean, x), mean)
    d_scale = moment * rstd
    grads = dy * per_channel(gain, x), d_scale, d_bias, -d_bias * gain, d_scale * gain * rstd * -0.5
    return [grad.cast(t.dtype) for grad, t in zip(grads, ctx.inputs, strict=True)]


@lowering("BatchNormalization", when="always")
def batch_norm_training(
    ctx: NodeContext,
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> list[Tensor] | None:
    """The runtime's own kernel overwrites its inputs on the CPU, and does not load on CUDA."""
    if not training_mode:
        return None
    wide = widened(x if x.rank > 1 else x.unsqueeze(1))
    scale, bias, old_mean, old_variance = (t.cast(wide.dtype) for t in parameters)
    normalize = partial(_normalized_by_batch, epsilon=epsilon)
    y, mean, variance = composite("BatchNorm", normalize, wide, scale, bias, epsilon=epsilon)
    n = count(wide, _all_but_channels(wide), wide.dtype)
    unbiased = variance * (n / op.Max(n - 1, 1))  # as PyTorch keeps it
    running = [
        (old * momentum + new * (1 - momentum)).cast(parameters[-1].dtype)
        for old, new in ((old_mean, mean), (old_variance, unbiased))
    ]
    return [y.cast(x.dtype).reshape_like(x), *running]


def _normalized_by_batch(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    axes = _all_but_channels(x)
    centred = x - per_channel(mean := x.mean(axes), x)  # as its gradient spells it, to share it
    variance = (centred * centred).mean(axes)
    y = _normalized(centred, scale, bias, variance, epsilon)
    return [y, *(t.assume(scale.spec.shape) for t in (mean, variance))]


def _normalized(
    centred: Tensor, scale: Tensor, bias: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """The inference kernel scales and shifts in one pass."""
    mean = zeros_like(variance)
    return op.BatchNormalization(centred, scale, bias, mean, variance, epsilon=epsilon)


@gradient("BatchNorm", domain=COMPOSITE, materialize_grads=False)
def batch_norm(
    ctx: Context,
    dy: Tensor | None,
    d_mean: Tensor | None,
    d_variance: Tensor | None,
    *,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (x, scale, _), (_, mean, variance) = ctx.inputs, ctx.outputs
    dy = zeros_like(x) if dy is None else dy
    rstd = op.Reciprocal(op.Sqrt(variance + epsilon))
    gain, n = scale * rstd, count(x, _all_but_channels(x), x.dtype)
    d_bias, moment = _channel_sums(dy, centred := x - per_channel(mean, x), mean)
    d_scale = moment * rstd
    tilt, shift = -gain * d_scale, -gain * d_bias
    if d_mean is not None:
        shift += d_mean
    if d_variance is not None:
        tilt += 2 * d_variance / rstd
    indirect = _normalized(centred, tilt / n, shift / n, variance, epsilon)  # by the statistics
    return dy * per_channel(gain, x) + indirect, d_scale, d_bias
