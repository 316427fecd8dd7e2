"""The ai.onnx.ml operators of scikit-learn's pipelines, as ONNX Runtime computes them.

Their coefficients are attributes, which become weights called `<node>.<attribute>`.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from gradient_builders.core import (
    DataType,
    NodeContext,
    Tensor,
    constant,
    lowering,
    no_gradient,
    op,
    weight,
)
from gradient_builders.core.schemas import ML
from gradient_builders.formulas import widened

_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}

no_gradient("OneHotEncoder", "LabelEncoder", domain=ML)


def _stored(ctx: NodeContext, attribute: str, *shape: int) -> Tensor:
    array = np.array(ctx.node.attrs[attribute], np.float32).reshape(shape or -1)
    return weight(f"{ctx.node.name}.{attribute}", ir.Tensor(array))


def _as_rows(x: Tensor) -> Tensor:
    return (x.unsqueeze(0) if x.has_rank and x.rank == 1 else x).cast(DataType.FLOAT)


def _linear(ctx: NodeContext, x: Tensor, outputs: int) -> Tensor:
    intercepts = _stored(ctx, "intercepts") if ctx.attrs["intercepts"] else None
    return op.Gemm(_as_rows(x), _stored(ctx, "coefficients", outputs, -1), intercepts, transB=1)


@lowering("LinearRegressor", domain=ML)
def linear_regressor(
    ctx: NodeContext, x: Tensor, *, targets: int, post_transform: str
) -> Tensor | None:
    if post_transform not in _TRANSFORMS:
        return None
    scores = _linear(ctx, x, targets)
    return op[_TRANSFORMS[post_transform]](scores) if targets > 1 else scores


@lowering("LinearClassifier", domain=ML)
def linear_classifier(
    ctx: NodeContext,
    x: Tensor,
    *,
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str,
) -> tuple[Tensor, Tensor] | None:
    labels = classlabels_strings or classlabels_ints
    # With one row for two classes, the runtime and the standard disagree on the scores.
    if post_transform not in _TRANSFORMS or not len(intercepts) == len(labels) > 1:
        return None
    scores = _linear(ctx, x, len(labels))
    table = np.array([s.encode() for s in classlabels_strings], object)
    best = op.Gather(
        constant(table if table.size else labels), op.ArgMax(scores, axis=1, keepdims=0)
    )
    return best, op[_TRANSFORMS[post_transform]](scores)


@lowering("ZipMap", domain=ML)
def zip_map(ctx: NodeContext, x: Tensor) -> Tensor:
    """Maps have no gradients, so the scores stay a tensor, with a column for each key."""
    return x


@lowering("Scaler", domain=ML)
def scaler(ctx: NodeContext, x: Tensor) -> Tensor | None:
    if not ctx.attrs["offset"] or not ctx.attrs["scale"] or not x.has_rank or x.rank > 2:
        return None
    wide = widened(x)
    offset, scale = (_stored(ctx, name).cast(wide.dtype) for name in ("offset", "scale"))
    return ((wide - offset) * scale).cast(DataType.FLOAT)


@lowering("Normalizer", domain=ML)
def normalizer(ctx: NodeContext, x: Tensor, *, norm: str) -> Tensor:
    x = x.cast(DataType.FLOAT)
    if norm == "MAX":
        size = x.max(-1, keepdims=True)
    else:
        size = (abs(x) if norm == "L1" else x * x).sum(-1, keepdims=True)
    size = op.Where(size.equal(0), 1, size)
    return x / (op.Sqrt(size) if norm == "L2" else size)


@lowering("Imputer", domain=ML)
def imputer(
    ctx: NodeContext,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float],
    replaced_value_float: float,
) -> Tensor | None:
    if not x.is_float:
        return None
    is_missing = op.IsNaN(x) if math.isnan(replaced_value_float) else x.equal(replaced_value_float)
    return op.Where(is_missing, imputed_value_floats, x)


@lowering("Binarizer", domain=ML)
def binarizer(ctx: NodeContext, x: Tensor, *, threshold: float) -> Tensor | None:
    return (x > threshold).cast(x.dtype) if x.is_float else None


@lowering("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(ctx: NodeContext, x: Tensor, indices: Tensor) -> Tensor:
    y = op.Gather(x, indices.reshape([-1]), axis=-1)
    return y.unsqueeze(0) if x.rank == 1 else y


@lowering("FeatureVectorizer", domain=ML)
def feature_vectorizer(ctx: NodeContext, *parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    def fitted(x: Tensor, width: int) -> Tensor:
        x = op.Flatten(_as_rows(x))
        if x.shape[1] == width:
            return x
        return op.Pad(x, [0, 0, 0, width - x.size(1)]).assume((x.shape[0], width))

    return op.Concat(*map(fitted, parts, inputdimensions), axis=1)
