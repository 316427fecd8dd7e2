"""Telling the rows of a batch apart by their embeddings."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradient_builders.core import Tensor, arange, op
from ortgrad.arguments import require_positive
from ortgrad.losses.classification import CrossEntropy
from ortgrad.losses.embeddings import OnEmbeddings, unit
from ortgrad.losses.objective import ExampleSpec, LossContext, Objective, Target, nonzero


@dataclass(frozen=True, kw_only=True)
class Contrastive(OnEmbeddings):
    """Cross entropy over the cosine similarities of the rows in a batch.

    Rows with the same integer target belong together, and a row without a partner only serves as a
    negative: the supervised contrastive loss, or SimCLR's if the target numbers pairs.

    Attributes:
        temperature: What similarities are divided by.
        paired_with: A second output. Each row then belongs to the same row of that one, in both
            directions as in CLIP, and there is no target.
    """

    temperature: float = 0.05
    paired_with: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("temperature", self.temperature)

    @property
    def example(self) -> ExampleSpec:
        has_target = self.paired_with is None
        return ExampleSpec(has_target=has_target, split_pairs=has_target, interacts=True)

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        return self, unit(super().prepared(output)[1])

    def bind(self, ctx: LossContext) -> Objective:
        if self.paired_with is None:
            return super().bind(ctx)
        second = self._pooled(ctx.tensor(self.paired_with), ctx)
        sides = self.input(ctx), second
        a, b = (ctx.real_rows(self.prepared(side)[1]) for side in sides)
        similarity, partner = self._similarity(a, b), _row_numbers(a)
        across, down = (CrossEntropy(axis=axis).objective(similarity, partner) for axis in (1, 0))
        return replace(across, loss=0.5 * (across.loss + down.loss))

    def target(self, scores: Tensor) -> Target:
        return Target(np.int64, scores.shape[:1])

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
        itself = _pairs_equal(_row_numbers(scores))
        together = (_pairs_equal(target) & ~itself).cast(scores.dtype)
        similarity = op.Where(itself, -1e30, self._similarity(scores, scores))
        partners = together.sum(1)
        losses = -(op.LogSoftmax(similarity, axis=1) * together).sum(1) / op.Max(partners, 1.0)
        anchors = (partners > 0).cast(scores.dtype).sum()
        hits = op.GatherElements(together, op.ArgMax(similarity, axis=1), axis=1).sum()
        return Objective(losses.sum() / nonzero(anchors), anchors, {"accuracy": (hits, anchors)})

    def _similarity(self, a: Tensor, b: Tensor) -> Tensor:
        return op.Gemm(a, b, transB=1, alpha=1 / self.temperature)


def _row_numbers(x: Tensor) -> Tensor:
    return arange(x.size(0))


def _pairs_equal(x: Tensor) -> Tensor:
    return x.unsqueeze(1).equal(x.unsqueeze(0))
