"""How well each query finds its relevant documents in a corpus."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from gradient_builders.core import Array
from ortgrad.arguments import check_count
from ortgrad.metrics.base import Metric, Scored

_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Retrieval(Metric):
    """A mean over the queries, each of which ranks a corpus by cosine similarity.

    Attributes:
        k: How many of the best documents count.
        dimensions: Cut the embeddings to this size first, as Matryoshka training allows.
    """

    k: int = 10
    dimensions: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("k", self.k)
        if self.dimensions is not None:
            check_count("dimensions", self.dimensions)
        object.__setattr__(self, "name", self.name or self.usual_name)

    @property
    def usual_name(self) -> str:
        return f"{self.default_name}@{self.k}" + f"_dim{self.dimensions}" * bool(self.dimensions)

    def collect(self, batch: Scored) -> Array:
        raise NotImplementedError("A query's ranking depends on the whole corpus.")

    def compute(self, table: Array) -> float:
        """A row holds a query's number of relevant documents, then whether each rank has one."""
        return float(self.of_queries(table[:, 1 : 1 + self.k], table[:, 0]).mean())

    @abstractmethod
    def of_queries(self, hits: Array, relevant: Array) -> Array: ...


@dataclass(frozen=True)
class NDCG(Retrieval):
    """The discounted gain of the best `k` documents, over that of an ideal ranking."""

    default_name = "ndcg"

    def of_queries(self, hits: Array, relevant: Array) -> Array:
        ranks = np.arange(hits.shape[1])
        discounts = 1 / np.log2(ranks + 2)
        return np.asarray(hits @ discounts / ((ranks < relevant[:, None]) @ discounts))


@dataclass(frozen=True)
class MRR(Retrieval):
    """One over the rank of the first relevant document, or 0 if the best `k` have none."""

    default_name = "mrr"

    def of_queries(self, hits: Array, relevant: Array) -> Array:
        return np.asarray(hits.max(1) / (hits.argmax(1) + 1))


@dataclass(frozen=True)
class RecallAtK(Retrieval):
    """The share of a query's relevant documents that are among the best `k`."""

    default_name = "recall"

    def of_queries(self, hits: Array, relevant: Array) -> Array:
        return np.asarray(hits.sum(1) / relevant)


def retrieval_metric(name: str) -> Retrieval | None:
    """For a name such as "ndcg@10" or "recall@5_dim64"."""
    if not (found := re.fullmatch(r"(ndcg|mrr|recall)@(\d+)(?:_dim(\d+))?|(ndcg|mrr)", name)):
        return None
    kinds: dict[str, type[Retrieval]] = {"ndcg": NDCG, "mrr": MRR, "recall": RecallAtK}
    dimensions = int(found[3]) if found[3] else None
    return kinds[found[1] or found[4]](int(found[2] or 10), dimensions=dimensions, name=name)


class Search:
    """Each query's `k` nearest documents, of a corpus that comes a chunk at a time."""

    def __init__(self, queries: Array, k: int, dimensions: int | None) -> None:
        self._k, self._dimensions, self._seen = k, dimensions, 0
        self._queries = self._unit(queries)
        self._scores = np.zeros((len(queries), 0), self._queries.dtype)
        self._documents = np.zeros((len(queries), 0), np.int64)

    def add(self, documents: Array) -> None:
        documents, k, best = self._unit(documents), self._k, []
        for start in range(0, len(self._queries), _QUERIES_AT_ONCE):
            own = slice(start, start + _QUERIES_AT_ONCE)
            scores = self._queries[own] @ documents.T
            top = np.argpartition(scores, max(len(documents) - k, 0), axis=1)[:, -k:]
            scores = np.hstack([self._scores[own], np.take_along_axis(scores, top, 1)])
            numbers = np.hstack([self._documents[own], self._seen + top])
            order = np.lexsort((numbers, -scores))[:, :k]
            best.append([np.take_along_axis(x, order, 1) for x in (scores, numbers)])
        self._scores, self._documents = map(np.concatenate, zip(*best, strict=True))
        self._seen += len(documents)

    def table(self, relevant: Iterable[set[int]]) -> Array:
        """For `Retrieval.compute`. Documents are numbered in the order in which they came."""
        pairs = zip(relevant, self._documents.tolist(), strict=True)
        return np.array([[len(own), *(x in own for x in found)] for own, found in pairs], float)

    def _unit(self, x: Array) -> Array:
        x = x[:, : self._dimensions]
        return np.asarray(x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12))
