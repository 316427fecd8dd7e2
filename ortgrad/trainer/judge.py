"""Judging a model by the texts that it writes for the batches of an evaluation."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.generation import Sampling
from ortgrad.generation.answers import Exchange, exchanges
from ortgrad.generation.graphs import IDS, has_decoder
from ortgrad.graph.names import listing
from ortgrad.losses.attach import TargetInput
from ortgrad.losses.objective import IGNORED
from ortgrad.metrics import TextMetric
from ortgrad.metrics.base import Scored
from ortgrad.runtime import as_buffer
from ortgrad.step.task import Task
from ortgrad.trainer.generation import Generation, Options
from ortgrad.trainer.process_group import ProcessGroup

_LEAST_LIMIT = 64  # new tokens, where a metric names no limit


def is_transcribed(task: Task, metrics: Sequence[TextMetric]) -> bool:
    """Whether CTC gives the texts for these metrics, and not generation. It is an error if none."""
    objective, example = task.objective, task.objective.example
    has_answers = example.causal_lm and (example.rows == 1 or example.preferences)
    if has_decoder(task.model) or has_answers:
        labels_of(task, metrics)
        return False
    if objective.predictions and objective.compared().decoded:
        return True
    raise _no_texts(metrics)


def labels_of(task: Task, metrics: Sequence[TextMetric] = ()) -> tuple[str, TargetInput]:
    for name, target in task.targets.items():
        if not target.tensor.is_float and target.tensor.spec.shape != ():
            return name, target
    raise _no_texts(metrics)


def _no_texts(metrics: Sequence[TextMetric]) -> OrtgradError:
    return OrtgradError(
        f"The metric {listing([metric.name for metric in metrics])} needs an answer to compare "
        'with: use the loss "causal_lm", "dpo" or "ctc", or an encoder-decoder.'
    )


def exchanges_of(task: Task, batch: Mapping[str, Any]) -> list[Exchange]:
    """For a language model's labelled batch. Of a pair of answers, the chosen one counts."""
    (name, target), inputs = labels_of(task), task.model.inputs
    arrays = {key: as_buffer(batch[key]).numpy(copy=False) for key in (*inputs, name)}
    rows = slice(batch.get(task.rows_name))
    ids, labels = arrays.get(IDS, arrays[next(iter(inputs))])[rows], arrays[name][rows]
    is_taught = labels != _ignored(target)
    if task.objective.example.preferences:
        is_taught[1::2] = False
    return list(exchanges(arrays, ids, is_taught))


def _ignored(target: TargetInput) -> int:
    return IGNORED if target.ignore_index is None else target.ignore_index


class Judge:
    """Gathers a prediction and a reference for each example, for each limit of new tokens."""

    def __init__(
        self, generation: Generation, metrics: Sequence[TextMetric], data_options: Options
    ) -> None:
        self._generation, self._metrics, self._options = generation, metrics, data_options
        self._pairs: dict[int | None, list[list[str]]] = {x.max_new_tokens: [] for x in metrics}

    def add(self, batch: Mapping[str, Any], scored: Scored | None) -> None:
        """`scored` has CTC's tokens. Without it, texts are generated."""
        for limit, pairs in self._pairs.items():
            pairs += self._transcribed(scored) if scored else self._written(batch, limit)

    def results(self, group: ProcessGroup) -> dict[str, float]:
        pairs = {limit: _of_all_ranks(own, group) for limit, own in self._pairs.items()}
        results = dict.fromkeys((metric.name for metric in self._metrics), math.nan)
        for metric in self._metrics:
            if found := pairs[metric.max_new_tokens]:
                results[metric.name] = metric.score([x for x, _ in found], [y for _, y in found])
        return results

    def _transcribed(self, scored: Scored) -> list[list[str]]:
        spell = self._generation.codec(self._options).spell
        pairs = zip(scored.scores, scored.target, strict=True)
        return [[spell(row[row != IGNORED].tolist()) for row in pair] for pair in pairs]

    def _written(self, batch: Mapping[str, Any], limit: int | None) -> list[list[str]]:
        generation, sources = self._generation, None
        codec = generation.codec(self._options)
        if generation.has_encoder:
            (name, target), start = labels_of(generation.task), codec.decoder_start
            sources, labels = generation.encoded(batch), as_buffer(batch[name]).numpy(copy=False)
            rows = (row[row != _ignored(target)].tolist() for row in labels[: len(sources)])
            found = [Exchange(start, _without(start[1:], row)) for row in rows]
        else:
            found = exchanges_of(generation.task, batch)
        if not all(x.prompt for x in found):
            raise OrtgradError(
                f"The metric {listing([metric.name for metric in self._metrics])} needs prompts, "
                'and the data has plain text. Give "messages", or a "prompt" and a "completion".'
            )
        limits = [limit or max(_LEAST_LIMIT, 2 * len(x.answer)) for x in found]
        sampling = Sampling(max(limits, default=1))
        prompts = [codec.as_served(x.prompt) for x in found]
        written = generation.generator(codec)(prompts, sampling, 0, len(found) or 1, sources)
        return [
            [codec.decode(tokens[:most]), codec.decode(x.answer)]
            for tokens, most, x in zip(written, limits, found, strict=True)
        ]


def _without(start: list[int], tokens: list[int]) -> list[int]:
    return tokens[len(start) :] if tokens[: len(start)] == start else tokens


def _of_all_ranks(pairs: list[list[str]], group: ProcessGroup) -> list[list[str]]:
    """Ranks exchange tables of numbers, so the texts travel as a column of bytes."""
    if group.size == 1:
        return pairs
    lines = "".join(json.dumps(pair) + "\n" for pair in pairs).encode()
    column: Array = np.frombuffer(lines, np.uint8).astype(np.float64)[:, None]
    return [*map(json.loads, group.concatenate(column).astype(np.uint8).tobytes().splitlines())]
