"""Generating with a task's model, on the weights that are being trained."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ortgrad.generation import Codec, Decoder, Generator, Sampling
from ortgrad.runtime import Buffer
from ortgrad.settings import with_options
from ortgrad.step.task import Task
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder


class Generation:
    """Its sessions are made on first use, and read `state` anew at every run."""

    def __init__(
        self, task: Task, backend: Backend, state: Mapping[str, Buffer], feeder: Feeder
    ) -> None:
        self._task, self._backend, self._state, self._feeder = task, backend, state, feeder
        self._seeds = np.random.default_rng(task.options.edits.random_seed)
        self._codec: Codec | None = None

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._task, self._backend.options, self._state)

    def codec(self, data_options: Mapping[str, Any] | None = None) -> Codec:
        settings = with_options(self._feeder.settings, data_options or {})
        if not self._codec or self._codec.settings.text != settings.text:
            self._codec = Codec(settings)
        return self._codec

    def generator(self, codec: Codec) -> Generator:
        text = codec.settings.text
        return Generator(
            self._decoder, codec.constraints, text.position_limit or text.max_positions
        )

    def tokens(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int,
        batch_size: int | None = None,
    ) -> list[list[int]]:
        """What follows each prompt, with the stop token if one came. Equal prompts draw apart."""
        return self.generator(self.codec())(prompts, sampling, seed, batch_size)

    def texts(
        self,
        prompts: Any,
        sampling: Sampling,
        seed: int | None,
        batch_size: int | None,
        data_options: Mapping[str, Any],
    ) -> list[str]:
        seed = int(self._seeds.integers(1 << 62)) if seed is None else seed
        codec = self.codec(data_options)
        found = self.generator(codec)(codec.encode(prompts), sampling, seed, batch_size)
        return [*map(codec.decode, found)]
