"""The loop of generation, on tokens."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError
from ortgrad.arguments import check_count
from ortgrad.data.text.tokens import MOST_TOKENS
from ortgrad.generation.constraints import Constraints
from ortgrad.generation.decoder import Batch, Decoder, Source
from ortgrad.generation.sampling import Sampling
from ortgrad.settings.configs import least

BATCH_SIZE = 16

_MOST_IDLE = 1 / 4  # of a batch's rows. Dropping the finished ones copies the others' caches.


@dataclass
class _Row:
    index: int
    tokens: list[int]
    source: Source
    rng: np.random.Generator
    new: int = 0
    is_done: bool = False


class Generator:
    """Continues sequences of tokens. A row's tokens do not depend on the rows beside it."""

    def __init__(self, decoder: Decoder, constraints: Constraints, context: int | None) -> None:
        self.decoder, self.constraints = decoder, constraints
        self._context = least(context, decoder.fixed_length) or MOST_TOKENS

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int = 0,
        batch_size: int | None = None,
        sources: Sequence[Source] | None = None,
        repeats: Counter[int] | None = None,
    ) -> list[list[int]]:
        """The tokens that follow each prompt, with the stop token if one came.

        Calls that share `repeats` sample as one call with all of their prompts would.
        """
        found: list[list[int]] = [[] for _ in prompts]
        for index, token in self.stream(prompts, sampling, seed, batch_size, sources, repeats):
            found[index].append(token)
        return found

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seed: int = 0,
        batch_size: int | None = None,
        sources: Sequence[Source] | None = None,
        repeats: Counter[int] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Each new token as soon as it is chosen, after the number of its prompt."""
        check_count("seed", seed, least=0)
        check_count("batch_size", size := BATCH_SIZE if batch_size is None else batch_size)
        size = min(size, self.decoder.fixed_rows or size)
        repeats = Counter() if repeats is None else repeats
        rows = self._rows(prompts, sources or [{}] * len(prompts), seed, repeats)
        while rows := sorted((x for x in rows if not x.is_done), key=lambda x: len(x.tokens)):
            for group in [list(group) for _, group in groupby(rows, self._kind)]:
                for start in range(0, len(group), size):
                    yield from self._continue(group[start : start + size], sampling)

    def _rows(
        self,
        prompts: Sequence[Sequence[int]],
        sources: Sequence[Source],
        seed: int,
        repeats: Counter[int],
    ) -> list[_Row]:
        """A row's random numbers follow from the seed, its prompt, and how often that came."""
        rows = []
        for index, (prompt, source) in enumerate(zip(prompts, sources, strict=True)):
            if not 0 < len(prompt) < self._context:
                raise OrtgradError(
                    f"Prompt {index + 1} has {len(prompt)} tokens, and the model takes "
                    f"{self._context} with its answer. Give from 1 to {self._context - 1}."
                )
            tokens = [int(token) for token in prompt]
            repeats[key := zlib.crc32(np.array(tokens, "<i8").tobytes())] += 1
            rng = np.random.default_rng([seed, key, repeats[key]])
            rows.append(_Row(index, tokens, source, rng))
        return rows

    def _kind(self, row: _Row) -> int:
        """Rows of one kind can share a step."""
        graphs, length = self.decoder.graphs, len(row.tokens)
        return length > (graphs.boundary or length) if graphs.is_ragged else length

    def _continue(self, rows: list[_Row], sampling: Sampling) -> Iterator[tuple[int, int]]:
        """Until all rows are done, or must be read again from their start."""
        decoder, batch = self.decoder, None
        logits: Sequence[Array] | Array
        logits, pasts = decoder.read([row.tokens for row in rows], [row.source for row in rows])
        longest = max(len(row.tokens) for row in rows)
        most = min(longest + sampling.max_new_tokens, self._context)
        if (boundary := decoder.graphs.boundary) and longest <= boundary:
            most = min(most, boundary)  # past it, the keys in the cache are rotated wrongly
        while True:
            for row, scores in zip(rows, logits, strict=True):
                if not row.is_done:
                    yield row.index, self._extend(row, scores, sampling)
            left = [n for n, row in enumerate(rows) if not row.is_done]
            if not left or not decoder.graphs.step or max(len(rows[n].tokens) for n in left) > most:
                return
            is_idle = len(rows) - len(left) >= _MOST_IDLE * len(rows)
            if not batch or is_idle or batch.width == batch.capacity:
                batch = Batch(
                    decoder, batch.pasts(left) if batch else [pasts[n] for n in left], most
                )
                rows, pasts = [rows[n] for n in left], []
            logits = batch.advance([row.tokens[-1] for row in rows])

    def _extend(self, row: _Row, logits: Array, sampling: Sampling) -> int:
        logits = logits.astype(np.float32, copy=False)
        if not np.isfinite(logits.max()):
            raise OrtgradError(
                f"The model's logits for prompt {row.index + 1} are not finite. Its weights have "
                "diverged, or it overflows in half precision: train with a lower learning rate, "
                "or use a float32 file."
            )
        logits = self.constraints.applied(logits, row.tokens, row.new, sampling)
        row.tokens.append(token := sampling.choose(logits, row.rng))
        row.new += 1
        is_full = row.new == sampling.max_new_tokens or len(row.tokens) == self._context
        row.is_done = is_full or token in self.constraints.eos_token_id
        return token
