"""Private training: the secret randomness of each step, Poisson sampling, and the ledger."""

import logging
import math
import os
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.data import Batch, Dataset
from ortgrad.data.dataset import Rows, batch_starts
from ortgrad.optim.privacy import Privacy, Spending
from ortgrad.step.examples import rows_per_example
from ortgrad.step.private import BATCH_SIZE, NOISE_MULTIPLIER, RANDOM_BITS
from ortgrad.trainer.state import State
from ortgrad.trainer.stepper import Stepper

logger = logging.getLogger("ortgrad")

_NOISE, _SAMPLING = range(2)  # separate streams of an insecure seed


class PrivateStepper(Stepper):
    """Every gradient that it computes enters the ledger, whether or not it is applied."""

    @cached_property
    def _privacy(self) -> Privacy:
        privacy = self.engine.state.step.optimizer.privacy
        assert privacy is not None
        return privacy

    def check(self, batch: Any) -> dict[str, Any]:
        return self._feeder.check(batch, may_be_empty=True)

    def compute(self, arrays: dict[str, Any], *, applies: bool = False) -> None:
        state, name = self.engine.state, self._task.unique
        noise_multiplier, batch_size = self._privacy.fixed()
        self._feeder.check_sizes(arrays)
        batch = {
            **arrays,
            name(RANDOM_BITS): self._random_bits(),
            name(NOISE_MULTIPLIER): np.array(noise_multiplier, state.dtype),
            name(BATCH_SIZE): np.array(batch_size, state.dtype),
        }
        self.engine.compute(batch)
        _spend(state.ledger, noise_multiplier, self._privacy.sample_rate)
        if self._detects:
            self._refuse_anomaly(arrays, batch)

    def for_run(
        self, data: Dataset, batch_size: int, epochs: int, max_steps: int | None
    ) -> tuple[Self, Dataset]:
        privacy, state, rows = self._privacy, self.engine.state, _with_random_access(data)
        if rows.rows_each != rows_per_example(self._task):
            raise OrtgradError(
                f"Each example of the data is {rows.rows_each} rows, which this loss would clip "
                "one by one. Use a loss on pairs or triplets, or split_pairs=False."
            )
        per_epoch = rows.batch_count(batch_size)
        rate, noise_multiplier = 1 / per_epoch, privacy.noise_multiplier
        if noise_multiplier is None:
            progress = state.progress
            done = (progress.epoch - progress.first_epoch) * per_epoch
            left = epochs * per_epoch - done - progress.position // batch_size
            left = min(left, max_steps - state.steps) if max_steps else left
            noise_multiplier = (
                privacy.calibrated(_spendings(state), rate, left) if left > 0 else 0.0
            )
            logger.info("The noise multiplier is %.4g.", noise_multiplier)
        if privacy.delta * rows.rows >= 1:
            logger.warning(
                "A delta of %g allows publishing one of the %d rows whole. Give a smaller one.",
                privacy.delta,
                rows.rows,
            )
        stepper = copy(self)
        stepper._privacy = replace(
            privacy,
            noise_multiplier=noise_multiplier,
            epsilon=None,
            batch_size=rows.rows // per_epoch,
            sample_rate=rate,
        )
        return stepper, _PoissonSampled(**vars(rows), insecure_seed=privacy.insecure_seed)

    def _random_bits(self) -> Array:
        state, seed = self.engine.state, self._privacy.insecure_seed
        bits = state.step.backward.inputs[self._task.unique(RANDOM_BITS)]
        draws = sum(spending.steps for spending in state.ledger)
        source = os.urandom if seed is None else _generator(seed, _NOISE, draws).bytes
        return np.frombuffer(source(4 * math.prod(bits.shape)), np.int32).reshape(2, -1)  # type: ignore[arg-type]


def epsilon(state: State) -> float:
    privacy = state.step.optimizer.privacy
    return privacy.spent(_spendings(state)) if privacy else math.inf


def _spendings(state: State) -> list[Spending]:
    """The ledger, in which an update that it does not cover counts as one without noise."""
    uncovered = state.steps - sum(spending.steps for spending in state.ledger)
    return [*state.ledger, Spending(0.0, 1.0, max(uncovered, 0))]


def _spend(ledger: list[Spending], noise_multiplier: float, sample_rate: float) -> None:
    settings = float(noise_multiplier), float(sample_rate)
    before = ledger.pop().steps if ledger and ledger[-1][:2] == settings else 0
    ledger.append(Spending(*settings, before + 1))


@dataclass(frozen=True, eq=False)
class _PoissonSampled(Rows):
    """Each row joins each batch on its own, once an epoch on average, as the accountant assumes."""

    insecure_seed: int | None = None

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        epoch: int = 0,
        start: int = 0,
        rank: int = 0,
        ranks: int = 1,
    ) -> Iterator[Batch]:
        rate, take = 1 / self.batch_count(batch_size), self._taking(epoch)
        for first in batch_starts(start, self.rows, batch_size):
            random = _generator(self.insecure_seed, _SAMPLING, epoch, first)
            chosen = random.choice(self.indices, random.binomial(self.rows, rate), replace=False)
            position = min(first + batch_size, self.rows)
            arrays = take(np.sort(chosen)) if len(chosen) else self._no_rows()
            yield Batch(arrays, len(chosen), position)

    def _no_rows(self) -> dict[str, Array]:
        return {name: x[:0] for name, x in self.take(self.indices[:1]).items()}


def _generator(seed: int | None, *stream: int) -> np.random.Generator:
    """Without a seed, each is seeded anew by the operating system."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def _with_random_access(data: Dataset) -> Rows:
    if isinstance(rows := data.with_random_access(), Rows):
        return rows
    if data.is_packed:
        raise OrtgradError(
            "Private training clips each row, so examples cannot share one. Leave out packing."
        )
    raise OrtgradError(
        "Private training draws its own batches, which an iterable of batches does not allow. "
        "Give arrays or a file, or draw the batches yourself and call step."
    )
