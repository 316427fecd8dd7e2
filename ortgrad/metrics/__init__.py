"""What `evaluate` can measure beside the loss. docs/metrics.md describes each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import select
from ortgrad.metrics.base import Custom, Metric
from ortgrad.metrics.counts import F1, EntityF1, IoU, Precision, Recall
from ortgrad.metrics.retrieval import MRR, NDCG, RecallAtK, Retrieval, retrieval_metric
from ortgrad.metrics.scores import AUROC, Accuracy, ErrorRate, Perplexity, TopK
from ortgrad.metrics.texts import (
    CharacterErrorRate,
    CustomText,
    ExactMatch,
    TextMetric,
    WordErrorRate,
)

__all__ = [
    "AUROC",
    "F1",
    "MRR",
    "NDCG",
    "Accuracy",
    "CharacterErrorRate",
    "Custom",
    "CustomText",
    "EntityF1",
    "ErrorRate",
    "ExactMatch",
    "IoU",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "RecallAtK",
    "TextMetric",
    "TopK",
    "WordErrorRate",
]

MetricLike = str | Metric | Callable[[Any, Any], float]

_KINDS = Accuracy, F1, Precision, Recall, IoU, EntityF1, AUROC, Perplexity, ErrorRate, TopK
_AVERAGED = [
    kind(average, name=f"{kind.default_name}_{average}")
    for kind in (F1, Precision, Recall, IoU)
    for average in ("macro", "micro", "weighted")
]
_OF_TEXTS = [
    kind(normalize, name="normalized_" * normalize + kind.default_name)
    for kind in (ExactMatch, WordErrorRate, CharacterErrorRate)
    for normalize in (False, True)
]
_BY_NAME = {x.name: x for x in (*(kind() for kind in _KINDS), *_AVERAGED, *_OF_TEXTS)}


def as_metrics(given: MetricLike | Sequence[MetricLike]) -> list[Metric]:
    is_one = isinstance(given, str) or not isinstance(given, Sequence)
    metrics = list(map(_as_metric, [given] if is_one else given))  # type: ignore[arg-type]
    names = [metric.name for metric in metrics]
    for name in (name for name in names if names.count(name) > 1):
        raise OrtgradError(f"Two metrics are called {quoted(name)}. Give one another name.")
    return metrics


def name_of(metric: Metric) -> str | None:
    """The name that stands for the same measure, if there is one."""
    if type(metric) is TopK:
        return f"top{metric.k}"
    if isinstance(metric, Retrieval) and type(metric) in (NDCG, MRR, RecallAtK):
        return metric.usual_name
    alike = (x for x in _BY_NAME.values() if type(x) is type(metric))
    return next((x.name for x in alike if replace(x, name=metric.name) == metric), None)


def _as_metric(given: object) -> Metric:
    if isinstance(given, Metric):
        return given
    if isinstance(given, type) and issubclass(given, Metric):
        return given()
    if callable(given):
        return Custom(given)
    if (name := str(given)).startswith("top") and (k := name[3:]).isdecimal():
        return TopK(int(k), name=name)
    return retrieval_metric(name) or _BY_NAME[select(name, _BY_NAME, "metric", globs_over=())[0]]
