"""A new head, against NumPy, in old and new opsets."""

import numpy as np
import pytest

from models import mlp
from ortgrad import Head, OrtgradError
from ortgrad.model.edits import Edits, load_edited
from ortgrad.model.parameters import find_parameters
from tests.evaluation import predict
from tests.graphs import normal, parse

MASK = np.array([[1, 1, 0], [1, 1, 1]])
TOKENS = (
    "m (float[n,t,4] x, int64[n,t] attention_mask) => (float[n,t,4] logits) { logits = Neg(x) }"
)
IMAGES = "m (float[n,4,h,w] x) => (float[n,4,h,w] logits) { logits = Neg(x) }"


def applied(graph, features):
    weight, bias = (graph.tensors[f"head.{name}"].data.numpy() for name in ("weight", "bias"))
    return features @ weight + bias


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize(
    ("source", "pooling", "pool"),
    [
        (TOKENS, "auto", lambda h: np.stack([h[0, :2].mean(0), h[1].mean(0)])),
        (TOKENS, "max", lambda h: np.stack([h[0, :2].max(0), h[1].max(0)])),
        (TOKENS, "first", lambda h: h[:, 0]),
        (TOKENS, "none", lambda h: h),
        (IMAGES, "auto", lambda h: h.mean((2, 3))),
        (IMAGES, "none", lambda h: np.moveaxis(h, 1, -1)),
    ],
    ids=["mean", "max", "first", "tokens", "global_average", "pixels"],
)
def test_pooling(source, pooling, pool, opset):
    edited = load_edited(parse(source, opset), Edits(head=Head(5, pooling=pooling)))
    feed = {"x": normal(2, 4, 3, 2)}
    if source == TOKENS:
        feed = {"x": normal(2, 3, 4), "attention_mask": MASK}
        feed["x"][0, 2] = -9  # padding, which would win every maximum
    expected = applied(edited.graph, pool(-feed["x"]))
    expected = np.moveaxis(expected, -1, 1) if expected.ndim == 4 else expected
    model = edited.exported({})
    np.testing.assert_allclose(predict(model, feed), expected, rtol=1e-5, atol=1e-6)
    assert model.opset_imports[""] == opset and list(edited.graph.outputs) == ["logits"]


def test_by_default_it_takes_the_place_of_the_last_layer():
    edited, x = load_edited(mlp.build(), Edits(head=Head(3))), normal(2, 64)
    assert find_parameters(edited.graph) == ["fc1.weight", "fc1.bias", "head.weight", "head.bias"]
    w, b = (edited.graph.tensors[name].data.numpy() for name in ("fc1.weight", "fc1.bias"))
    model = edited.exported({})
    expected = applied(edited.graph, np.maximum(x @ w.T + b, 0))
    np.testing.assert_allclose(predict(model, {"x": x}), expected, rtol=1e-4, atol=1e-6)
    assert "fc2.weight" not in model.graph.initializers


def test_the_seed_decides_its_first_weights():
    a, b, c = (
        load_edited(mlp.build(), Edits(head=Head(3), random_seed=seed)) for seed in (1, 1, 2)
    )
    first, again, other = (g.graph.tensors["head.weight"].data.numpy() for g in (a, b, c))
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "hiden"}, 'Did you mean "hidden"'),
        ({"on": "*"}, "Name one"),
        ({"axis": 0}, "other than the batch"),
        ({"pooling": "sum"}, '"mean", "first"'),
        ({"classes": 0}, "positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OrtgradError, match=message):
        load_edited(mlp.build(), Edits(head=Head(**{"classes": 3, **options})))


def classifier(ending, outputs="n,3"):
    return parse(
        f"m (float[n,4] x) => (float[{outputs}] y) {{ hidden = Relu(x) z = MatMul(hidden, w) "
        f"{ending} }}",
        w=normal(4, 3),
        scale=normal(3),
        one=np.array(1, np.float32),
        last=np.array([1]),
    )


@pytest.mark.parametrize(
    "ending",
    [
        "m = ReduceMax(z, last) d = Sub(z, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)",
        "e = Exp(z) s = Add(e, one) y = Reciprocal(s)",
        "r = Relu(z) y = Softmax(r)",
        "r = LayerNormalization(z, scale) y = LogSoftmax(r)",
        "p = Sigmoid(z) y = Add(p, p)",
    ],
)
def test_it_reads_the_features_and_not_the_old_probabilities(ending):
    edited, x = load_edited(classifier(ending), Edits(head=Head(2))), normal(2, 4)
    expected = applied(edited.graph, np.maximum(x, 0))
    np.testing.assert_allclose(predict(edited.exported({}), {"x": x}), expected, rtol=1e-5)


def test_it_reads_the_channels_that_a_last_convolution_read():
    nodes = "{ z = Conv(x, w) p = Sigmoid(z) y = GlobalAveragePool(p) }"
    source = parse(f"m (float[n,4,6] x) => (float[n,1,1] y) {nodes}", w=normal(1, 4, 1))
    edited, x = load_edited(source, Edits(head=Head(2))), normal(2, 4, 6)
    expected = applied(edited.graph, x.mean(2))
    np.testing.assert_allclose(predict(edited.exported({}), {"x": x}), expected, rtol=1e-5)


def test_probabilities_of_several_layers_leave_the_choice_to_the_user():
    source = classifier("p = Sigmoid(z) v = MatMul(x, w) q = Sigmoid(v) y = Mul(p, q)")
    with pytest.raises(OrtgradError, match="Name the features"):
        load_edited(source, Edits(head=Head(2)))
