"""One example as a language model is trained on it."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, plain
from ortgrad.data.fields import Field
from ortgrad.data.language.reader import Reader
from ortgrad.data.language.shards import ShardBlock
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import IGNORED
from ortgrad.data.text.tokens import load_tokenizer

_FIELDS = [Field("input_ids", np.dtype(np.int64)), Field("labels", np.dtype(np.int64), target=True)]


@dataclass(frozen=True)
class Preview:
    """An example's tokens. As text, it has those that count between ⟦ and ⟧."""

    place: str
    ids: list[int]
    tokens: list[str]
    counts: list[bool]
    """Whether the loss covers predicting each token. It never does the first."""
    runs: list[tuple[str, bool]]
    """The text, in pieces that count and pieces that do not."""

    def __str__(self) -> str:
        text = "".join(f"⟦{piece}⟧" if counts else piece for piece, counts in self.runs)
        heading = f"{sum(self.counts)} of the {len(self.ids)} tokens in {self.place} ⟦count⟧:"
        return "\n".join([heading, *map(plain, text.split("\n"))])


def preview_of(blocks: list[ShardBlock], index: int, options: DataOptions) -> Preview:
    reader, seen = Reader(blocks, _FIELDS, replace(options, causal_lm=True)), 0
    for items in map(reader.read, blocks):
        if 0 <= index - seen < len(items):
            item = items[index - seen]
            [(ids, labels)] = reader.encode([item])
            counts = [False, *(labels[1:] != IGNORED).tolist()]
            return _decoded(item.place, ids.tolist(), counts, load_tokenizer(options.tokenizer))
        seen += len(items)
    raise OrtgradError(f"There is no example {index}. Give a number from 0 to {seen - 1}.")


def _decoded(place: str, ids: list[int], counts: list[bool], tokenizer: Any) -> Preview:
    runs, end, shown = [], 0, 0
    for does_count, run in groupby(counts):
        end += len(list(run))
        # From the start, since a decoder drops the first token's space.
        text = tokenizer.decode(ids[:end], skip_special_tokens=False)
        runs.append((text[shown:], does_count))
        shown = len(text)
    return Preview(place, ids, list(map(tokenizer.id_to_token, ids)), counts, runs)
