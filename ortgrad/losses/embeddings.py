"""Losses on embeddings, where each text of a pair or a triplet is a row of its own."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from gradient_builders.core import Tensor, arange, op
from gradient_builders.errors import OrtgradError
from gradient_builders.formulas import widened
from ortgrad.arguments import require, require_choice, require_positive
from ortgrad.graph.names import attention_masks, listing
from ortgrad.losses.classification import CrossEntropy
from ortgrad.losses.fitting import fitted
from ortgrad.losses.objective import ExampleSpec, Loss, LossContext, Objective, Predictions, Target
from ortgrad.losses.regression import MSE

Pooling = Literal["mean", "first", "last", "max"]


def pool(tokens: Tensor, mask: Tensor | None = None, pooling: Pooling = "mean") -> Tensor:
    """One vector for each row of [batch, tokens, features], from the tokens that `mask` marks."""
    require_choice("pooling", pooling, get_args(Pooling))
    x = widened(tokens)
    if mask is None:
        mask = op.Expand(1, x.sizes[:2])
    weights = fitted(mask.cast(x.dtype), x.sizes[:2]).unsqueeze(2)
    if pooling == "mean":
        return (x * weights).sum(1) / op.Max(weights.sum(1), 1.0)
    if pooling == "max":
        return op.Where(weights > 0, x, -1e9).max(1)
    place = op.ArgMax(weights, axis=1, select_last_index=int(pooling == "last"))
    return op.GatherND(x, place[:, 0], batch_dims=1)


def unit(x: Tensor) -> Tensor:
    return x / op.Sqrt(op.Max((x * x).sum(-1, keepdims=True), 1e-24))


@dataclass(frozen=True, kw_only=True)
class OnEmbeddings(Loss):
    """A loss that pools an output with a vector for each token. The model stays as it is."""

    pooling: Pooling = "mean"

    def __post_init__(self) -> None:
        require_choice("pooling", self.pooling, get_args(Pooling))

    def input(self, ctx: LossContext) -> Tensor:
        if (y := ctx.output()).rank != 3:
            return y
        inputs = ctx.graph.inputs
        masks = attention_masks(inputs)
        if len(masks) > 1:
            raise OrtgradError(
                f"The model has the masks {listing(masks)}, so {y.label} cannot be pooled. Name a "
                "pooled tensor with output, or call ortgrad.losses.pool in a loss function."
            )
        return pool(y, inputs[masks[0]] if masks else None, self.pooling)

    def prepared(self, output: Tensor) -> tuple[Self, Tensor]:
        if output.rank != 2:
            raise OrtgradError(
                f"{type(self).__name__} needs one embedding for each row, but {output.label} is "
                f"{output.spec}. Pool it with ortgrad.losses.pool, or name another with output."
            )
        return self, widened(output)


@dataclass(frozen=True, kw_only=True)
class OnGroups(OnEmbeddings):
    """Each example is `texts` rows that follow one another."""

    texts: int

    @property
    def example(self) -> ExampleSpec:
        return ExampleSpec(rows=self.texts)

    def _parts(self, x: Tensor) -> list[Tensor]:
        """The first rows of all examples, the second rows, and so on."""
        grouped = x.reshape(-1, self.texts, *x.sizes[1:])
        return [grouped[:, place] for place in range(self.texts)]

    def _require_texts(self, *allowed: int) -> None:
        require(self.texts in allowed, "texts", self.texts, " or ".join(map(str, allowed)))


@dataclass(frozen=True, kw_only=True)
class CosineSimilarity(OnGroups):
    """The squared error of each pair's cosine. Both of its rows have its score as their target."""

    texts: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_texts(2)

    def target(self, scores: Tensor) -> Target:
        return Target(scores.dtype.numpy(), scores.shape[:1])

    def objective(self, scores: Tensor, target: Tensor) -> Objective:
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

    @abstractmethod
    def objective(self, scores: Tensor, target: Tensor | None = None) -> Objective: ...


@dataclass(frozen=True, kw_only=True)
class MultipleNegatives(_Unlabelled):
    """Cross entropy of each anchor's cosine with its positive, among those of the whole batch.

    Attributes:
        temperature: What cosines are divided by.
        texts: 2, or 3 where each example has a hard negative too.
    """

    temperature: float = 0.05
    texts: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("temperature", self.temperature)
        self._require_texts(2, 3)

    @property
    def example(self) -> ExampleSpec:
        return replace(super().example, interacts=True)

    def objective(self, scores: Tensor, target: Tensor | None = None) -> Objective:
        anchors, *others = self._parts(scores)
        similarity = unit(anchors) @ unit(op.Concat(*others, axis=0)).T / self.temperature
        return CrossEntropy(axis=1).objective(similarity, arange(anchors.size(0)))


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

    def objective(self, scores: Tensor, target: Tensor | None = None) -> Objective:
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
