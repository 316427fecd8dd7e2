"""Running the model in inference mode, on the weights that are being trained."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.compiler.frozen_weights import are_large
from ortgrad.metrics.base import Metric, Scored
from ortgrad.runtime import Buffer, Session, release_memory
from ortgrad.step.task import Task
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.process_group import ProcessGroup


class Inference:
    """Evaluates and predicts on batches from `Feeder.filled`. Sessions are made on first use."""

    def __init__(
        self, task: Task, backend: Backend, state: Mapping[str, Buffer], metrics: Sequence[Metric]
    ) -> None:
        self._task, self._backend, self._state = task, backend, state
        self._metrics = [metric for metric in metrics if metric.name not in task.metrics]
        self._evaluators: dict[bool, tuple[Session, dict[str, tuple[str, str]]]] = {}
        errors = {"loss", *task.objective.errors}
        self.higher_is_better = {name: name not in errors for name in task.metrics}
        self.higher_is_better |= {m.name: m.higher_is_better for m in self._metrics}
        if self._metrics:
            self._predictions = task.objective.compared()
            for metric in self._metrics:
                metric.check(self._predictions)

    def evaluate(
        self,
        batches: Iterable[Mapping[str, Any]],
        group: ProcessGroup,
        classes: Sequence[str] | None,
    ) -> dict[str, float]:
        """Each metric over all of the data, whatever the sizes of the batches."""
        task = self._task
        sums: defaultdict[str, float] = defaultdict(float)
        weights: defaultdict[str, float] = defaultdict(float)
        tables: list[list[Array]] = [[] for _ in self._metrics]
        for batch in self._on_free_memory(batches):
            if (padded := task.rows_name in batch) not in self._evaluators:
                graph, names = task.evaluation(padded=padded, with_predictions=bool(tables))
                self._evaluators[padded] = self._backend.session(graph), names
            session, names = self._evaluators[padded]
            results = self._run(session, batch)
            for name, (mean, weight) in names.items():
                sums[name] += float(results[mean]) * float(results[weight])
                weights[name] += float(results[weight])
            if tables:
                scores, target = (results[name] for name in task.prediction_names)
                scored = Scored.of(self._predictions, scores, target, classes)
                for metric, table in zip(self._metrics, tables, strict=True):
                    table.append(np.asarray(metric.collect(scored), np.float64))
        metrics = {}
        for name in task.metrics:
            total, count = map(sum, group.barrier("an evaluation", sums[name], weights[name]))
            metrics[name] = total / count if count else math.nan
        for metric, table in zip(self._metrics, tables, strict=True):
            whole = group.concatenate(np.concatenate(table) if table else np.zeros((0, 0)))
            metrics[metric.name] = float(metric.compute(whole)) if len(whole) else math.nan
        return metrics

    def _on_free_memory(self, batches: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        """Whole logits fit no block that a step has freed, so the two peaks would add up."""
        if releases := not self._backend.target.has_own_memory and are_large(self._task.model):
            release_memory()
        yield from batches
        if releases:
            release_memory()

    def predict(self, batches: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        parts: defaultdict[str, list[Any]] = defaultdict(list)
        for batch in batches:
            rows = batch.get(self._task.rows_name)
            for name, y in self._run(self._predictor, batch).items():
                parts[name].append(y if rows is None else self._real_rows(y, int(rows)))
        return {name: _joined(name, values) for name, values in parts.items()}

    @cached_property
    def _predictor(self) -> Session:
        return self._backend.session(self._task.prediction())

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


def _joined(name: str, values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    try:
        return np.concatenate(values)
    except ValueError as error:
        raise OrtgradError(
            f"The batches of {quoted(name)} differ in shape, or have no rows, so they cannot be "
            "joined. Predict one batch at a time."
        ) from error
