"""Telling the rows of a batch apart by their embeddings."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gradient_builders.core import Tensor, arange, op
from ortgrad.arguments import require_positive
from ortgrad.losses.classification import CrossEntropy
from ortgrad.losses.duplicates import pairs_equal, text_hashes
from ortgrad.losses.embeddings import Comparing, rows_in, unit
from ortgrad.losses.objective import ExampleSpec, LossContext, Objective, Target, nonzero


@dataclass(frozen=True, kw_only=True)
class Contrastive(Comparing):
    """Cross entropy over the cosine similarities of the rows in a batch.

    Rows with the same integer target belong together, and a row without a partner only serves as a
    negative: the supervised contrastive loss, or SimCLR's if the target numbers pairs.

    Attributes:
        temperature: What similarities are divided by.
        paired_with: A second output. Each row then belongs to the same row of that one, in both
            directions as in CLIP, and there is no target.
        mask_duplicates: Whether a row's negatives leave out the rows with the same text.
    """

    temperature: float = 0.05
    paired_with: str | None = None
    mask_duplicates: bool = True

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
        first = self.input(ctx)
        tensors = {"scores": self.prepared(first)[1], "partners": self.prepared(second)[1]}
        tensors |= self.operands(ctx, first)
        return self.objective(**{key: ctx.real_rows(x) for key, x in tensors.items()})

    def operands(self, ctx: LossContext, scores: Tensor) -> dict[str, Tensor]:
        if not (self.mask_duplicates and ctx.follows_data):
            return {}
        hashes = text_hashes(ctx.graph, among_others=self.paired_with is not None)
        return self.given(scores, hashes=hashes)

    def target(self, scores: Tensor) -> Target:
        return Target(np.int64, scores.shape[:1])

    def compare(
        self,
        scores: Tensor,
        target: Tensor | None = None,
        partners: Tensor | None = None,
        hashes: Tensor | None = None,
        block: Tensor | None = None,
    ) -> Objective:
        """`block` holds the rows whose loss is wanted, if not all are."""

        def alike(x: Tensor) -> Tensor:
            return pairs_equal(rows_in(block, x), x)

        def similarity(a: Tensor, b: Tensor, excluded: Tensor | None) -> Tensor:
            cosines = op.Gemm(rows_in(block, a), b, transB=1, alpha=1 / self.temperature)
            return cosines if excluded is None else op.Where(excluded, -1e30, cosines)

        row = arange(scores.size(0))
        if partners is not None:
            copies = None if hashes is None else alike(hashes) & ~alike(row)
            across, down = (
                CrossEntropy(axis=1).objective(similarity(a, b, copies), rows_in(block, row))
                for a, b in ((scores, partners), (partners, scores))
            )
            return replace(across, loss=0.5 * (across.loss + down.loss))
        assert target is not None
        excluded = itself = alike(row)
        if hashes is not None:
            excluded |= alike(hashes) & ~alike(target)
        together = (alike(target) & ~itself).cast(scores.dtype)
        logits, count = similarity(scores, scores, excluded), together.sum(1)
        losses = -(op.LogSoftmax(logits, axis=1) * together).sum(1) / op.Max(count, 1.0)
        anchors = (count > 0).cast(scores.dtype).sum()
        hits = op.GatherElements(together, op.ArgMax(logits, axis=1), axis=1).sum()
        return Objective(losses.sum() / nonzero(anchors), anchors, {"accuracy": (hits, anchors)})
