"""RMSNorm and LayerNorm over the last axis, as exporters spell them out."""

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
from gradient_builders.core.matching import Named, call

_X = Named("x")
_MEAN_SQUARE = call("ReduceMean", _X**2 | _X * _X, Named("axes")).named("mean") + Named("epsilon")
_RMS = call("Sqrt", _MEAN_SQUARE)
_BY_RMS = _X / _RMS | _X * (call("Reciprocal", _RMS) | call("Div", 1, _RMS) | _MEAN_SQUARE**-0.5)

_CENTRED = _X - call("ReduceMean", _X, Named("axes")).named("mean")
_NORMALIZED = call("DivideByRms", _CENTRED, domain=COMPOSITE).named("normalized")
_LAYER_NORM = _NORMALIZED * Named("scale") + Named("bias")


def _over_last_axis(found: dict[str, Tensor]) -> bool:
    x, mean, axes = found["x"], found["mean"].node, found["axes"].value
    if not x.has_rank or mean is None or axes is None:
        return False
    return bool(mean.attr("keepdims")) and axes.tolist() in ([-1], [x.rank - 1])


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return op.Reciprocal(op.Sqrt((x * x).mean(-1, keepdims=True) + epsilon))


@pattern("Mul", "Div")
def divide_by_rms(ctx: PatternContext, *_: Tensor) -> tuple[Tensor, ...] | None:
    found = _BY_RMS.match(ctx)
    if not found or not _over_last_axis(found) or not found["x"].same_shape(ctx.outputs[0]):
        return None
    if (epsilon := ctx.number(found["epsilon"])) is None:
        return None
    return composite(
        "DivideByRms", lambda x: [x * _inverse_rms(x, epsilon)], found["x"], epsilon=epsilon
    )


@gradient("DivideByRms", domain=COMPOSITE)
def divide_by_rms_gradient(ctx: Context, dy: Tensor, *, epsilon: float) -> Tensor:
    y = ctx.outputs[0]
    return (dy - y * (dy * y).mean(-1, keepdims=True)) * _inverse_rms(ctx.inputs[0], epsilon)


@pattern("Add")
def layer_norm(ctx: PatternContext, *_: Tensor) -> Tensor | None:
    found = _LAYER_NORM.match(ctx)
    if not found or not _over_last_axis(found):
        return None
    x, scale, bias, rms = found["x"], found["scale"], found["bias"], found["normalized"].node
    # The operator keeps its statistics in float32 whatever its input is.
    if rms is None or x.dtype != DataType.FLOAT:
        return None
    if not scale.spec.shape == bias.spec.shape == x.shape[-1:]:
        return None
    return op.LayerNormalization(x, scale, bias, epsilon=rms.attr("epsilon"))
