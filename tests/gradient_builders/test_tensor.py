"""Symbolic tensors against NumPy's arrays."""

import numpy as np
import pytest

from gradient_builders.core import constant
from ortgrad import OrtgradError, Trainer
from ortgrad.graph.normalize import load
from ortgrad.losses.objective import Objective
from tests.evaluation import built, with_gradients
from tests.graphs import normal, parse
from tests.oracle import session

X = normal(3, 4, 5)
# Each picks elements, so NumPy tells its gradient too. m is a mask of x's first two axes.
SELECTIONS = """
    x[0]; x[-1, 2]; x[:, 0]; x[..., -2]; x[1:, :-1, ::2]; x[::-1]; x[:, 3:0:-2]; x[-9::-1];
    x[:, 9:-9:-1]; x[5:]; x[None, ..., None, 1]; x[()]; x[:, [2, 0, 2]]; x[[0, -1], [1, 1]];
    x[:, [[0], [3]], [1, -2]]; x[[0, 2], :, [4, 0]]; x[0, :, [1, 2]]; x[:, 0, [1, 2]];
    x[:, [0], ..., [1]]; x[[1], None, [2]]; x[m]; x[m, 1:3]; x[m, 0]; x[:, m[0]];
    x[[True, False, True]]; x[np.int64(1)]; x[: m.sum() - 5]; x.T; x.transpose((1, -1, 0));
    x.reshape(-1, 5); x.reshape(x.shape[0], -1); x.reshape(-1); x.ravel(); x.flatten()
"""
FORMULAS = """
    x.min(axis=1); x.max((0, 2), keepdims=True); x.prod(-1); x.sum(axis=0); x.var();
    x.std(1, ddof=1); x.var((0, 2), ddof=1, keepdims=True); x.argmax(); x.argmax(keepdims=True);
    x.argmin(1); x.cumsum(); x.cumsum(-1); x.clip(-0.5, 0.5); x.clip(max=x[0]); (x > 1).any(2);
    (x > -1).all(axis=0); (x > 0).sum(); (x > 0).mean(1); (x > 0).argmax(1); (x > 0).cumsum(0);
    x[x > 0]; x[:, None, 0].squeeze(); x.astype("int32"); x[0] * x.ndim;
    x[m[:, 0].astype("int32")]
"""
M = np.arange(12).reshape(3, 4) % 2 == 0


def graph_of(shape):
    rows = shape.rpartition(",")[0]
    return load(
        parse(f"g (float[{shape}] x, bool[{rows}] m) => (float[{shape}] y) {{ y = Neg(x) }}")
    )


@pytest.mark.parametrize("shape", ["3,4,5", "a,b,c"])
@pytest.mark.parametrize("text", [text.strip() for text in SELECTIONS.split(";")])
def test_selections_and_their_gradients(text, shape):
    graph = graph_of(shape)
    y = eval(text, {"np": np, **graph.inputs})
    places = eval(text, {"np": np, "x": np.arange(X.size).reshape(X.shape), "m": M})
    feed = {"x": X, "m": M}
    np.testing.assert_array_equal(
        session(built(graph, {"z": y}))(feed)["z"], X.flat[places], strict=True
    )
    seed = normal(*places.shape)
    objective = Objective((y * seed).sum(), constant(1.0))
    expected = np.bincount(places.ravel(), seed.ravel(), X.size).reshape(X.shape)
    found = session(with_gradients(graph, objective, ["x"]))(feed)["d_x"]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("text", [text.strip() for text in FORMULAS.split(";")])
def test_formulas(text):
    graph, feed = graph_of("a,b,c"), {"x": X, "m": M}
    found = session(built(graph, {"z": eval(text, dict(graph.inputs))}))(feed)["z"]
    expected = eval(text, dict(feed))
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[0, 4]", "outside axis 1"),
        ("x[0, 0, 0, 0]", "too many indices"),
        ("x[0.5]", "Give integers"),
        ("x[True]", "a mask of booleans"),
        ("x[:, m]", "does not fit"),
        ("list(x)", "cannot be counted"),
        ("m.T[0, 0].reshape(x.shape[0], -1)", "x.size"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(OrtgradError, match=message):
        eval(text, dict(graph_of("n,4,5").inputs))


def test_a_masked_loss_leaves_out_the_rows_that_fill_a_short_batch():
    def loss(y):
        first, _ = y.T
        return y[first > 0]

    model = parse("g (float[4,2] x) => (float[4,2] y) { y = MatMul(x, w) }", w=np.eye(2, dtype="f"))
    with Trainer(model, loss, threads=1) as trainer:
        assert trainer.step({"x": np.array([[-1, 9], [1, 2], [3, 6]], "f")}) == pytest.approx(3)
