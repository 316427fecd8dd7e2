"""What a model's files say about its text: where it starts and stops, and what it may not hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradient_builders.core import Array
from ortgrad.generation.sampling import Sampling
from ortgrad.settings import Files
from ortgrad.settings.configs import Configs, ids_in
from ortgrad.settings.files import GENAI


@dataclass(frozen=True)
class Constraints:
    """The settings of `generation_config.json` that change greedy text, by their names there."""

    eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    forced_bos_token_id: Sequence[int] = ()
    forced_eos_token_id: Sequence[int] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, files: Files) -> Self:
        configs = Configs(files)
        # Transformers reads config.json only where there is no generation_config.json.
        own = configs.generation if configs.generation.values else configs.model
        places = files.config(GENAI).part("search"), own

        def said(key: str, kind: Any) -> Any:
            found = (x for place in places if (x := place.get(key, kind)) is not None)
            return next(found, getattr(cls, key))

        if (penalty := said("repetition_penalty", float)) <= 0:
            raise next(x for x in places if x.values.get("repetition_penalty") == penalty).wrong(
                "repetition_penalty"
            )
        return cls(
            eos_token_id=configs.token_ids("eos_token"),
            suppress_tokens=ids_in(own, "suppress_tokens"),
            begin_suppress_tokens=ids_in(own, "begin_suppress_tokens"),
            bad_words_ids=[*filter(None, said("bad_words_ids", list[list[int]]))],
            forced_bos_token_id=ids_in(own, "forced_bos_token_id")[:1],
            forced_eos_token_id=ids_in(own, "forced_eos_token_id"),
            min_length=said("min_length", int),
            min_new_tokens=said("min_new_tokens", int),
            no_repeat_ngram_size=said("no_repeat_ngram_size", int),
            repetition_penalty=penalty,
        )

    def stopping_at(self, tokens: Sequence[int]) -> Self:
        return replace(self, eos_token_id=[*dict.fromkeys([*self.eos_token_id, *tokens])])

    def applied(self, logits: Array, tokens: list[int], new: int, sampling: Sampling) -> Array:
        """The logits for what follows `tokens`, of which the last `new` were generated."""
        banned = [*self.suppress_tokens, *self._completing(tokens)]
        if not new:
            banned += self.begin_suppress_tokens
        if new < self.min_new_tokens or len(tokens) < self.min_length:
            banned += self.eos_token_id
        forced = self.forced_bos_token_id if len(tokens) == 1 else ()
        if new == sampling.max_new_tokens - 1:
            forced = self.forced_eos_token_id or forced
        known = range(len(logits))
        if forced := [token for token in forced if token in known]:
            return np.where(np.isin(known, forced), 0, -np.inf)
        penalty = sampling.repetition_penalty or self.repetition_penalty
        if penalty == 1 and not banned:
            return logits
        logits = logits.copy()
        if penalty != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        logits[[token for token in banned if token in known]] = -np.inf
        return logits

    def _completing(self, tokens: list[int]) -> list[int]:
        """The tokens that would complete a bad word, or repeat an n-gram."""
        found = [
            last
            for *start, last in self.bad_words_ids
            if (tokens[-len(start) :] == start if start else last not in self.eos_token_id)
        ]
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            ngrams = sliding_window_view(tokens, size)
            found += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
        return found
