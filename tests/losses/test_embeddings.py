"""Embeddings are pooled as the model is served, and an example has any number of negatives."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as f

import ortgrad
from ortgrad import OrtgradError, losses
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from tests.graphs import normal, parse
from tests.losses.test_losses import assert_matches, evaluate, model, served
from tests.losses.test_task_losses import ranking

X = normal(6, 3, 5)
MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]])
POOLINGS = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "mean_sqrt_len": lambda x: x.sum(0) / len(x) ** 0.5,
    "weighted_mean": lambda x: (w := torch.arange(1.0, len(x) + 1)) @ x / w.sum(),
}


def encoder(tokens="last_hidden_state", pooled=None):
    """Its pooled output, if it has one, is each feature's least value."""
    outputs, least = tokens, ""
    if pooled:
        outputs, least = f"{pooled}, {tokens}", f"{pooled} = ReduceMin<keepdims=0>(x, one)"
    return parse(
        f"""m (float[n,t,5] x, int64[n,t] attention_mask) => ({outputs}) {{
            {tokens} = Identity(x) {least} }}""",
        one=np.array([1]),
    )


def pooled(x, pooling):
    if pooling is None:
        return x.amin(1)
    return torch.stack([POOLINGS[pooling](row[m > 0]) for row, m in zip(x, MASK, strict=True)])


def assert_pools(source, given, settings, pooling, normalize=False):
    def reference(_, x, __):
        y = f.normalize(pooled(x, pooling)) if normalize else pooled(x, pooling)
        return f.triplet_margin_loss(y[::3], y[1::3], y[2::3], margin=5)

    loss, options = losses.Triplet(pooling=given, margin=5), served(**settings)
    assert_matches(
        evaluate(source, loss, options=options, x=X, attention_mask=MASK), reference, X, X
    )


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_reads_only_real_tokens_on_either_side(pooling):
    assert_pools(encoder(), None, {"pooling": pooling}, pooling)


BERT, WHOLE = encoder(pooled="pooler_output"), encoder("token_embeddings", "sentence_embedding")
DENSE = {"pooling": "mean", "unpoolable": "it has a Dense module"}


@pytest.mark.parametrize(
    ("source", "given", "settings", "pooling"),
    [
        (encoder(), None, {}, "mean"),
        (encoder(), "max", {"pooling": "first"}, "max"),
        (encoder(), "max", DENSE, "max"),
        (BERT, None, {"pooling": "first"}, "first"),
        (BERT, "last", {}, "last"),
        (WHOLE, None, {}, None),
        (WHOLE, None, DENSE, None),
        (WHOLE, "first", {"pooling": "mean"}, "first"),
    ],
)
def test_the_served_embedding_is_trained_unless_a_pooling_is_given(
    source, given, settings, pooling
):
    assert_pools(source, given, settings, pooling)


def test_distances_are_between_embeddings_of_length_one_if_those_are_served():
    assert_pools(encoder(), None, {"normalize": True}, "mean", normalize=True)


@pytest.mark.parametrize("loss", ["contrastive", "multiple_negatives", "cosine_similarity"])
@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [(encoder(), DENSE, "Dense module"), (BERT, DENSE, "Dense module"), (BERT, {}, "with output")],
)
def test_an_embedding_that_is_not_known_is_refused(loss, source, settings, message):
    with pytest.raises(OrtgradError, match=message):
        attach(load(source), loss, **served(**settings))


@pytest.mark.parametrize("texts", [2, 3, 5])
def test_an_example_has_as_many_negatives_as_the_data_or_the_loss_says(texts):
    x, fed = normal(3 * texts + 1, 5), {"options": {"follows_data": True}, "texts": np.array(texts)}
    for loss, feed in ("multiple_negatives", fed), (losses.MultipleNegatives(texts=texts), {}):
        found = evaluate(model(f"{len(x)},5"), loss, rows=3 * texts, x=x, **feed)
        assert_matches(found, lambda _, x, __: ranking(x[:-1], texts), x, x)
        assert found["weight"] == 3


def test_the_count_takes_no_name_of_the_model():
    source = parse("m (float[n,5] texts) => (y) { y = Neg(texts) }")
    objective = attach(load(source), "multiple_negatives", follows_data=True)
    assert [objective.example.count_key] == list(objective.targets) != ["texts"]


def test_a_converted_step_takes_pairs_and_no_count(tmp_path):
    source = parse("m (float[n,5] x) => (y) { y = MatMul(x, w) }", w=normal(5, 5))
    ortgrad.convert(source, tmp_path, loss="multiple_negatives")
    assert "texts" not in {x.name for x in onnx.load(tmp_path / "step.onnx").graph.input}


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2, 1]])
def test_only_an_axis_of_tokens_is_pooled(order):
    inputs = "float[n,t,5] x, int64[n,t] attention_mask"
    source = parse(f"m ({inputs}) => (y) {{ y = Transpose<perm={order}>(x) }}")
    with pytest.raises(OrtgradError, match=r"\[batch, tokens, features\]"):
        attach(load(source), "triplet")


@pytest.mark.parametrize(("rows", "texts"), [(5, 2), (8, 3)])
def test_a_batch_that_ends_within_an_example_fails(rows, texts):
    feed = {"options": {"follows_data": True}, "x": normal(rows, 5), "texts": np.array(texts)}
    with pytest.raises(Exception, match="must hold whole examples"):
        evaluate(model("n,5"), "multiple_negatives", **feed)
