"""Log-probabilities of labels, which need no one-hot tensor, and the last layer that gives them."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import compress
from operator import add
from typing import Any, NamedTuple

from gradient_builders.core import COMPOSITE, Context, Tensor, composite, gradient, op, scatter_add


def cross_entropy(
    logits: Tensor, labels: Tensor, ignored: Tensor, factors: Tensor, axis: int
) -> tuple[Tensor, ...]:
    """The sum of `factors` times each label's log-probability, and the arg-max of the logits.

    The other inputs and the arg-max have the shape of `logits` with 1 along `axis`. Where `ignored`
    is set, the label must still be a class and its factor zero, and the arg-max is -1.
    """

    def definition(x: Tensor, labels: Tensor, ignored: Tensor, factors: Tensor) -> list[Tensor]:
        log_p, argmax = _per_label(x, labels, ignored, axis)
        return [(log_p * factors).sum(), argmax]

    return composite("CrossEntropy", definition, logits, labels, ignored, factors, axis=axis)


@gradient("CrossEntropy", domain=COMPOSITE, wrt=[0, 3])
def cross_entropy_gradient(
    ctx: Context, dy: Tensor, _d_argmax: None, *, axis: int
) -> tuple[Tensor, Tensor]:
    logits, labels, ignored, factors = ctx.inputs

    def definition(x: Tensor, labels: Tensor, d_log_p: Tensor) -> list[Tensor]:
        return [_logits_gradient(x, labels, d_log_p, axis)]

    (dx,) = composite("CrossEntropyGradient", definition, logits, labels, factors * dy, axis=axis)
    return dx, _per_label(logits, labels, ignored, axis)[0] * dy


def log_probabilities(logits: Tensor, labels: Tensor, ignored: Tensor) -> tuple[Tensor, ...]:
    """Each label's log-probability along the last axis, and the arg-max: 0 and -1 if `ignored`.

    The other inputs and the results have the shape of `logits` with 1 along that axis.
    """

    def definition(x: Tensor, labels: Tensor, ignored: Tensor) -> list[Tensor]:
        return _per_label(x, labels, ignored, -1)

    return composite("LogProbabilities", definition, logits, labels, ignored)


class Term(NamedTuple):
    """One of the matmuls whose sum the logits are: a layer's own, or its adapter's."""

    x: Tensor
    w: Tensor
    is_transposed: bool

    @property
    def matrix(self) -> Tensor:
        return self.w.mT if self.is_transposed else self.w


class LastLayer(NamedTuple):
    """A linear layer with a label for each row. Its native kernel never holds the whole logits.

    The logits are `scale * z`, or with a soft cap `cap * tanh(scale * z)`, of the layer's result z.
    """

    labels: Tensor
    ignored: Tensor
    terms: Sequence[Term]
    bias: Sequence[Tensor]  # one vector, or none
    scale: float = 1.0
    cap: float = 0.0

    @staticmethod
    def of(inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> "LastLayer":
        labels, ignored, *rest = inputs
        terms = list(map(Term, rest[::2], rest[1::2], attrs["transposed"]))
        bias = rest[2 * len(terms) :]
        return LastLayer(labels, ignored, terms, bias, attrs["scale"], attrs["cap"])

    @property
    def inputs(self) -> list[Tensor]:
        factors = (factor for term in self.terms for factor in (term.x, term.w))
        return [self.labels, self.ignored, *factors, *self.bias]

    @property
    def attrs(self) -> dict[str, Any]:
        transposed = tuple(term.is_transposed for term in self.terms)
        return {"transposed": transposed, "scale": self.scale, "cap": self.cap}

    def log_probabilities(self) -> tuple[Tensor, ...]:
        """Each label's log-probability and each row's arg-max: 0 and -1 if the row is ignored."""

        def definition(*inputs: Tensor) -> list[Tensor]:
            return self.of(inputs, self.attrs)._outputs()

        return composite("LastLayer", definition, *self.inputs, **self.attrs)

    def cross_entropy(self, factors: Tensor) -> tuple[Tensor, ...]:
        """The special case of a weighted sum, whose cotangents are known in the forward pass."""

        def definition(factors: Tensor, *inputs: Tensor) -> list[Tensor]:
            log_p, argmax = self.of(inputs, self.attrs).log_probabilities()
            return [(log_p * factors).sum(), argmax]

        return composite("LastLayerLoss", definition, factors, *self.inputs, **self.attrs)

    def with_gradients(self, d_log_p: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """The two results of `log_probabilities`, then a gradient for each `wanted` input."""

        def definition(d_log_p: Tensor, *inputs: Tensor) -> list[Tensor]:
            layer = self.of(inputs, self.attrs)
            return [*layer._outputs(), *compress(layer._gradients(d_log_p), wanted[2:])]

        attrs = {**self.attrs, "wanted": tuple(wanted[2:])}
        outputs = iter(composite("LastLayerGradient", definition, d_log_p, *self.inputs, **attrs))
        return [next(outputs) if wants else None for wants in (True, True, *wanted)]

    def _logits(self) -> Tensor:
        z = reduce(add, [*(term.x @ term.matrix for term in self.terms), *self.bias])
        z = z if self.scale == 1 else z * self.scale
        return op.Tanh(z) * self.cap if self.cap else z

    def _outputs(self) -> list[Tensor]:
        columns = _per_label(self._logits(), self.labels.unsqueeze(1), self.ignored.unsqueeze(1), 1)
        return [column.squeeze(1) for column in columns]

    def _gradients(self, d_log_p: Tensor) -> list[Tensor]:
        labels, d_log_p, grads = self.labels.unsqueeze(1), d_log_p.unsqueeze(1), []
        logits = self._logits()
        d_logits = _logits_gradient(logits, labels, d_log_p * self.scale, 1)
        if self.cap:
            d_logits *= self.cap - logits * logits / self.cap
        for term in self.terms:
            dw = d_logits.mT @ term.x if term.is_transposed else term.x.mT @ d_logits
            grads += [d_logits @ term.matrix.mT, dw]
        return [*grads, d_logits.sum(0)]


@gradient("LastLayer", domain=COMPOSITE)
def last_layer_gradient(ctx: Context, d_log_p: Tensor, _d_argmax: None) -> list[Tensor | None]:
    """The backward pass computes the logits again, but only of rows that have a cotangent."""
    layer = LastLayer.of(ctx.inputs, ctx.node.attrs)
    d_log_p = op.Where(layer.ignored, 0.0, d_log_p)
    layer = layer._replace(ignored=d_log_p.equal(0.0))
    return layer.with_gradients(d_log_p, ctx.needs_input_grad)[2:]


@gradient("LastLayerLoss", domain=COMPOSITE)
def last_layer_loss_gradient(ctx: Context, dy: Tensor, _d_argmax: None) -> list[Tensor | None]:
    """The loss is one number, so the forward pass finds the gradients, up to the factor `dy`."""
    factors, *inputs = ctx.inputs
    layer = LastLayer.of(inputs, ctx.node.attrs)
    log_p, argmax, *grads = layer.with_gradients(factors, ctx.needs_input_grad[1:])
    assert log_p is not None and argmax is not None
    ctx.replace_outputs([(log_p * factors).sum(), argmax])
    return [None if grad is None else grad * dy for grad in (log_p, *grads)]


def _per_label(logits: Tensor, labels: Tensor, ignored: Tensor, axis: int) -> list[Tensor]:
    """The log-probability and the arg-max. A factor of zero would not hide a logit of -inf."""
    log_p = op.GatherElements(op.LogSoftmax(logits, axis=axis), labels, axis=axis)
    return [op.Where(ignored, 0.0, log_p), op.Where(ignored, -1, op.ArgMax(logits, axis=axis))]


def _logits_gradient(logits: Tensor, labels: Tensor, d_log_p: Tensor, axis: int) -> Tensor:
    # This LogSoftmax is the forward pass's, once equal nodes are shared.
    everywhere = op.Exp(op.LogSoftmax(logits, axis=axis)) * -d_log_p
    return scatter_add(everywhere, labels, d_log_p, axis)
