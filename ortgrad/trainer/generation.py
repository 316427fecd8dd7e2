"""Generating with a task's model, on the weights that are being trained."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.data.kinds import AUDIO_SUFFIXES
from ortgrad.data.text.target_text import DECODER_INPUTS
from ortgrad.generation import Codec, Decoder, Generator, Sampling
from ortgrad.generation.decoder import Source
from ortgrad.generation.generator import BATCH_SIZE
from ortgrad.generation.graphs import has_decoder
from ortgrad.graph.names import listing
from ortgrad.runtime import Buffer
from ortgrad.settings import with_options
from ortgrad.step.task import Task
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder

Options = Mapping[str, Any]

_OF_PROMPTS = "tokenizer", "chat_template", "stop_tokens"


class Generation:
    """Its sessions are made on first use, and read `state` anew at every run.

    Attributes:
        has_encoder: Whether a prompt is an encoder's input, and not the start of the text.
    """

    def __init__(
        self, task: Task, backend: Backend, state: Mapping[str, Buffer], feeder: Feeder
    ) -> None:
        self.task, self._backend, self._state, self._feeder = task, backend, state, feeder
        self.has_encoder = has_decoder(task.model)
        self._seeds = np.random.default_rng(task.options.edits.random_seed)
        self._codec: Codec | None = None

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.task, self._backend.options, self._state)

    def codec(self, data_options: Options | None = None) -> Codec:
        settings = with_options(self._feeder.settings, data_options or {})
        if not self._codec or self._codec.settings.text != settings.text:
            self._codec = Codec(settings)
        return self._codec

    def generator(self, codec: Codec) -> Generator:
        text = codec.settings.text
        own = text.position_limit or text.max_positions or self._feeder.max_positions
        context = text.max_target_positions if self.has_encoder else own
        return Generator(self._decoder, codec.constraints, context)

    def texts(
        self,
        prompts: Any,
        sampling: Sampling,
        seed: int | None,
        batch_size: int | None,
        data_options: Options,
    ) -> list[str]:
        codec, seed = self.codec(data_options), self._seed(seed)
        generate, repeats, found = self.generator(codec), Counter[int](), list[str]()
        for starts, sources in self._prompts(prompts, codec, batch_size, data_options):
            written = generate(starts, sampling, seed, batch_size, sources, repeats)
            found += map(codec.decode, written)
        return found

    def stream(
        self, prompt: Any, sampling: Sampling, seed: int | None, data_options: Options
    ) -> Iterator[str]:
        """The text for one prompt, piece by piece."""
        codec = self.codec(data_options)
        given = [os.fspath(prompt)] if isinstance(prompt, os.PathLike) else [prompt]
        [(start, sources)] = self._prompts(given, codec, None, data_options)
        found = self.generator(codec).stream(start, sampling, self._seed(seed), None, sources)
        return codec.pieces(token for _, token in found)

    def encoded(self, batch: Mapping[str, Array]) -> list[Source]:
        """For each row of a batch from the feeder, what the decoder reads of it."""
        inputs = {name: batch[name] for name in self._encoder_inputs}
        return self._decoder.encode(inputs)[: batch.get(self.task.rows_name)]

    @property
    def _encoder_inputs(self) -> list[str]:
        return [name for name in self.task.model.inputs if name not in DECODER_INPUTS]

    def _seed(self, seed: int | None) -> int:
        return int(self._seeds.integers(1 << 62)) if seed is None else seed

    def _prompts(
        self, prompts: Any, codec: Codec, batch_size: int | None, data_options: Options
    ) -> Iterator[tuple[list[list[int]], list[Source] | None]]:
        """The tokens to go on from, with any encoder's output, a batch of which is large."""
        if not self.has_encoder:
            if unused := [name for name in data_options if name not in _OF_PROMPTS]:
                raise OrtgradError(
                    f"{listing(unused)} would have no effect on a language model's prompts. "
                    "Leave it out."
                )
            yield codec.encode(prompts), None
            return
        start = codec.decoder_start
        for batch in self._encoder_batches(prompts, batch_size, data_options):
            sources = self.encoded(batch)
            yield [start] * len(sources), sources

    def _encoder_batches(
        self, inputs: Any, batch_size: int | None, data_options: Options
    ) -> Iterable[Mapping[str, Array]]:
        names, model = self._encoder_inputs, self.task.model.inputs
        options = {name: x for name, x in data_options.items() if name != "stop_tokens"}
        is_path = isinstance(inputs, str | os.PathLike)
        is_text = isinstance(inputs, str) and not model[names[0]].is_float
        if is_text or (is_path and os.fspath(inputs).lower().endswith(AUDIO_SUFFIXES)):
            inputs = [os.fspath(inputs)]
        elif isinstance(inputs, Mapping) and names[0] in inputs:  # arrays
            rows, options = len(inputs[names[0]]), {}
            unused = (name for name in model if name not in names)
            inputs = {name: np.ones((rows, 1), np.int64) for name in unused} | {**inputs}
        if isinstance(inputs, list) and not inputs:
            return []
        size = batch_size or self._feeder.fixed_size or BATCH_SIZE
        return self._feeder.input_batches(inputs, size, options)
