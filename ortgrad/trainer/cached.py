"""Running cached gradients, whose graphs are in `ortgrad.step.cached`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.data import Batch
from ortgrad.data.batch import row_count
from ortgrad.data.text.regrouping import as_given, by_length
from ortgrad.runtime import Session, as_buffer
from ortgrad.step.cached import BLOCK, LOSS, WEIGHT, cached_name, caching_objection, loss_graph
from ortgrad.step.transition import Outcome
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.stepper import Stepper

_SIMILARITIES = 1 << 22  # that are computed at once
_TOKENS_PER_PART, _MOST_PARTS, _DRAWS_PER_PART = 192, 8, 1 << 32
_COST_OF_A_PART = 48  # in tokens: it reads all weights, and writes all gradients
_COST_OF_TWO_PASSES = 1.5  # times that of one, where most weights are frozen

Arrays = dict[str, Array]
Part = tuple[Arrays, Array]
"""Some rows, and their places among all."""


def stepper_for(engine: Engine, *, detect_anomaly: bool) -> type[Stepper]:
    step = engine.state.step
    if step.caches:
        return CachedStepper
    task = step.task
    can_cache = task.objective.example.interacts and not (step.objection or caching_objection(task))
    is_plain = not (detect_anomaly or task.statistics or isinstance(task.model.batch_size, int))
    return RegroupingStepper if can_cache and is_plain and engine.can_add_parts else Stepper


class _TwoPasses(Stepper):
    def _embedded_parts(self, parts: Sequence[Part], spacing: int = 1) -> Arrays:
        """In the rows' first order. The parts' draws lie `spacing` apart."""
        embedded = [self._embedded(batch, i * spacing) for i, (batch, _) in enumerate(parts)]
        return _joined(embedded, np.concatenate([rows for _, rows in parts]))

    def _fed(self, part: Part, gradients: Arrays, weight: float, factor: int = 1) -> Arrays:
        """The inputs of a part's second pass."""
        arrays, rows = part
        fed = {key: gradient[rows] * factor for key, gradient in gradients.items()}
        fed[WEIGHT] = np.array(weight / factor, self.engine.state.dtype)
        return arrays | {cached_name(self._task, key): x for key, x in fed.items()}

    def _embedded(self, arrays: Arrays, ahead: int) -> Arrays:
        batch, split = self.feeder.filled(arrays), self._task.objective.split
        assert split is not None
        found = self.engine.embed(batch, self._short(batch), ahead)
        return {key: found[cached_name(self._task, key)] for key in split.tensors}

    def _loss(self, embedded: Arrays) -> tuple[float, float, Arrays]:
        """With its weight and gradients. Only a block of rows meets all rows at a time."""
        session, rows = self._loss_session, len(embedded["scores"])
        sums = {key: np.zeros_like(x) for key, x in embedded.items() if x.dtype.kind == "f"}
        loss = weight = 0.0
        with np.errstate(all="ignore"):
            for block in np.array_split(np.arange(rows), min(rows**2 // _SIMILARITIES + 1, rows)):
                given = {**embedded, BLOCK: block.astype(np.int64)}
                found = session.run({name: given[name] for name in session.inputs})
                share = float(found[WEIGHT])
                loss, weight = loss + share * float(found[LOSS]), weight + share
                for key, total in sums.items():
                    total += share * found[f"{key}_grad"]
            return loss / (weight or 1), weight, {key: x / (weight or 1) for key, x in sums.items()}

    @cached_property
    def _loss_session(self) -> Session:
        return self.engine.backend.session(loss_graph(self._task))


class RegroupingStepper(_TwoPasses):
    """Takes a batch in parts of similar length, where its padding costs more than a second pass.

    That is usual, since queries are padded to the length of the longest document.
    """

    def compute(self, arrays: dict[str, Any], *, applies: bool = False) -> None:
        if not (parts := self._parts(batch := self.feeder.filled(arrays))):
            return super().compute(batch, applies=applies)
        loss, weight, gradients = self._loss(self._embedded_parts(parts, _DRAWS_PER_PART))
        fed = [
            self._fed(part, gradients, weight) | self.engine.draw(i * _DRAWS_PER_PART)
            for i, part in enumerate(parts)
        ]
        return self.engine.compute_in_parts(fed, loss, weight)

    def _parts(self, batch: Arrays) -> list[Part]:
        fields, mask = self.feeder.batch_fields, batch.get("attention_mask")
        if mask is None or not all(isinstance(x, np.ndarray) for x in batch.values()):
            return []
        count = min(int(np.count_nonzero(mask)) // _TOKENS_PER_PART + 1, len(mask), _MOST_PARTS)
        by_row = [field.name for field in fields if field.per_row and field.shape != ()]
        equal = np.array_split(np.arange(len(mask)), count)
        parts = by_length([batch | {n: batch[n][own] for n in by_row} for own in equal], fields)
        tokens = sum(arrays["attention_mask"].size + _COST_OF_A_PART for arrays, _ in parts)
        return parts if tokens * _COST_OF_TWO_PASSES < mask.size else []


class CachedStepper(_TwoPasses):
    """Holds batches until their window is full, and then takes or skips it as a whole."""

    @property
    def window(self) -> int:
        return self.engine.state.step.accumulate

    @property
    def can_queue(self) -> bool:
        return False

    def compute(self, arrays: dict[str, Any], *, applies: bool = False) -> None:
        raise OrtgradError(
            "With accumulate, this loss has a gradient only for a whole window of batches. Call "
            "step, or leave out accumulate."
        )

    def step(self, arrays: dict[str, Any]) -> bool:
        """A batch that does not fill the window reports its own loss, with no weight."""
        state, arrays = self.engine.state, on_host(arrays)
        self._require_alike([*state.held[:1], arrays])
        if self._room <= 1:
            return self._update([arrays])
        embedded = self._embedded(arrays, len(state.held))
        self.engine.outcome = Outcome(self._loss(embedded)[0])
        state.held.append(arrays)
        state.embedded.append(embedded)
        return True

    def in_windows(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        copies = (batch._replace(arrays=on_host(batch.arrays)) for batch in batches)
        while window := list(islice(copies, max(self._room, 1))):
            yield window[-1]._replace(earlier=window[:-1])

    def train(self, batch: Batch) -> bool:
        return self._update([x.arrays for x in (*batch.earlier, batch)])

    @property
    def _room(self) -> int:
        state = self.engine.state
        return self.window - state.pending - len(state.held)

    def _update(self, batches: Sequence[Arrays]) -> bool:
        """With the held batches and these. Both passes count the window's draws from `pending`."""
        state = self.engine.state
        batches, known, state.held, state.embedded = [*state.held, *batches], state.embedded, [], []
        statistics, steps = state.read(self._task.statistics), state.steps
        state.pending = max(self.window - len(batches), 0)  # so that the last batch is due
        try:
            self.engine.outcome = self._passes(batches, known)
        finally:
            if state.steps == steps:
                sums = state.layout.names("accumulated")
                state.write(statistics | {name: state.layout.initial(name) for name in sums})
                state.pending = 0
        return not self.engine.outcome.skipped

    def _passes(self, batches: Sequence[Arrays], known: Sequence[Arrays]) -> Outcome:
        engine, task, fields = self.engine, self._task, self.feeder.batch_fields
        own = [batch for batch in batches if self._rows(batch)]  # a rank's share may be empty
        parts: list[Part] = []
        loss, weight, gradients = 0.0, 0.0, Arrays()
        if own:
            self._require_alike(own)
            # BatchNorm makes a row depend on the others of its batch.
            parts = as_given(own, fields) if task.statistics else by_length(own, fields)
            if len(known) + 1 == len(own) > 1 and not engine.is_random:
                everything = _joined([*known, self._embedded(own[-1], len(known))])
            else:
                everything = self._embedded_parts(parts)
            loss, weight, gradients = self._loss(everything)
            if not all(np.isfinite(x).all() for x in everything.values()):
                # `detect_anomaly` is to find the batch and the node that made them so.
                gradients = {key: np.zeros_like(x) for key, x in gradients.items()}
        total, weights = map(sum, engine.group.barrier("a window's loss", loss * weight, weight))
        loss = total / weights if weights else total
        if not (math.isfinite(loss) or self._detects):
            return Outcome(loss, weights, engine.outcome.rate, health=math.nan)

        # The transition takes the weighted mean over the batches, where their sum is wanted.
        for i in range(len(batches)):
            if i < len(parts):
                super().compute(self._fed(parts[i], gradients, weight, len(parts)), applies=True)
            else:
                super().compute(min(batches, key=self._rows), applies=True)
            if not engine.apply():
                break
        return engine.outcome._replace(loss=loss, weight=weights)

    def _rows(self, arrays: Arrays) -> int:
        return row_count(arrays, self.feeder.batch_fields)

    def _require_alike(self, batches: Sequence[Arrays]) -> None:
        example = self._task.objective.example
        if len({int(batch.get(example.count_key or "", example.rows)) for batch in batches}) > 1:
            raise OrtgradError(
                "The batches of one window differ in the number of texts of an example. Give "
                "every example as many negatives, or leave out accumulate."
            )


def on_host(arrays: Mapping[str, Any]) -> Arrays:
    """Copies, since their source may refill its arrays before the window is full."""
    return {
        name: x.copy() if isinstance(x, np.ndarray) else as_buffer(x).numpy()
        for name, x in arrays.items()
    }


def _joined(parts: Sequence[Arrays], places: Array | None = None) -> Arrays:
    """`places` says where each row of the parts belongs."""
    order = slice(None) if places is None else np.argsort(places)
    return {
        key: np.concatenate([part[key] for part in parts])[order] if x.ndim else x
        for key, x in parts[0].items()
    }
