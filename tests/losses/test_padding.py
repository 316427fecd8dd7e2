"""Padding never counts: a loss equals PyTorch's over the real tokens alone."""

import numpy as np
import pytest
import torch
from torch.nn import functional as f

import ortgrad
from ortgrad import OrtgradError, losses
from ortgrad.graph.normalize import load
from ortgrad.losses.attach import attach
from tests.graphs import normal, parse
from tests.losses.test_losses import assert_matches, evaluate, softmax
from tests.losses.test_task_losses import binary_focal, dice
from tests.trainer.common import trainer

MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 0, 0]])
REAL = MASK.astype(bool)
X, SCORES = normal(4, 3, 5), normal(4, 3, 5, seed=1)
BITS = (SCORES > 0).astype("f")
LOSSES = {
    "mse": ("mse", SCORES, f.mse_loss),
    "l1": ("l1", SCORES, f.l1_loss),
    "huber": ("huber", SCORES, f.huber_loss),
    "bce": ("bce_with_logits", BITS, f.binary_cross_entropy_with_logits),
    "soft": (
        losses.CrossEntropy(soft_targets=True, label_smoothing=0.1, axis=-1),
        softmax(SCORES),
        lambda x, t: f.cross_entropy(x, t, label_smoothing=0.1),
    ),
    "kl": (
        losses.KLDivergence(axis=-1),
        SCORES,
        lambda x, t: f.kl_div(x.log_softmax(1), t.softmax(1), reduction="batchmean"),
    ),
    "focal": (losses.Focal(multilabel=True, alpha=0.25, axis=-1), BITS, binary_focal),
    "dice": (losses.Dice(multilabel=True, axis=-1), BITS, lambda x, t: dice(x.sigmoid(), t, 0)),
}


def tokens(sizes="n,t", mask="attention_mask"):
    return parse(f"m (float[{sizes},5] x, int64[{sizes}] {mask}) => (y) {{ y = Identity(x) }}")


@pytest.mark.parametrize("sizes", ["n,t", "4,3"])
@pytest.mark.parametrize("name", LOSSES)
def test_only_real_tokens_count(name, sizes):
    loss, target, reference = LOSSES[name]
    target = np.where(REAL[..., None], target, np.float32("nan"))
    found = evaluate(tokens(sizes), loss, x=X, target=target, attention_mask=MASK)
    assert_matches(found, lambda _, x, t: reference(x[REAL], t[REAL]), X, target)
    assert found["weight"] == REAL.sum() * (1 if name in ("soft", "kl") else 5)


@pytest.mark.parametrize("name", ["soft", "kl"])
def test_padding_is_no_class_where_the_classes_are_tokens(name):
    loss, _, reference = LOSSES[name]
    source = parse("m (float[n,t] x, int64[n,t] attention_mask) => (y) { y = Identity(x) }")
    x, target = X[..., 0], MASK * np.exp(SCORES[..., 0])
    target = (target / target.sum(1, keepdims=True)).astype("f")

    def each_row_alone(_, x, t):
        rows = zip(x, t, REAL, strict=True)
        return sum(reference(a[None, real], b[None, real]) for a, b, real in rows) / len(x)

    found = evaluate(source, loss, x=x, target=target, attention_mask=MASK)
    assert_matches(found, each_row_alone, x, target)


@pytest.mark.parametrize("loss", [losses.CrossEntropy, losses.Focal, losses.CausalLM])
def test_class_numbers_follow_only_a_mask_that_is_named(loss):
    target = SCORES.argmax(2)
    feed = {"x": X, "attention_mask": MASK}
    named = evaluate(tokens(), loss(mask="attention_mask"), target=target, **feed)
    ignored = evaluate(tokens(), loss(), target=np.where(REAL, target, -100), **feed)
    whole = evaluate(tokens(), loss(), target=target, **feed)
    assert named["loss"] == ignored["loss"] and named["weight"] < whole["weight"]


