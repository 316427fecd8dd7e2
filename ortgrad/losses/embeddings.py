"""Losses on embeddings, where each text of a pair or a triplet is a row of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, cast, get_args

import numpy as np

from gradient_builders.core import Tensor, arange, emitting, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from ortgrad.arguments import check_count, require, require_choice, require_positive
from ortgrad.losses.classification import CrossEntropy
from ortgrad.losses.duplicates import pairs_equal, text_hashes
from ortgrad.losses.fitting import fitted
from ortgrad.losses.objective import (
    IGNORED,
    ExampleSpec,
    Loss,
    LossContext,
    Objective,
    Predictions,
    Split,
    Target,
)
from ortgrad.losses.regression import MSE

Pooling = Literal["mean", "first", "last", "max", "mean_sqrt_len", "weighted_mean"]

_POOLED, _TOKENS = ("sentence_embedding",), ("token_embeddings", "last_hidden_state")


def pool(tokens: Tensor, mask: Tensor | None = None, pooling: Pooling = "mean") -> Tensor:
    """One vector for each row of [batch, tokens, features], from the tokens that `mask` marks."""
    require_choice("pooling", pooling, get_args(Pooling))
    x = widened(tokens)
    if mask is None:
        mask = op.Expand(1, x.sizes[:2])
    weights = fitted(mask.cast(x.dtype), x.sizes[:2]).unsqueeze(2)
    if pooling == "weighted_mean":  # by each token's place among the real ones
        weights *= weights.cumsum(1)
    if pooling in ("mean", "weighted_mean", "mean_sqrt_len"):
        total = op.Max(weights.sum(1), 1.0)
        return (x * weights).sum(1) / (op.Sqrt(total) if pooling == "mean_sqrt_len" else total)
    if pooling == "max":
        return op.Where(weights > 0, x, -1e9).max(1)
    place = op.ArgMax(weights, axis=1, select_last_index=int(pooling == "last"))
    return op.GatherND(x, place[:, 0], batch_dims=1)


def unit(x: Tensor) -> Tensor:
    return x / op.Sqrt(op.Max((x * x).sum(-1, keepdims=True), 1e-24))


def rows_in(block: Tensor | None, x: Tensor) -> Tensor:
    return x if block is None else op.Gather(x, block)


@dataclass(frozen=True, kw_only=True)
class OnEmbeddings(Loss):
    """A loss that pools an output with a vector for each token. The model stays as it is.

    Attributes:
        pooling: By default the one that the model is served with, or else "mean".
    """

    pooling: Pooling | None = None

    def __post_init__(self) -> None:
        if self.pooling is not None:
            require_choice("pooling", self.pooling, get_args(Pooling))

    def input(self, ctx: LossContext) -> Tensor:
        settings = ctx.settings
        served: tuple[str, ...] = _TOKENS if self.pooling else _POOLED
        if settings.pooling or settings.unpoolable:
            served += _TOKENS
        if ctx.output_name is None:
            ctx.output_name = next((name for name in served if name in ctx.graph.outputs), None)
        y = self._pooled(ctx.output(), ctx)
        if self.pooling and "pooling" not in ctx.resolved and y.rank == 2:
            raise OrtgradError(
                f"{y.label} is {y.spec}, one embedding for each row already. Leave out pooling, or "
                "name a tensor with a vector for each token with output."
            )
        return y

    def _pooled(self, y: Tensor, ctx: LossContext) -> Tensor:
        if y.rank != 3:
            return y
        if self.pooling is None and (reason := ctx.settings.unpoolable):
            raise OrtgradError(
                f"The model's embedding is not just {y.label}, pooled: {reason.rstrip('.')}. "
                "Export the model with its pooled output, or give the loss a pooling to train."
            )
        ctx.resolved["pooling"] = pooling = self.pooling or ctx.settings.pooling or "mean"
        mask = ctx.real_tokens(y)
        ctx.counts_padding &= pooling != "first"
        has_rows_second = y.shape[0] != ctx.graph.batch_size == y.shape[1]
        if has_rows_second or (mask is not None and mask.shape[2] != 1):
            raise OrtgradError(
                f"{y.label} is {y.spec}, and pooling needs [batch, tokens, features]. Name a "
                "pooled tensor with output, or call ortgrad.losses.pool in a loss function."
            )
        return pool(y, None if mask is None else mask.squeeze(2), cast(Pooling, pooling))

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        if output.rank != 2:
            raise OrtgradError(
                f"{type(self).__name__} needs one embedding for each row, but {output.label} is "
                f"{output.spec}. Pool it with ortgrad.losses.pool, or name another with output."
            )
        return self, widened(output)


@dataclass(frozen=True, kw_only=True)
class Comparing(OnEmbeddings):
    """A loss that compares embeddings: whole, or each of their Matryoshka prefixes.

    Attributes:
        matryoshka_dims: The loss is summed over embeddings that are cut to each of these sizes and
            normalized, as in Sentence Transformers' `MatryoshkaLoss`.
        matryoshka_weights: A factor for each size. By default 1.
    """

    matryoshka_dims: Sequence[int] | None = None
    matryoshka_weights: Sequence[float] | None = None

    compare: ClassVar[Callable[..., Objective]]
    """The loss at one size, of `scores`, and by keyword of the target and the operands."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes, weights = self.matryoshka_dims, self.matryoshka_weights
        if sizes is not None:
            require(np.ndim(sizes) == 1 and len(sizes) > 0, "matryoshka_dims", sizes, "a list")
            for size in sizes:
                check_count("each of matryoshka_dims", size)
            object.__setattr__(self, "matryoshka_dims", tuple(map(int, sizes)))
        if weights is not None:
            fits = np.ndim(weights) == 1 and len(weights) == len(self.matryoshka_dims or ()) > 0
            require(fits, "matryoshka_weights", weights, "one for each of matryoshka_dims")
            for weight in weights:
                require_positive("each of matryoshka_weights", weight)
            object.__setattr__(self, "matryoshka_weights", tuple(map(float, weights)))

    def objective(self, scores: Tensor, target: Tensor | None = None, **more: Tensor) -> Objective:
        tensors = self.given(scores, target=target, **more) | {"scores": scores}
        split = Split(tensors, self.objective)
        if (sizes := self.matryoshka_dims) is None:
            return replace(self.compare(**tensors), split=split)
        if isinstance(width := scores.shape[1], int) and max(sizes) > width:
            raise OrtgradError(
                f"matryoshka_dims has {max(sizes)}, and an embedding only {width} features. Give "
                f"sizes up to {width}."
            )
        embeddings = {key: x for key, x in tensors.items() if x.is_float and key != "target"}
        parts = {
            size: self.compare(**tensors | {n: unit(x[:, :size]) for n, x in embeddings.items()})
            for size in sizes
        }
        weights = self.matryoshka_weights or [1.0] * len(sizes)
        first, *others = (parts[size].loss * w for size, w in zip(sizes, weights, strict=True))
        return replace(parts[max(sizes)], loss=sum(others, first), split=split)


