"""What a language model, and its reference, make of the tokens that it is shown."""

import numpy as np

from gradient_builders.core import DataType, Tensor, full, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from gradient_builders.rules.cross_entropy import log_probabilities
from ortgrad.losses.objective import IGNORED, LossContext, Target


def token_labels(ctx: LossContext) -> Tensor:
    """The target [rows, length]: each token's own id, or `IGNORED` where it does not count."""
    logits = ctx.output()
    if not logits.has_rank or logits.rank != 3:
        raise OrtgradError(
            "This loss needs a language model's logits, of the shape [batch, tokens, vocabulary], "
            f"but {logits.label} is {logits.spec}. Name the logits with output (--output-name)."
        )
    valid = range(size) if isinstance(size := logits.shape[-1], int) else None
    return ctx.labels(Target(np.int64, logits.shape[:-1], valid, IGNORED))


def next_labels(labels: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """Each position's label is that of the next. Shifting the logits instead would copy them."""
    nothing_follows = full([*labels.sizes[:-1], 1], ignore_index, DataType.INT64)
    return op.Concat(labels.slice(-1, 1), nothing_follows, axis=-1).assume(labels.shape)


def token_log_probabilities(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability of each labelled token given those before it, and 0 for the others.

    The result lines up with `labels`, which are not shifted. A row's first token has 0. Native
    kernels compute only the labelled positions and never hold the logits, unless others read them.
    """
    following = next_labels(labels).unsqueeze(-1)
    ignored = following.equal(IGNORED)
    logits = widened(logits) if temperature == 1 else widened(logits) / temperature
    log_p = log_probabilities(logits, op.Where(ignored, 0, following), ignored)[0].squeeze(-1)
    first = full([*labels.sizes[:-1], 1], 0, log_p.dtype)
    return op.Concat(first, log_p.slice(-1, 0, -1), axis=-1).assume(labels.shape)