def test_the_mask_can_be_switched_off_or_passed_in_a_function():
    def masked(y, target, attention_mask):
        return losses.MSE()(y, target, attention_mask)

    feed, squares = {"x": X, "target": SCORES, "attention_mask": MASK}, (X - SCORES) ** 2
    off = evaluate(tokens(), losses.MSE(mask=False), **feed)
    assert off["loss"] == pytest.approx(squares.mean())
    assert evaluate(tokens(), masked, **feed)["loss"] == pytest.approx(squares[REAL].mean())


TABLE, IDS = normal(7, 3), np.random.default_rng(0).integers(7, size=(4, 3))
EMBEDDED = TABLE[IDS]
STORED = {"table": TABLE, "w": normal(3, 3, seed=2), "column": normal(3, 1, seed=3)}
STORED |= {"wide": normal(3, 6, seed=4), "one": np.array([1]), "last": np.array([-1])}
STORED |= {"flat": np.array([-1, 3]), "thirds": np.array([0, 3, 2])}
MEAN = "m = ReduceMean<keepdims=0>(e, one)"
# With 3 tokens and 3 features. Each has its nodes, its value, and which of that is real.
OUTPUTS = {
    "tokens": ("y = MatMul(e, w)", EMBEDDED @ STORED["w"], REAL),
    "a score each": (
        "s = MatMul(e, column) y = Squeeze(s, last)",
        (EMBEDDED @ STORED["column"])[..., 0],
        REAL,
    ),
    "flattened": ("y = Reshape(e, flat)", EMBEDDED.reshape(-1, 3), REAL.ravel()),
    "tokens first": ("y = Transpose<perm=[1, 0, 2]>(e)", EMBEDDED.swapaxes(0, 1), REAL.T),
    "pooled": (f"{MEAN} y = Tanh(m)", np.tanh(EMBEDDED.mean(1)), ...),
    "classes": (f"{MEAN} y = MatMul(m, w)", EMBEDDED.mean(1) @ STORED["w"], ...),
    "heads": (
        f"{MEAN} h = MatMul(m, wide) y = Reshape(h, thirds)",
        (EMBEDDED.mean(1) @ STORED["wide"]).reshape(4, 3, 2),
        ...,
    ),
}


def encoder(nodes, sizes="n,t", others="int64[{}] attention_mask"):
    inputs = ", ".join(filter(None, [f"int64[{sizes}] input_ids", others.replace("{}", sizes)]))
    return parse(f"m ({inputs}) => (y) {{ e = Gather(table, input_ids) {nodes} }}", **STORED)


def squared(source, y, **feed):
    feed |= {"input_ids": IDS, "target": np.zeros_like(y)}
    return evaluate(source, "mse", ["table"], **feed)["loss"]


