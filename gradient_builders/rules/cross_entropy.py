"""Softmax and negative log likelihood as one step, which needs no one-hot tensor."""

from functools import partial
from itertools import compress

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
        return [_logits_gradient(x, labels, at_label, axis)]

    (dx,) = composite("CrossEntropyGradient", definition, logits, labels, factors * dy, axis=axis)
    return dx, _log_likelihood(logits, labels, ignored, axis) * dy


def linear_cross_entropy(*inputs: Tensor, is_transposed: bool) -> Tensor:
    """`cross_entropy` of a linear layer's output, which a native kernel never holds whole.

    The inputs are a matrix and the layer's weights, then vectors: `labels`, `ignored`, `factors`
    and perhaps a bias.
    """
    return _with_gradients(inputs, is_transposed, (False, False, False))[0]


@gradient("LinearCrossEntropy", domain=COMPOSITE, wrt=[0, 1, 4, 5])
def linear_cross_entropy_gradient(
    ctx: Context, dy: Tensor, *, is_transposed: bool
) -> list[Tensor | None]:
    """The loss is one number, so the forward pass can work out the gradients but for `dy`."""
    x, w, labels, ignored, _, *bias = ctx.inputs
    wanted = (*ctx.needs_input_grad[:2], bool(bias) and ctx.needs_input_grad[5])
    loss, *found = _with_gradients(ctx.inputs, is_transposed, wanted)
    ctx.replace_outputs([loss])
    grads = iter(found)
    dx, dw, d_bias = (next(grads) * dy if is_wanted else None for is_wanted in wanted)
    logits = op.Gemm(x, w, *bias, transB=int(is_transposed))
    d_factors = _log_likelihood(logits, labels.unsqueeze(1), ignored.unsqueeze(1), 1).squeeze(1)
    return [dx, dw, d_factors * dy, d_bias][: 3 + len(bias)]


def _with_gradients(
    inputs: tuple[Tensor, ...], is_transposed: bool, wanted: tuple[bool, ...]
) -> tuple[Tensor, ...]:
    name = "LinearCrossEntropyWithGradients" if any(wanted) else "LinearCrossEntropy"
    definition = partial(_loss_and_gradients, is_transposed, wanted)
    return composite(name, definition, *inputs, is_transposed=is_transposed, wanted=wanted)


def _loss_and_gradients(
    is_transposed: bool, wanted: tuple[bool, ...], x: Tensor, w: Tensor, *vectors: Tensor
) -> list[Tensor]:
    labels, ignored, factors = (vector.unsqueeze(1) for vector in vectors[:3])
    w = w.mT if is_transposed else w
    logits = op.Gemm(x, w, *vectors[3:])
    d_logits = _logits_gradient(logits, labels, factors, 1)
    dw = d_logits.mT @ x if is_transposed else x.mT @ d_logits
    loss = (_log_likelihood(logits, labels, ignored, 1) * factors).sum()
    return [loss, *compress([d_logits @ w.mT, dw, d_logits.sum(0)], wanted)]


def _logits_gradient(logits: Tensor, labels: Tensor, at_label: Tensor, axis: int) -> Tensor:
    # This LogSoftmax is the forward pass's, once equal nodes are shared.
    everywhere = op.Exp(op.LogSoftmax(logits, axis=axis)) * -at_label
    return scatter_add(everywhere, labels, at_label, axis)


def _log_likelihood(logits: Tensor, labels: Tensor, ignored: Tensor, axis: int) -> Tensor:
    picked = op.GatherElements(op.LogSoftmax(logits, axis=axis), labels, axis=axis)
    return op.Where(ignored, 0.0, picked)  # a factor of zero would not hide a logit of -inf
