"""What `predict` makes of data, for a model that writes text."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, repeat
from typing import Any

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.data import Dataset, Sampler
from ortgrad.data.dataset import Batch
from ortgrad.generation import Sampling
from ortgrad.generation.graphs import IDS, MASK
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation
from ortgrad.trainer.judge import exchanges_of


class Continuations:
    """Greedy texts. An answer that the data holds is left out of its prompt."""

    def __init__(
        self,
        generation: Generation,
        feeder: Feeder,
        sampling: Sampling,
        batch_size: int,
        data_options: Mapping[str, Any],
    ) -> None:
        self._generation, self._feeder, self._sampling = generation, feeder, sampling
        self._size, self._options = batch_size, data_options

    def __call__(self, source: Any, data: Dataset) -> Iterator[str]:
        """`data` is `source`, opened without labels."""
        generation = self._generation
        codec = generation.codec(self._options)
        generate, size = generation.generator(codec), self._size
        if generation.has_encoder:
            for batch in data.batches(Sampler(size)):
                sources = generation.encoded(self._feeder.filled(batch.arrays))
                starts = [codec.decoder_start] * len(sources)
                yield from map(codec.decode, generate(starts, self._sampling, 0, size, sources))
            return
        prompts = self._prompts(source, data, codec.settings.text.pad_id or 0)
        while some := list(islice(prompts, size)):
            yield from map(codec.decode, generate(some, self._sampling, 0, size))

    def _prompts(self, source: Any, data: Dataset, pad_id: int) -> Iterator[list[int]]:
        task = self._generation.task
        answered: Iterator[Batch | None] = repeat(None)
        if isinstance(source, str | os.PathLike | list):  # an iterator cannot be read twice
            with suppress(OrtgradError):  # it holds no answers
                answered = self._feeder.open(source, self._options).batches(Sampler(1))
        for batch, labelled in zip(data.batches(Sampler(1)), answered, strict=False):
            found = exchanges_of(task, labelled.arrays) if labelled else []
            if len(found) == batch.rows and all(x.prompt for x in found):
                yield from (x.prompt for x in found)
            else:
                yield from self._unpadded(batch.arrays, pad_id)

    def _unpadded(self, batch: Mapping[str, Array], pad_id: int) -> Iterator[list[int]]:
        inputs = self._generation.task.model.inputs
        name, mask = IDS if IDS in inputs else next(iter(inputs)), batch.get(MASK)
        for row, ids in enumerate(batch[name]):
            tokens = (ids if mask is None or mask.ndim > 2 else ids[mask[row] != 0]).tolist()
            is_padded = isinstance(inputs[name].shape[1], int) and len(tokens) == len(ids)
            while is_padded and tokens[1:] and tokens[-1] == pad_id:
                tokens.pop()
            yield tokens
