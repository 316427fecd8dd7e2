"""The loss operators. They pick each target's score, and so need no one-hot tensor."""

from gradient_builders.core import DataType, NodeContext, Tensor, lowering, op
from gradient_builders.formulas import widened


@lowering("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    ctx: NodeContext, scores: Tensor, target: Tensor, weight: Tensor | None = None
) -> Tensor:
    ignored, reduction = ctx.attrs["ignore_index"], ctx.attrs["reduction"]
    target = target.cast(DataType.INT64)
    counts = target.equal(target) if ignored is None else ~target.equal(ignored)
    target = op.Where(counts, target, 0)
    picked = widened(op.GatherElements(scores, target.unsqueeze(1), axis=1).squeeze(1))
    losses, weights = op.Where(counts, -picked, 0), counts.cast(picked.dtype)
    if weight is not None:
        weights = op.Where(counts, op.Gather(widened(weight), target), 0)
        losses *= weights
    if reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return losses.cast(scores.dtype)


@lowering("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    ctx: NodeContext, logits: Tensor, target: Tensor, weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scores = op.LogSoftmax(logits, axis=1)
    return negative_log_likelihood(ctx, scores, target, weight), scores
