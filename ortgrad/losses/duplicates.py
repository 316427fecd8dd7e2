"""Recognising the rows of a batch that hold the same text."""

import numpy as np

from gradient_builders.core import DataType, Tensor, constant, op
from ortgrad.graph.graph import Graph

_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_PLACES = 1024
# Sums of their products with token ids are exact in float64, in whatever order they are taken.
_FACTORS = np.random.RandomState(0).randint(1 << 19, 1 << 20, _PLACES).astype(np.float64)


def text_hashes(graph: Graph, *, among_others: bool = False) -> Tensor | None:
    """A hash of each row's tokens, whatever its padding. None if the rows are not texts.

    With `among_others`, the model may take more than the text, such as the image that it describes.
    """
    inputs = graph.inputs
    ids = next(iter(inputs.values())) if len(inputs) == 1 else inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if ids is None or not ids.dtype.is_integer() or len(ids.spec.shape or ()) != 2:
        return None
    if len(inputs) > 1 and inputs.keys() - _TOKEN_INPUTS and not among_others:
        return None
    if mask is None:
        mask = op.Expand(1, ids.sizes)
    elif len(mask.spec.shape or ()) != 2:
        return None
    is_real = ~mask.equal(0)
    place = is_real.cast(DataType.INT64).cumsum(1)
    # On CUDA, Mod would check its divisor on the host.
    factors = op.Gather(constant(_FACTORS), place - op.Div(place, _PLACES) * _PLACES)
    terms = (ids.cast(DataType.DOUBLE) + 1) * is_real.cast(DataType.DOUBLE) * factors
    return terms.sum(1).cast(DataType.INT64)


def pairs_equal(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.unsqueeze(1).equal(columns.unsqueeze(0))