@dataclass(frozen=True, kw_only=True)
class OnGroups(Comparing):
    """Each example is `texts` rows that follow one another."""

    texts: int | None

    @property
    def example(self) -> ExampleSpec:
        return ExampleSpec(rows=self.texts or 2)

    def _parts(self, x: Tensor) -> list[Tensor]:
        """The first rows of all examples, the second rows, and so on."""
        rows = self.example.rows
        grouped = x.reshape(-1, rows, *x.sizes[1:])
        return [grouped[:, place] for place in range(rows)]

    def _require_texts(self, rows: int) -> None:
        require(self.texts == rows, "texts", self.texts, str(rows))


@dataclass(frozen=True, kw_only=True)
class CosineSimilarity(OnGroups):
    """The squared error of each pair's cosine. Both of its rows have its score as their target."""

    texts: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_texts(2)

    def target(self, scores: Tensor) -> Target:
        return Target(scores.dtype.numpy(), scores.shape[:1])

    def compare(self, scores: Tensor, target: Tensor) -> Objective:
        (a, b), (wanted, _) = self._parts(unit(scores)), self._parts(target)
        cosine = (a * b).sum(1)
        return replace(MSE().objective(cosine, wanted), predictions=Predictions(cosine, wanted))


@dataclass(frozen=True, kw_only=True)
class _Unlabelled(OnGroups):
    @property
    def example(self) -> ExampleSpec:
        return replace(super().example, has_target=False)

    def __call__(self, output: Tensor, target: Tensor | None = None) -> Tensor:
        return self.objective(self.prepared(output)[1]).loss


