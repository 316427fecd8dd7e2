"""Masks taken apart, and put together again: the runtime's value of the whole is the oracle."""

import numpy as np
import pytest

from gradient_builders.core import COMPOSITE, DataType, arange, constant, full, op
from gradient_builders.rules.attention import Attention
from models.zoo import ARCHITECTURES
from ortgrad import Trainer
from ortgrad.compiler import pipeline
from ortgrad.compiler.masks import Masks
from ortgrad.compiler.simplify import simplifier
from tests.compiler.native import floats, loaded, traced
from tests.compiler.test_attention import LOWEST, hiding

N, HIDDEN = 7, -30_000.0
REAL = np.array([[1, 1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1, 1]])
BOOL, FLOAT = DataType.BOOL, DataType.FLOAT


def gap(n):
    return arange(n).unsqueeze(1) - arange(n).unsqueeze(0)


def expanded(real, n):
    return op.Expand(real.unsqueeze([1, 2]), [real.size(0), 1, n, n]).cast(FLOAT)


def inverted(real, n):
    flipped = 1 - expanded(real, n)
    return op.Where(flipped.cast(BOOL), LOWEST, flipped)


def lower_triangle(n, **attrs):
    return op.Trilu(full([n, n], 1, FLOAT), upper=0, **attrs)


# The bias; how far behind and ahead a query sees; and whether what is left varies with the query.
MASKS = {
    "causal": (lambda real, n: hiding(gap(n) >= 0, -np.inf), None, 0, None),
    "strictly": (lambda real, n: op.Where(gap(n) < 0, LOWEST, constant(0.0)), None, 0, None),
    "window": (lambda real, n: hiding((gap(n) >= 0) & (gap(n) < 3), -1e4), 2, 0, None),
    "both ways": (lambda real, n: hiding(~((gap(n) > 2) | (gap(n) + 1 < 0)), -1e9), 2, 1, None),
    "upper": (lambda real, n: op.Trilu(full([n, n], LOWEST, FLOAT), 1), None, 0, None),
    "lower": (lambda real, n: hiding(~lower_triangle(n).equal(0.0), -np.inf), None, 0, None),
    "cast": (lambda real, n: hiding(lower_triangle(n).cast(BOOL), -np.inf), None, 0, None),
    "stored": (lambda real, n: constant(np.triu(np.full((N, N), LOWEST, "f"), 2)), None, 1, None),
    "cut from a buffer": (
        lambda real, n: hiding(
            constant(np.tri(20, dtype=bool)).slice(0, 0, n).slice(1, 0, n), LOWEST
        ),
        None,
        0,
        None,
    ),
    "padding": (inverted, None, None, False),
    "added up": (
        lambda real, n: (hiding(gap(n) >= 0, -1e9).unsqueeze([0, 1]) + inverted(real, n)).slice(
            3, 0, n
        ),
        None,
        0,
        False,
    ),
    "filled in": (
        lambda real, n: op.Where(expanded(real, n) < 1, LOWEST, hiding(gap(n) >= 0, LOWEST)),
        None,
        0,
        False,
    ),
    "without the diagonal": (lambda real, n: hiding(gap(n) > 0, -np.inf), None, None, True),
    "every other key": (lambda real, n: hiding(gap(n) * 2 >= 1, -np.inf), None, None, True),
    "a first key for all": (
        lambda real, n: hiding((gap(n) < 2) | (arange(n) < 1), -np.inf),
        None,
        None,
        True,
    ),
    "shifted by a slice": (
        lambda real, n: hiding(gap(n + 1).slice(1, 1).slice(0, 0, n) >= -2, LOWEST),
        None,
        None,
        True,
    ),
    "transposed": (lambda real, n: hiding((gap(n) >= 0).T, LOWEST), None, None, True),
    "too mild": (lambda real, n: hiding(gap(n) >= 0, -30.0), None, None, True),
    "slopes": (lambda real, n: hiding(gap(n) >= 0, LOWEST) - gap(n).cast(FLOAT), None, 0, True),
}


@pytest.mark.parametrize(("mask", "behind", "ahead", "is_dense"), MASKS.values(), ids=MASKS)
def test_the_parts_make_the_whole(mask, behind, ahead, is_dense):
    def both(q, real):
        whole = mask(real, q.size(1))
        bias = whole.unsqueeze(range(4 - whole.rank))
        masks = Masks.of(Attention(q, q, q, constant(1.0), bias=bias))
        rest = masks.bias(HIDDEN)
        assert (masks.behind, masks.ahead) == (behind, ahead)
        assert (None if rest is None else rest.shape[2] != 1) == is_dense
        return whole, constant(0.0) + 0 if rest is None else rest

    graph, feeds = traced(both, floats(2, N, 1, 8), REAL, shapes=[("b", "n", 1, 8), ("b", "n")])
    whole, rest = loaded(graph, "portable")[0](feeds)
    distance = np.arange(N)[:, None] - np.arange(N)
    is_inside = (distance <= (N if behind is None else behind)) & (
        -distance <= (N if ahead is None else ahead)
    )
    found, expected = np.broadcast_arrays(
        np.where(is_inside, rest, HIDDEN), np.where(whole > -1e4, whole, HIDDEN)
    )
    np.testing.assert_array_equal(found, expected)


def test_a_window_over_other_keys_stays_a_bias():
    """Some queries might see no key in it, which cuDNN's own band does not allow for."""

    def masks_of(q, k):
        distance = arange(q.size(1)).unsqueeze(1) - arange(k.size(1))
        allowed = ((distance >= 0) & (distance < 3)).unsqueeze([0, 1])
        masks = Masks.of(Attention(q, k, k, constant(1.0), allowed, constant(-np.inf)))
        assert (masks.behind, masks.ahead, len(masks.allowed)) == (None, 0, 1)
        return q

    traced(masks_of, floats(1, 9, 1, 8), floats(1, 2, 1, 8))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(("name", "ahead"), [("bert", None), ("gpt2", 0), ("llama", 0)])
def test_an_export_s_mask_is_a_band_and_a_row_of_keys(name, ahead, exporter, monkeypatch):
    found, lower = [], pipeline.lower

    def watched(graph, options):
        for node in graph.rewritten(simplifier(options)).nodes:
            if node.operator == f"{COMPOSITE}::Attention":
                masks = Masks.of(Attention.of(node.attrs["names"], node.inputs))
                found.append((masks.behind, masks.ahead, masks.bias(HIDDEN).shape[1:3]))
        return lower(graph, options)

    monkeypatch.setattr(pipeline, "lower", watched)
    Trainer(ARCHITECTURES[name].export(exporter), "mse", kernels="native")
    assert found == [(None, ahead, (1, 1))] * 2
