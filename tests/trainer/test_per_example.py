import numpy as np
import pytest

from models import mlp
from models.decoder import Decoder
from ortgrad import LoRA, OrtgradError, losses
from ortgrad.losses.attach import BY_NAME
from tests.graphs import normal, parse
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    fixed_batch,
    mlp_by_hand,
    rows,
    stateful,
    stored,
    token_batch,
    trainer,
)

BATCH = rows(DATA, 0, 5)
RANDOM = np.random.default_rng(0)
TOKENS = parse(
    "g (float[N, T, 3] x) => (float[N, T, 4] y) { h = MatMul(x, w)  y = Tanh(h) }",
    w=normal(3, 4).astype("f"),
)
LABELS = np.array([[1, 2, -100, -100, -100], *RANDOM.integers(1, 4, (5, 5))])
SHARES = RANDOM.dirichlet(np.ones(4), (6, 5)).astype("f")
TARGETS = {
    **dict.fromkeys(["cross_entropy", "causal_lm", "dice", "focal"], LABELS),
    **dict.fromkeys(["soft_cross_entropy", "bce_with_logits"], SHARES),
    "kl_div": np.log(SHARES),
    **dict.fromkeys(["mse", "l1", "huber"], SHARES),
    "ctc": np.array([[1, -100], [2, 2], [3, 1], [1, 2], [2, -100], [3, 3]]),
    "cosine_similarity": np.repeat([0.1, 0.9, 0.5], 2).astype("f"),
    "triplet": None,
}
COMPARING = ["contrastive", "multiple_negatives"]
ON_PREFERENCES = {"dpo", "bradley_terry"}  # see tests/losses/test_preferences.py


def each(gradients):
    count = len(next(iter(gradients.values())))
    return [{name: stack[i] for name, stack in gradients.items()} for i in range(count)]