@dataclass(frozen=True, kw_only=True)
class MultipleNegatives(_Unlabelled):
    """Cross entropy of each anchor's cosine with its positive, among those of the whole batch.

    Attributes:
        temperature: What cosines are divided by.
        texts: The rows of an example: an anchor, its positive and any hard negatives. By default
            as many as the data's records have texts, or else 2.
        mask_duplicates: Whether an anchor's negatives leave out copies of it and of its positive,
            and the positives of the same anchor in other examples.
    """

    temperature: float = 0.05
    texts: int | None = None
    mask_duplicates: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("temperature", self.temperature)
        if self.texts is not None:
            check_count("texts", self.texts, least=2)

    @property
    def example(self) -> ExampleSpec:
        return replace(super().example, interacts=True)

    def operands(self, ctx: LossContext, scores: Tensor) -> dict[str, Tensor]:
        if not ctx.follows_data:
            return {}
        texts = None if self.texts else ctx.example_rows("texts", least=2)
        return self.given(scores, texts=texts, hashes=text_hashes(ctx.graph))

    def compare(
        self,
        scores: Tensor,
        texts: Tensor | None = None,
        hashes: Tensor | None = None,
        block: Tensor | None = None,
    ) -> Objective:
        """`block` holds the rows whose loss is wanted, if not all are."""
        scores = unit(scores)
        if texts is None and hashes is None and block is None:
            anchors, *others = self._parts(scores)
            similarity = anchors @ op.Concat(*others, axis=0).T / self.temperature
            return CrossEntropy(axis=1).objective(similarity, arange(anchors.size(0)))
        # All rows meet all, so that no shape depends on a value, as a CUDA graph requires.
        count, row = self.example.rows if texts is None else texts, arange(scores.size(0))
        place = row - op.Div(row, count) * count  # Mod would check its divisor on the host
        with emitting(name="loss/the batch must hold whole examples"):  # the runtime's error
            last = op.Gather(row, row - place + count - 1)
        # A GPU gathers 0 from outside a tensor. That row is an anchor, so the loss is infinite.
        is_anchor, positive = place.equal(0), rows_in(block, op.Max(last - count + 2, 0))
        excluded = is_anchor
        if hashes is not None:
            # An example with fewer negatives than the others is filled up with its last text.
            excluded |= (place > 1) & hashes.equal(op.Gather(hashes, op.Max(row - 1, 0)))
        if hashes is not None and self.mask_duplicates:
            anchor, answer = rows_in(block, hashes), op.Gather(hashes, positive)
            answers_it = pairs_equal(anchor, op.Gather(hashes, row - place)) & place.equal(1)
            is_copy = pairs_equal(anchor, hashes) | pairs_equal(answer, hashes)
            excluded |= (is_copy | answers_it) & ~pairs_equal(positive, row)
        similarity = rows_in(block, scores) @ scores.T / self.temperature
        labels = op.Where(rows_in(block, is_anchor), positive, IGNORED)
        return CrossEntropy(axis=1).objective(op.Where(excluded, -math.inf, similarity), labels)


@dataclass(frozen=True, kw_only=True)
class Triplet(_Unlabelled):
    """PyTorch's triplet margin loss, of an anchor, a positive and a negative.

    Attributes:
        margin: By how much the positive should be the nearer.
        distance: "euclidean", or "cosine" for one minus the cosine.
    """

    margin: float = 1.0
    distance: Literal["euclidean", "cosine"] = "euclidean"
    texts: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("margin", self.margin)
        require_choice("distance", self.distance, ("euclidean", "cosine"))
        self._require_texts(3)

    def input(self, ctx: LossContext) -> Tensor:
        y = super().input(ctx)
        return unit(widened(y)) if ctx.settings.normalize else y

    def compare(self, scores: Tensor) -> Objective:
        anchors, *others = self._parts(scores)
        near, far = (self._distances(anchors, other) for other in others)
        mean = Objective.mean_of(op.Relu(near - far + self.margin))
        return replace(
            mean, metrics={"accuracy": ((near < far).cast(near.dtype).sum(), mean.weight)}
        )

    def _distances(self, a: Tensor, b: Tensor) -> Tensor:
        if self.distance == "cosine":
            return 1 - (unit(a) * unit(b)).sum(1)
        gap = a - b + 1e-6  # as in PyTorch
        return op.Sqrt((gap * gap).sum(1))
