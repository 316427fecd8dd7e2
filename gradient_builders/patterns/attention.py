"""The parts of attention that exporters decompose in a slow or unsafe way."""

from gradient_builders.core import PatternContext, Tensor, composite, op, pattern
from gradient_builders.core.matching import Named, call
from gradient_builders.formulas import masked_softmax

_SOFTMAX = call("Softmax", Named("x")).named("softmax")
_NAN_TO_ZERO = call("Where", call("IsNaN", _SOFTMAX), 0, _SOFTMAX)


@pattern("Where")
@pattern("Where", kernels=("cpu", "cuda"))  # a whole attention is recognised from it
def safe_softmax(ctx: PatternContext, *_: Tensor) -> tuple[Tensor, ...] | None:
    """A softmax that gives 0 for a fully masked row. Node by node, its gradient would be NaN.

    As one node it has the rule of Softmax.
    """
    found = _NAN_TO_ZERO.match(ctx)
    if not found or not (softmax := found["softmax"].node):
        return None
    x, axis = found["x"], softmax.attr("axis")
    if x.has_rank and not x.same_shape(ctx.outputs[0]):
        return None
    if axis == -1 and (masked := _scores_and_mask(ctx, x)):
        return (masked_softmax(*masked),)

    def definition(x: Tensor) -> list[Tensor]:
        y = op.Softmax(x, axis=axis)
        return [op.Where(op.IsNaN(y), 0, y)]

    return composite("SafeSoftmax", definition, x, axis=axis)


def _scores_and_mask(ctx: PatternContext, x: Tensor) -> tuple[Tensor, Tensor] | None:
    add = ctx.producer(x, "Add")
    scores, mask = add.inputs if add else (None, None)
    if scores is None or mask is None or not ctx.producer(scores, "MatMul"):
        return None
    return (scores, mask) if mask.has_rank and mask.rank else None
