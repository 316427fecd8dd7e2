"""Choosing a token from logits."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from gradient_builders.core import Array
from ortgrad.arguments import check_count, check_number, require, require_positive


@dataclass(frozen=True)
class Sampling:
    """How text is generated. The filters apply in this order, as in Transformers.

    Attributes:
        max_new_tokens: A text also ends at a stop token, and at the model's context length.
        temperature: Divides the logits. 0 is greedy: the likeliest token is taken.
        top_k: Sample only from this many of the likeliest tokens. None or 0 is all.
        top_p: Sample only from the fewest likeliest tokens that have this much probability.
        repetition_penalty: Above 1, makes the tokens so far less likely. By default the folder's.
    """

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        check_number("temperature", self.temperature)
        if self.top_k is not None:
            check_count("top_k", self.top_k, least=0)
        is_share = isinstance(self.top_p, Real) and 0 < self.top_p <= 1
        require(is_share, "top_p", self.top_p, "above 0 and at most 1")
        if self.repetition_penalty is not None:
            require_positive("repetition_penalty", self.repetition_penalty)

    def choose(self, logits: Array, rng: np.random.Generator) -> int:
        """From one row of logits. Tokens that tie at a filter's edge are all kept."""
        if not self.temperature:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - logits.max()).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            mass = (ranked := np.sort(weights)[::-1]).cumsum()
            weights[weights < ranked[mass.searchsorted(self.top_p * mass[-1])]] = 0
        mass = weights.cumsum()
        return int(tokens[mass.searchsorted(rng.random() * mass[-1], "right")])
