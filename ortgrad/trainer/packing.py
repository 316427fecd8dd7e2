"""Finding out, by running it, whether a model keeps the examples of a packed row apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError
from ortgrad.data.fields import Array, Field
from ortgrad.data.text.collation import Collator, token_roles
from ortgrad.data.text.tokens import Tokens

_TOKENS = 8  # of each example in the trial
_ROUNDING = {2: 2e-2, 4: 1e-3, 8: 1e-3}  # of the largest output, by the bytes of its type


def require_separation(
    fields: Sequence[Field], predict: Callable[[dict[str, Array]], Mapping[str, Any]]
) -> None:
    """An example's outputs must change neither with the one before it nor with its place."""
    collate = Collator(token_roles(fields), causal=True)
    length = min(_TOKENS, (collate.ids.size(1) or 2 * _TOKENS) // 2)
    vocabulary = len(collate.ids.valid or range(_TOKENS))
    ids = np.random.default_rng(0).integers(vocabulary, size=(2, length))
    example, first, other = (Tokens(x) for x in (*ids, (ids[1] + 1) % vocabulary))

    def outputs(*row: Tokens) -> list[Array]:
        """The outputs that have a value for each token, at the tokens of `example`."""
        batch, start = collate([row]), length * (row[0] is not example)
        shape = batch[collate.ids.name].shape
        found = (y for y in predict(batch).values() if np.shape(y)[:2] == shape)
        return [y[0, start : start + length] for y in found]

    alone, after, after_other = (
        outputs(example, first),
        outputs(first, example),
        outputs(other, example),
    )
    if not (after and all(map(np.array_equal, after, after_other))):
        _refuse(
            "its tokens attend to the example before them. That takes an attention_mask of the "
            "shape [batch, 1, tokens, tokens], or attention that follows position_ids"
        )
    for own, moved in zip(alone, after, strict=True):
        error = np.abs(own.astype(float) - moved.astype(float)).max()
        if not error <= _ROUNDING.get(own.itemsize, 0) * np.abs(own.astype(float)).max():
            _refuse("its positions do not start again with each example. That takes position_ids")


def _refuse(reason: str) -> None:
    raise OrtgradError(
        f"This model cannot keep packed examples apart: {reason}. Leave out packing: batches are "
        "grouped by length, which saves most of the padding."
    )