@pytest.mark.parametrize("model", [mlp.build(), fixed_batch(1)], ids=["dynamic", "one row"])
def test_they_equal_the_closed_form(model):
    with trainer(model) as made:
        found = each(made.per_example_gradients(BATCH))
    assert len(found) == 5
    for i, gradients in enumerate(found):
        assert_same(gradients, mlp_by_hand(stored(model), rows(BATCH, i, i + 1))[2], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", sorted(BY_NAME.keys() - COMPARING - ON_PREFERENCES - {"grpo"}))
def test_each_loss_gives_the_gradient_of_a_batch_of_one_example(loss):
    batch = {"x": normal(6, 5, 3).astype("f"), "target": TARGETS[loss]}
    batch = {name: x for name, x in batch.items() if x is not None}
    size = {"cosine_similarity": 2, "triplet": 3}.get(loss, 1)
    with trainer(TOKENS, loss, kernels="portable") as made:
        found = each(made.per_example_gradients(batch))
        assert len(found) == 6 // size
        for i, gradients in enumerate(found):
            assert gradients["w"].any()
            assert_same(gradients, made.gradients(rows(batch, i * size, (i + 1) * size)), 1e-5)


@pytest.mark.slow
def test_the_adapters_of_a_decoder_whose_operators_have_no_schema(tmp_path):
    Decoder(1, 64, 96, 4, 2, 1100, 16).save(path := tmp_path / "model.onnx")
    ids = RANDOM.integers(1100, size=(3, 9))
    batch = {"input_ids": ids, "attention_mask": np.tri(3, 9, 6, np.int64), "target": ids}
    with trainer(path, "causal_lm", lora=LoRA(2, targets="all-linear")) as made:
        made.step(batch)
        for i, gradients in enumerate(each(made.per_example_gradients(batch))):
            assert_same(gradients, made.gradients(rows(batch, i, i + 1)), 1e-6)


def test_class_weights_do_not_cancel():
    weights = np.arange(1.0, 11)
    with trainer(loss=losses.CrossEntropy(weight=weights)) as made:
        found = each(made.per_example_gradients(BATCH))
    for i, label in enumerate(BATCH["target"]):
        plain = mlp_by_hand(stored(mlp.build()), rows(BATCH, i, i + 1))[2]
        assert_same(found[i], {name: g * weights[label] for name, g in plain.items()}, 1e-5)


def test_they_follow_the_training_of_an_embedding_under_a_loss_function():
    def loss(output, target):
        return ((output - target) ** 2).sum(1).mean()

    batch = token_batch(0)
    with trainer(embedding(), loss, "sgd") as made:
        for _ in range(2):
            for i, gradients in enumerate(each(made.per_example_gradients(batch))):
                assert_same(gradients, made.gradients(rows(batch, i, i + 1)), 1e-4)
            made.step(batch)


def test_each_example_has_a_dropout_mask_of_its_own():
    model = parse(
        """g (float[N, 200] x) => (float[N, 200] y) {
            h = Mul(x, w)  ratio = Constant<value_float=0.5>()  on = Constant<value=bool {1}>()
            y = Dropout(h, ratio, on)
        }""",
        w=np.ones(200, "f"),
    )
    with trainer(model, lambda y: y.sum(1), train="w") as made:
        masks = made.per_example_gradients({"x": np.ones((8, 200), "f")})["w"]
    assert set(masks.flat) == {0, 2}
    assert np.abs(np.corrcoef(masks) - np.eye(8)).max() < 0.3


def test_an_input_may_have_its_rows_on_another_axis():
    model = parse(
        """g (float[N, 3] x, float[2, N, 3] state) => (float[N, 3] y) {
            last = Constant<value_int=1>()  h = Gather(state, last)  s = Mul(h, w)  y = Add(x, s)
        }""",
        w=np.ones(3, "f"),
    )
    batch = {"x": normal(4, 3), "state": normal(2, 4, 3, seed=1)}
    with trainer(model, lambda y: y.sum(1), train="w") as made:
        assert_same(made.per_example_gradients(batch), {"w": batch["state"][1]}, 1e-6)


def mixing(body):
    return parse(
        f"g (float[N, 3, 3] x) => (y) {{ h = MatMul(x, w)  {body} }}", w=normal(3, 3).astype("f")
    )


@pytest.mark.parametrize(
    ("model", "loss", "reason"),
    [
        (stateful(), "cross_entropy", 'BatchNorm.*batch_norm="frozen"'),
        *((TOKENS, name, "compares each row with the others") for name in COMPARING),
        (mixing("y = Softmax<axis=0>(h)"), "mse", "interact in .*Softmax"),
        (
            mixing(
                "r = Constant<value_ints=[0]>() k = Unsqueeze(w, r) y = RNN<hidden_size=3>(h, k, k)"
            ),
            "mse",
            "interact in .*RNN",
        ),
        (TOKENS, lambda y: ((y - y.mean(0)) ** 2).mean(), "interact in .*ReduceMean"),
        (TOKENS, lambda y: (y[:, 0] @ y[:, 1].T).mean(), "interact in .*MatMul"),
        (fixed_batch(4), "cross_entropy", "always has 4 rows"),
    ],
)
def test_rows_that_interact_are_refused(model, loss, reason):
    with (
        trainer(model, loss, kernels="portable") as made,
        pytest.raises(OrtgradError, match=reason),
    ):
        made.per_example_gradients(BATCH)


def test_a_frozen_batch_norm_keeps_rows_apart():
    with trainer(stateful(), batch_norm="frozen", dropout=False) as made:
        mean = {name: g.mean(0) for name, g in made.per_example_gradients(BATCH).items()}
        assert_same(mean, made.gradients(BATCH), 1e-5)


def test_a_pair_that_is_cut_short_is_refused():
    with trainer(TOKENS, "triplet") as made, pytest.raises(OrtgradError, match="cut short"):
        made.per_example_gradients({"x": normal(4, 5, 3)})
