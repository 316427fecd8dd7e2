"""What a language model, and its reference, make of the tokens that it is shown."""

import numpy as np

from gradient_builders.core import DataType, Tensor, full, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from gradient_builders.rules.cross_entropy import log_probabilities
from ortgrad.losses.objective import IGNORED, LossContext, Target
from ortgrad.losses.unpadded import without_repeated_tokens


def token_labels(ctx: LossContext, *, is_optional: bool = False) -> Tensor:
    """The target [rows, length]: each token's own id, or `IGNORED` where it does not count."""
    logits = ctx.output()
    if not logits.has_rank or logits.rank != 3:
        raise OrtgradError(
            "This loss needs a language model's logits, of the shape [batch, tokens, vocabulary], "
            f"but {logits.label} is {logits.spec}. Name the logits with output (--output-name)."
        )
    valid = range(size) if isinstance(size := logits.shape[-1], int) else None
    ids = _token_ids(ctx)  # to take the sizes from the logits would compute those for that alone
    wanted = Target(np.int64, ids.shape, valid, IGNORED, defaults_to_tokens=is_optional)
    labels = ctx.labels(wanted, like=ids)
    ctx.label = None  # a metric would compare it with logits that are not shifted
    return labels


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


def needed_logits(ctx: LossContext, labels: Tensor, *logits: Tensor) -> list[Tensor]:
    """The same logits wherever they predict a label, for less work if the trainer allows that."""
    ids = _token_ids(ctx)
    others = [x for x in ctx.graph.inputs.values() if x is not ids]
    if not ctx.skips_tokens or any(isinstance(size, int) for size in ids.shape):
        return [*logits]
    per_token = [ids]
    for x in others:
        if x.name == "position_ids" and x.rank == 3 and isinstance(x.shape[0], int):
            per_token += x  # one for each axis of an image
        elif x.has_rank and x.rank == 2:
            per_token.append(x)
        else:
            return [*logits]
    return without_repeated_tokens(logits, per_token, ~next_labels(labels).equal(IGNORED))


def _token_ids(ctx: LossContext) -> Tensor:
    inputs = ctx.graph.inputs
    ids = inputs.get("input_ids", next(iter(inputs.values())))
    if ids.is_float or not ids.has_rank or ids.rank != 2:
        raise OrtgradError(
            f"This loss needs a model that reads token ids [batch, tokens], and {ids.label} is "
            f"{ids.spec}. Name that input input_ids."
        )
    return ids
