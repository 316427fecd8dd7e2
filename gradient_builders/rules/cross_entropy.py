"""Softmax and negative log likelihood as one step, which needs no one-hot tensor."""

from gradient_builders.core import COMPOSITE, Context, Tensor, composite, gradient, op, scatter_add


def cross_entropy(
    logits: Tensor, labels: Tensor, ignored: Tensor, factors: Tensor, axis: int
) -> Tensor:
    """The sum of `factors` times the log probability of each label, so `factors` are negative.

    The other inputs have the shape of `logits` with 1 along `axis`. Where `ignored` is set, the
    label must still be a class and its factor zero.
    """

    def definition(x: Tensor, labels: Tensor, ignored: Tensor, factors: Tensor) -> list[Tensor]:
        return [(_log_likelihood(x, labels, ignored, axis) * factors).sum()]

    return composite("CrossEntropy", definition, logits, labels, ignored, factors, axis=axis)[0]


@gradient("CrossEntropy", domain=COMPOSITE, wrt=[0, 3])
def cross_entropy_gradient(ctx: Context, dy: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    logits, labels, ignored, factors = ctx.inputs

    def definition(x: Tensor, labels: Tensor, at_label: Tensor) -> list[Tensor]:
        # This LogSoftmax is the forward pass's, once equal nodes are shared.
        everywhere = op.Exp(op.LogSoftmax(x, axis=axis)) * -at_label
        return [scatter_add(everywhere, labels, at_label, axis)]

    (dx,) = composite("CrossEntropyGradient", definition, logits, labels, factors * dy, axis=axis)
    return dx, _log_likelihood(logits, labels, ignored, axis) * dy


def _log_likelihood(logits: Tensor, labels: Tensor, ignored: Tensor, axis: int) -> Tensor:
    picked = op.GatherElements(op.LogSoftmax(logits, axis=axis), labels, axis=axis)
    return op.Where(ignored, 0.0, picked)  # a factor of zero would not hide a logit of -inf
