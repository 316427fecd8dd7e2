"""Running the model in inference mode, on the weights that are being trained."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradient_builders.core import Array, Tensor
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compiler.frozen_weights import are_large
from ortgrad.compiler.narrow import narrowed_graph
from ortgrad.data import Dataset
from ortgrad.graph.graph import Graph
from ortgrad.losses.objective import Predictions
from ortgrad.metrics import CustomText, TextMetric
from ortgrad.metrics.base import Custom, Metric, Scored
from ortgrad.metrics.classes import ClassCounts
from ortgrad.metrics.retrieval import Retrieval
from ortgrad.runtime import Buffer, Session, release_memory
from ortgrad.step.task import Task
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation, Options
from ortgrad.trainer.judge import Judge, is_transcribed
from ortgrad.trainer.process_group import ProcessGroup
from ortgrad.trainer.retrieval import Retriever, check_retrieval


class Inference:
    """Evaluates and predicts on batches from `Feeder.filled`. Sessions are made on first use."""

    def __init__(
        self, task: Task, backend: Backend, state: Mapping[str, Buffer], metrics: Sequence[Metric]
    ) -> None:
        self._task, self._backend, self._state = task, backend, state
        self._metrics = [metric for metric in metrics if metric.name not in task.metrics]
        self._evaluators: dict[tuple[bool, bool], tuple[Session, dict[str, tuple[str, str]]]] = {}
        errors = {"loss", *task.objective.errors}
        self.higher_is_better = {name: name not in errors for name in task.metrics}
        self.higher_is_better |= {m.name: m.higher_is_better for m in self._metrics}
        # A loss may depend on which examples share a batch, and a user's metric on their order.
        self.may_reorder = task.objective.example.interacts is False and not any(
            isinstance(metric, Custom | CustomText) for metric in self._metrics
        )
        self.retrieval = [metric for metric in self._metrics if isinstance(metric, Retrieval)]
        self._metrics = [metric for metric in self._metrics if metric not in self.retrieval]
        for retrieval in self.retrieval:
            check_retrieval(task, retrieval)
        self._of_texts = [x for x in self._metrics if isinstance(x, TextMetric)]
        self._metrics = [x for x in self._metrics if not isinstance(x, TextMetric)]
        self._transcribes = bool(self._of_texts) and is_transcribed(task, self._of_texts)
        for metric in self._metrics:
            metric.check(self._predictions)

    def session(self, graph: Graph) -> Session:
        return self._backend.session(narrowed_graph(graph, self._task.rules))

    @cached_property
    def _predictions(self) -> Predictions:
        return self._task.objective.compared()

    def judge(self, generation: Generation, data_options: Options) -> Judge | None:
        """For one call of `evaluate`, if any metric is of texts."""
        return Judge(generation, self._of_texts, data_options) if self._of_texts else None

    def evaluate(
        self,
        batches: Iterable[Mapping[str, Any]],
        group: ProcessGroup,
        classes: Sequence[str] | None,
        counts: ClassCounts | None = None,
        judge: Judge | None = None,
    ) -> dict[str, float]:
        """Each metric over all of the data, whatever the sizes of the batches."""
        task, compares = self._task, bool(self._metrics or counts or self._transcribes)
        sums: defaultdict[str, float] = defaultdict(float)
        weights: defaultdict[str, float] = defaultdict(float)
        tables: list[list[Array]] = [[] for _ in self._metrics]
        for batch in self._on_free_memory(batches):
            if (kind := (task.rows_name in batch, compares)) not in self._evaluators:
                graph, names = task.evaluation(
                    padded=kind[0], with_predictions=compares, embedded=bool(self.retrieval)
                )
                self._evaluators[kind] = self.session(graph), names
            session, names = self._evaluators[kind]
            results = self._run(session, batch)
            for name, (mean, weight) in names.items():
                sums[name] += float(results[mean]) * float(results[weight])
                weights[name] += float(results[weight])
            if compares:
                scores, target = (results[name] for name in task.prediction_names)
                scored = Scored.of(self._predictions, scores, target, classes)
                for metric, table in zip(self._metrics, tables, strict=True):
                    table.append(np.asarray(metric.collect(scored), np.float64))
                if counts:
                    counts.add(scored)
            if judge:
                judge.add(batch, scored if self._transcribes else None)
        metrics = {}
        for name in task.metrics:
            total, count = map(sum, group.barrier("an evaluation", sums[name], weights[name]))
            metrics[name] = total / count if count else math.nan
        for metric, table in zip(self._metrics, tables, strict=True):
            whole = group.concatenate(np.concatenate(table) if table else np.zeros((0, 0)))
            metrics[metric.name] = float(metric.compute(whole)) if len(whole) else math.nan
        return metrics | (judge.results(group) if judge else {})

    def check_data(self, data: Dataset) -> None:
        if data.options.corpus and not (data.corpus and self.retrieval):
            raise OrtgradError(
                "corpus is for the metrics ndcg@K, mrr@K and recall@K, on records of texts. Add "
                "one of those to metrics (--metric), or set corpus to None."
            )

    def retrieve(
        self, feeder: Feeder, data: Dataset, batch_size: int | None, batch_tokens: int | None = None
    ) -> dict[str, float]:
        """As `evaluate`, with the `retrieval` metrics. It takes all of the data, on any rank."""
        name = self._task.embeddings_name
        retriever = Retriever(self._task, feeder, lambda x: self._run(self._embedder, x)[name])
        batches = retriever.embedded(data, batch_size, batch_tokens)
        found = self.evaluate(batches, ProcessGroup(), data.options.classes)
        return found | retriever.results(self.retrieval, data, batch_size, batch_tokens)

    @cached_property
    def _embedder(self) -> Session:
        return self.session(self._task.embedding())

    def _on_free_memory(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        """Whole logits fit no block that a step has freed, so the two peaks would add up."""
        if releases := not self._backend.target.has_own_memory and are_large(self._task.model):
            release_memory()
        yield from batches
        if releases:
            release_memory()

    def predict(
        self, batches: Iterable[Mapping[str, Any]], pads_left: Callable[[], bool] = lambda: False
    ) -> dict[str, Any]:
        """Batches of different lengths are padded with zeros, on the right unless `pads_left`."""
        parts: defaultdict[str, list[Any]] = defaultdict(list)
        for batch in batches:
            for name, y in self.outputs(self._predictor, batch).items():
                parts[name].append(y)
        axes = {name: self._row_axis(y) for name, y in self._task.model.outputs.items()}
        return {name: _joined(name, x, axes.get(name, 0), pads_left) for name, x in parts.items()}

    def _row_axis(self, y: Tensor) -> int:
        """As far as the graph tells. A recurrent state or a time-major output has it second."""
        shape, batch = y.spec.shape or (), self._task.model.batch_size
        return shape.index(batch) if batch in shape and not isinstance(batch, int) else 0

    def outputs(self, session: Session, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Without the rows that only fill up the batch."""
        results, rows = self._run(session, batch), batch.get(self._task.rows_name)
        if rows is None:
            return results
        return {name: self._real_rows(y, int(rows)) for name, y in results.items()}

    @cached_property
    def _predictor(self) -> Session:
        return self.session(self._task.prediction())

    def _run(self, session: Session, batch: Mapping[str, Any]) -> dict[str, Any]:
        given = {**self._state, **batch}
        return session.run({name: given[name] for name in session.inputs})

    def _real_rows(self, y: Any, rows: int) -> Any:
        size = self._task.model.batch_size
        assert isinstance(size, int)
        if not np.ndim(y) or len(y) % size:
            raise OrtgradError(
                f"An output has no row for each of the model's {size}, so a shorter batch cannot "
                "be padded. Give only whole batches."
            )
        return y[: rows * (len(y) // size)]


def _padded(values: list[Array], axis: int, pads_left: Callable[[], bool]) -> list[Array]:
    if len({x.ndim for x in values}) > 1 or not values[0].ndim:
        return values
    gaps = np.max(shapes := np.array([x.shape for x in values]), 0) - shapes
    gaps[:, axis] = 0
    if not gaps.any():
        return values
    order = -1 if pads_left() else 1
    return [np.pad(x, [(0, n)[::order] for n in own]) for x, own in zip(values, gaps, strict=True)]


def _joined(name: str, values: list[Any], axis: int, pads_left: Callable[[], bool]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    try:
        return np.concatenate(_padded([*map(np.asarray, values)], axis, pads_left), axis)
    except ValueError as error:
        raise OrtgradError(
            f"The batches of {quoted(name)} differ in shape, or have no rows, so they cannot be "
            "joined. Predict one batch at a time."
        ) from error
