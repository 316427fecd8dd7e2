"""Embedding the data's queries and documents, and a further corpus, for the retrieval metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data import Dataset
from ortgrad.data.spool import Spool
from ortgrad.data.text.regrouping import by_length
from ortgrad.metrics.retrieval import Retrieval, Search
from ortgrad.step.task import Task
from ortgrad.trainer.cached import Arrays, on_host
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.process_group import ProcessGroup

_SORTED_BATCHES = 32
_DOCUMENTS_AT_ONCE = 8192


def check_retrieval(task: Task, metric: Retrieval) -> None:
    example, split = task.objective.example, task.objective.split
    if split is None or example.has_target or example.rows < 2:
        raise OrtgradError(
            f"The metric {quoted(metric.name)} needs queries with their positives. Use the "
            "multiple_negatives or the triplet loss."
        )
    width = split.tensors["scores"].shape[1]
    if isinstance(width, int) and (metric.dimensions or 0) > width:
        raise OrtgradError(
            f"The metric {quoted(metric.name)} takes {metric.dimensions} features, and an "
            f"embedding has {width}. Give at most that many."
        )


class Retriever:
    """One evaluation. Rows with the same tokens are one query, or one document.

    It keeps the queries' embeddings in memory, those of the data's documents in a temporary file,
    and none of the further corpus.
    """

    def __init__(
        self, task: Task, feeder: Feeder, embed: Callable[[Mapping[str, Any]], Array]
    ) -> None:
        """`embed` takes a batch from `Feeder.filled`."""
        self._task, self._feeder, self._embed = task, feeder, embed
        self._by_row = [f.name for f in feeder.batch_fields if f.per_row and f.shape != ()]
        self._queries: dict[bytes, Array] = {}
        self._relevant: defaultdict[bytes, set[int]] = defaultdict(set)
        self._numbers: dict[bytes, int] = {}  # of the documents
        self._documents: Spool | None = None
        self._is_finite = True

    def embedded(
        self, data: Dataset, size: int | None, tokens: int | None
    ) -> Iterator[dict[str, Any]]:
        """Takes note of the data, and gives each batch with its embeddings, for its loss."""
        example = self._task.objective.example
        for pool in self._pools(data, size, tokens):
            keys = [self._keys(batch) for batch in pool]
            found = self._embeddings(pool, [key for own in keys for key in own])
            for batch, own in zip(pool, keys, strict=True):
                texts = int(batch.get(example.count_key or "", example.rows))
                embeddings = np.array([found[key] for key in own])
                yield self._feeder.filled(batch) | {self._task.embeddings_name: embeddings}
                self._documents = self._documents or Spool(embeddings)
                for first in range(0, len(own), texts):
                    query, *documents = own[first : first + texts]
                    for key in filter(self._is_new, documents):
                        self._documents.append(found[key])
                    self._queries.setdefault(query, found[query].copy())
                    self._relevant[query].add(self._numbers[documents[0]])

    def results(
        self, metrics: Sequence[Retrieval], data: Dataset, size: int | None, tokens: int | None
    ) -> dict[str, float]:
        """Once `embedded` has been through all of `data`."""
        queries, k = np.array([*self._queries.values()]), max(metric.k for metric in metrics)
        searches = {n: Search(queries, k, n) for n in {metric.dimensions for metric in metrics}}
        for documents in self._corpus(data, size, tokens):
            for search in searches.values() if self._is_finite else ():
                search.add(documents)
        if not self._is_finite:
            return {metric.name: math.nan for metric in metrics}
        tables = {n: search.table(self._relevant.values()) for n, search in searches.items()}
        return {metric.name: metric.compute(tables[metric.dimensions]) for metric in metrics}

    def _corpus(self, data: Dataset, size: int | None, tokens: int | None) -> Iterator[Array]:
        assert self._documents
        own = self._documents.array()
        self._documents.close()
        yield from np.split(own, range(_DOCUMENTS_AT_ONCE, len(own), _DOCUMENTS_AT_ONCE))
        for pool in self._pools(data.corpus(), size, tokens) if data.corpus else ():
            keys = [key for batch in pool for key in self._keys(batch)]
            found = self._embeddings(pool, keys)
            if new := [x for key, x in found.items() if self._is_new(key)]:
                yield np.array(new)

    def _is_new(self, key: bytes) -> bool:
        count = len(self._numbers)
        return self._numbers.setdefault(key, count) == count

    def _embeddings(self, pool: Sequence[Arrays], keys: Sequence[bytes]) -> dict[bytes, Array]:
        wanted = np.zeros(len(keys), bool)
        wanted[list({key: row for row, key in enumerate(keys)}.values())] = True
        found: dict[bytes, Array] = {}
        for batch, rows in by_length(pool, self._feeder.batch_fields, wanted):
            embeddings = self._embed(self._feeder.filled(batch))[: len(rows)]
            self._is_finite &= bool(np.isfinite(embeddings).all())
            found |= zip((keys[row] for row in rows), embeddings, strict=True)
        return found

    def _keys(self, batch: Arrays) -> list[bytes]:
        """A hash of each row's inputs, without their padding."""
        inputs, mask = [batch[name] for name in self._by_row], batch.get("attention_mask")

        def real(x: Array, row: int) -> Array:
            is_masked = mask is not None and x.shape == mask.shape
            return np.asarray(x[row][mask[row] != 0] if is_masked else x[row])  # type: ignore[index]

        return [
            blake2b(b"".join(real(x, row).tobytes() for x in inputs), digest_size=16).digest()
            for row in range(len(inputs[0]))
        ]

    def _pools(self, data: Dataset, size: int | None, tokens: int | None) -> Iterator[list[Arrays]]:
        batches = self._feeder.batches(data, size, ProcessGroup(), batch_tokens=tokens)
        unfilled = map(self._real_rows, map(on_host, batches))
        while pool := list(islice(unfilled, _SORTED_BATCHES)):
            yield pool

    def _real_rows(self, batch: Arrays) -> Arrays:
        rows = batch.pop(self._task.rows_name, None)
        return batch | {name: batch[name][:rows] for name in self._by_row}
