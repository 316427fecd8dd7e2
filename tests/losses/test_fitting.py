"""A target of another shape is refused, and never reshaped."""

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad import OrtgradError, losses
from tests.graphs import normal, parse
from tests.losses.test_losses import evaluate, model

X, W = normal(2, 3, 5, 7), normal(3, 3, 2, 2)
# Its output is [n, 3, 4, 6] for X, sizes that no input has.
SHRINKING = parse("m (float[n,3,h,w] x) => (float[n,3,?,?] y) { y = Conv(x, k) }", k=W)
IMAGE, CLASSES = np.full((2, 3, 4, 6), 0.5, np.float32), np.zeros((2, 4, 6), np.int64)


def of_ours(y, target=losses.Target("int64", [None] * 3)):  # noqa: B008
    return losses.CrossEntropy()(y, target)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        *((name, IMAGE) for name in ("mse", "huber", "bce_with_logits", "soft_cross_entropy")),
        *((name, CLASSES) for name in ("cross_entropy", "dice", "focal")),
        (lambda y, target: abs(y - target), IMAGE),
        (of_ours, CLASSES),
    ],
)
def test_sizes_that_only_the_run_knows_are_checked(loss, target):
    made = ortgrad.Trainer(SHRINKING, loss, threads=1, kernels="portable")
    assert np.isfinite(made.step((X, target)))
    for wrong in (target.swapaxes(-1, -2), target[..., :1, :], target[..., :3]):
        with pytest.raises(OrtgradError, match="target must have the shape"):
            made.step((X, wrong))
    assert made.steps == 1


def test_each_examples_gradient_passes_the_check():
    made = ortgrad.Trainer(SHRINKING, "mse", threads=1, kernels="portable")
    each, whole = made.per_example_gradients((X, IMAGE)), made.gradients((X, IMAGE))
    np.testing.assert_allclose(each["k"].mean(0), whole["k"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("declared", "shape"), [("n,t", (2, 3)), ("n,h,w", (2, 3, 4)), ("n,1,h,w", (2, 1, 3, 4))]
)
def test_a_written_graph_fails_on_a_transposed_target(declared, shape):
    with pytest.raises(Exception, match="target must have the shape"):
        evaluate(model(declared), "mse", x=normal(*shape), target=normal(*shape).swapaxes(-1, -2))


@pytest.mark.parametrize("declared", ["n,t", "2,t", "n,t,3"])
def test_a_written_graph_does_not_broadcast_a_short_target(declared):
    rest = (3,) * declared.endswith("3")
    with pytest.raises(Exception, match="target must have the shape"):
        evaluate(model(declared), "mse", x=normal(2, 4, *rest), target=normal(2, 1, *rest))


def test_where_the_rank_is_unknown_only_axes_of_one_may_differ():
    source = parse("m (float[a,b,c] x) => (float[] y) { y = Squeeze(x) }")
    source.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, None))
    x, target = normal(2, 1, 3), normal(2, 3, 1, seed=1)
    found = evaluate(source, "mse", x=x, target=target)
    assert found["loss"] == pytest.approx(((x.ravel() - target.ravel()) ** 2).mean())
    with pytest.raises(Exception, match="target must have the shape"):
        evaluate(source, "mse", x=x, target=normal(3, 2))


def test_a_transposed_mask_is_refused():
    source = parse("m (float[2,3,5] x, int64[3,2] real) => (float[2,3,5] y) { y = Neg(x) }")
    with pytest.raises(OrtgradError, match=r'"real" is int64\[3, 2\]|needs'):
        evaluate(source, losses.KLDivergence(axis=-1, mask="real"))
