"""Taking a training batch's rows apart again, into a prompt and the answer that is taught."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradient_builders.core import Array
from ortgrad.generation.graphs import MASK, POSITIONS


class Exchange(NamedTuple):
    """The prompt is empty where every token is taught, as in plain text."""

    prompt: list[int]
    answer: list[int]


def exchanges(batch: Mapping[str, Array], ids: Array, is_taught: Array) -> Iterator[Exchange]:
    """An example's answer is its last run of taught tokens, and all before that is its prompt."""
    for row, (tokens, taught) in enumerate(zip(ids, is_taught, strict=True)):
        for own in _examples(batch, row, len(tokens)):
            if len(places := np.flatnonzero(taught[own])):
                end = places[-1] + 1
                start = max(np.flatnonzero(~taught[own][:end]), default=-1) + 1
                yield Exchange(tokens[own][:start].tolist(), tokens[own][start:end].tolist())


def _examples(batch: Mapping[str, Array], row: int, width: int) -> list[Array]:
    """The places of each example in a row, which may be padded, or packed with several."""
    places, starts = np.arange(width), np.zeros(width, bool)
    if (mask := batch.get(MASK)) is not None and mask.ndim == 2:
        places = places[mask[row] != 0]
    elif mask is not None:  # an example's first token does not attend to the one before it
        pairs = mask[row].reshape(-1, width, width)[0]
        starts[1:] = pairs.diagonal(-1) != pairs.diagonal()[1:]
    if (positions := batch.get(POSITIONS)) is not None:
        starts |= positions.reshape(-1, *positions.shape[-2:])[0, row] == 0
    bounds = sorted({0, *np.flatnonzero(starts[places]).tolist(), len(places)})
    return [places[start:end] for start, end in pairwise(bounds)]
