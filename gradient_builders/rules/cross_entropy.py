"""Softmax and negative log likelihood as one step, which needs no one-hot tensor."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import compress
from operator import add
from typing import NamedTuple

from gradient_builders.core import COMPOSITE, Context, Tensor, composite, gradient, op, scatter_add

PER_ROW = 3
"""How many inputs come with the logits: `labels`, `ignored` and `factors`."""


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


class Term(NamedTuple):
    """One of the matmuls whose sum the logits are: a layer's own, or its adapter's."""

    x: Tensor
    w: Tensor
    is_transposed: bool

    @property
    def matrix(self) -> Tensor:
        return self.w.mT if self.is_transposed else self.w


def linear_cross_entropy(
    per_row: Sequence[Tensor], terms: Sequence[Term], bias: Sequence[Tensor]
) -> Tensor:
    """`cross_entropy` of a linear layer's output, which a native kernel never holds whole.

    `per_row` are its `labels`, `ignored` and `factors`, as vectors. `bias` has one vector or none.
    """
    layer = [*(matrix for term in terms for matrix in (term.x, term.w)), *bias]
    transposed = tuple(term.is_transposed for term in terms)
    return _with_gradients([*per_row, *layer], transposed, (False,) * len(layer))[0]


def split_layer(
    inputs: Sequence[Tensor], transposed: Sequence[bool]
) -> tuple[list[Term], Sequence[Tensor]]:
    """The terms and the bias among the inputs of a LinearCrossEntropy."""
    layer = inputs[PER_ROW:]
    terms = list(map(Term, layer[::2], layer[1::2], transposed))
    return terms, layer[2 * len(terms) :]


@gradient("LinearCrossEntropy", domain=COMPOSITE)
def linear_cross_entropy_gradient(
    ctx: Context, dy: Tensor, *, transposed: tuple[bool, ...]
) -> list[Tensor | None]:
    """The loss is one number, so the forward pass can work out the gradients but for `dy`."""
    wanted = ctx.needs_input_grad[PER_ROW : len(ctx.inputs)]
    loss, *found = _with_gradients(ctx.inputs, transposed, wanted)
    ctx.replace_outputs([loss])
    grads = iter(found)
    labels, ignored = (vector.unsqueeze(1) for vector in ctx.inputs[:2])
    logits = _logits(*split_layer(ctx.inputs, transposed))
    d_factors = _log_likelihood(logits, labels, ignored, 1).squeeze(1) * dy
    return [None, None, d_factors, *(next(grads) * dy if wants else None for wants in wanted)]


def _with_gradients(
    inputs: Sequence[Tensor], transposed: tuple[bool, ...], wanted: tuple[bool, ...]
) -> tuple[Tensor, ...]:
    name = "LinearCrossEntropyWithGradients" if any(wanted) else "LinearCrossEntropy"
    definition = partial(_loss_and_gradients, transposed, wanted)
    return composite(name, definition, *inputs, transposed=transposed, wanted=wanted)


def _loss_and_gradients(
    transposed: tuple[bool, ...], wanted: tuple[bool, ...], *inputs: Tensor
) -> list[Tensor]:
    labels, ignored, factors = (vector.unsqueeze(1) for vector in inputs[:PER_ROW])
    terms, bias = split_layer(inputs, transposed)
    logits = _logits(terms, bias)
    d_logits, grads = _logits_gradient(logits, labels, factors, 1), []
    for term in terms:
        dw = d_logits.mT @ term.x if term.is_transposed else term.x.mT @ d_logits
        grads += [d_logits @ term.matrix.mT, dw]
    loss = (_log_likelihood(logits, labels, ignored, 1) * factors).sum()
    return [loss, *compress([*grads, d_logits.sum(0)], wanted)]


def _logits(terms: Sequence[Term], bias: Sequence[Tensor]) -> Tensor:
    return reduce(add, [*(term.x @ term.matrix for term in terms), *bias])


def _logits_gradient(logits: Tensor, labels: Tensor, at_label: Tensor, axis: int) -> Tensor:
    # This LogSoftmax is the forward pass's, once equal nodes are shared.
    everywhere = op.Exp(op.LogSoftmax(logits, axis=axis)) * -at_label
    return scatter_add(everywhere, labels, at_label, axis)


def _log_likelihood(logits: Tensor, labels: Tensor, ignored: Tensor, axis: int) -> Tensor:
    picked = op.GatherElements(op.LogSoftmax(logits, axis=axis), labels, axis=axis)
    return op.Where(ignored, 0.0, picked)  # a factor of zero would not hide a logit of -inf