@pytest.mark.parametrize("sizes", ["n,t", "n,3", "4,3"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_axis_is_not_the_tokens_for_being_as_long(name, sizes):
    nodes, y, real = OUTPUTS[name]
    found = squared(encoder(nodes, sizes), y, attention_mask=MASK)
    assert found == pytest.approx((y[real] ** 2).mean(), rel=1e-5)


DECODER = """m = ReduceMean(e, one) d = Gather(table, decoder_input_ids) y = Add(d, m)"""
BOTH = "int64[{}] attention_mask, int64[{}] decoder_input_ids"


@pytest.mark.parametrize("sizes", ["n,t", "4,3"])
def test_a_decoders_tokens_follow_its_own_mask(sizes):
    y = EMBEDDED + EMBEDDED.mean(1, keepdims=True)
    source = encoder(DECODER, sizes, BOTH + ", int64[{}] decoder_attention_mask")
    masks = {"attention_mask": MASK[::-1].copy(), "decoder_attention_mask": MASK}
    found = squared(source, y, decoder_input_ids=IDS, **masks)
    assert found == pytest.approx((y[REAL] ** 2).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("source", "loss", "counts"),
    [
        (encoder("y = Neg(e)"), "mse", False),
        (encoder("y = Neg(e)", others=""), "mse", True),
        (encoder("y = Neg(e)", "4,3", others=""), "kl_div", True),
        (encoder("y = Neg(e)", others=""), "triplet", True),
        (encoder("y = Neg(e)", others=""), losses.Triplet(pooling="first"), False),
        (encoder("y = Neg(e)", others=""), losses.MSE(mask=False), False),
        (encoder("y = Neg(e)", others=""), "cross_entropy", False),
        (encoder(OUTPUTS["classes"][0], others=""), "mse", False),
        (encoder(DECODER, others=BOTH), "kl_div", True),
    ],
)
def test_a_loss_says_when_nothing_marks_its_padding(source, loss, counts):
    if loss == "kl_div":
        loss = losses.KLDivergence(axis=-1)
    assert attach(load(source), loss).example.counts_padding is counts


def test_two_masks_that_could_both_be_meant_are_refused():
    others = "int64[{}] attention_mask, int64[{}] b_input_ids, int64[{}] b_attention_mask"
    source = encoder("b = Gather(table, b_input_ids) y = Add(e, b)", others=others)
    with pytest.raises(OrtgradError, match="one with mask"):
        attach(load(source), "mse")


@pytest.mark.parametrize("sizes", ["n,s", "2,20"])
def test_the_frames_that_padded_samples_make_do_not_count(sizes):
    kernel, x, lengths = normal(2, 1, 4), normal(2, 20), [20, 11]
    source = parse(
        f"""m (float[{sizes}] x, int64[{sizes}] attention_mask) => (y) {{
            wide = Unsqueeze(x, one) y = Conv<strides=[3]>(wide, kernel) }}""",
        kernel=kernel,
        one=np.array([1]),
    )

    def alone(_, x, __):
        rows = (row[None, :n] for row, n in zip(x, lengths, strict=True))
        return (
            torch.cat([f.conv1d(row, torch.tensor(kernel), stride=3) for row in rows], 1)
            .square()
            .mean()
        )

    mask, target = (np.arange(20) < np.c_[lengths]).astype(np.int64), np.zeros((2, 2, 6), "f")
    assert_matches(
        evaluate(source, "mse", x=x, attention_mask=mask, target=target), alone, x, target
    )


@pytest.mark.parametrize("sizes", ["n,t", "3,3"])
def test_evaluation_and_its_metrics_do_not_depend_on_the_batch_size(sizes):
    def rows(scores, target):
        np.testing.assert_allclose(scores, y[REAL], rtol=1e-5)
        np.testing.assert_array_equal(target, data["target"][REAL])
        return len(scores)

    y, data = OUTPUTS["tokens"][1], {"input_ids": IDS, "attention_mask": MASK}
    data["target"] = np.ascontiguousarray(BITS[..., :3])
    made = trainer(encoder("y = MatMul(e, w)", sizes), "bce_with_logits", metrics=[rows])
    sides = torch.tensor(y[REAL]), torch.tensor(data["target"][REAL])
    expected = {
        "loss": f.binary_cross_entropy_with_logits(*sides).item(),
        "accuracy": ((y > 0) == data["target"])[REAL].mean(),
        "rows": REAL.sum(),
    }
    for size in (1, 3):
        assert made.evaluate(data, batch_size=size) == pytest.approx(expected, rel=1e-5)


def test_accumulated_batches_weigh_as_much_as_their_real_tokens():
    source, data = encoder("y = MatMul(e, w)"), {"input_ids": IDS, "attention_mask": MASK}
    teacher = encoder("y = Neg(e)")
    whole, parts = (
        trainer(source, "mse", ortgrad.optim.SGD(0.1), teacher=teacher, accumulate=n)
        for n in (1, 2)
    )
    whole.step(data)
    for rows in (slice(3), slice(3, 4)):
        parts.step({name: x[rows] for name, x in data.items()})
    np.testing.assert_allclose(parts.parameters["w"], whole.parameters["w"], rtol=1e-5)


def test_each_examples_gradient_leaves_out_its_own_padding():
    made = trainer(encoder("y = MatMul(e, w)"), "mse")
    batch = {"input_ids": IDS, "attention_mask": MASK, "target": EMBEDDED}
    w, found = STORED["w"], made.per_example_gradients(batch)["w"]
    for e, real, gradient in zip(EMBEDDED, REAL, found, strict=True):
        expected = 2 * e[real].T @ (e[real] @ w - e[real]) / e[real].size
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)
