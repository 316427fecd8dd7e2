"""All of the state: statistics, frozen weights, trained inputs and the moving average."""

import numpy as np
import onnx
import pytest

import ortgrad
from models import mlp
from ortgrad import OrtgradError, optim
from tests.graphs import normal, parse
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    mlp_by_hand,
    plain_session,
    stateful,
    stored,
    token_batch,
    trainer,
)


def test_weights_carry_the_running_statistics_to_another_trainer(caplog):
    trained = trainer(stateful())
    trained.fit(DATA, 3, 8)
    assert trained.weights.keys() - trained.parameters.keys() == {"mean", "variance"}
    for other in trainer(stateful()), trainer(stateful(), batch_norm="frozen", train="w2"):
        other.evaluate(DATA)  # whose session must not outlive the weights
        other.weights = trained.weights
        assert other.evaluate(DATA) == pytest.approx(trained.evaluate(DATA))
    assert "running statistics" not in caplog.text
    trainer(stateful()).parameters = trained.parameters
    assert "running statistics" in caplog.text


def test_an_assigned_frozen_weight_is_trained_on_and_exported(tmp_path):
    model = mlp.build()
    made = trainer(model, optimizer=optim.SGD(0.1), train="fc2.*")
    made.step(DATA)
    made.weights["fc1.weight"] *= 2
    made.weights["fc1.bias"] = bias = normal(*made.weights["fc1.bias"].shape).astype("f")
    changed = {"fc1.weight": 2 * stored(model)["fc1.weight"], "fc1.bias": bias}
    weights = {**made.parameters, **changed}
    logits, loss, gradients = mlp_by_hand(weights, DATA)
    found = made.gradients(DATA)
    assert found.loss == pytest.approx(loss, rel=1e-5)
    assert_same(found, {name: gradients[name] for name in found}, 1e-5)
    np.testing.assert_allclose(made.predict({"x": DATA["x"]})["logits"], logits, atol=1e-4)
    made.export(tmp_path / "out.onnx")
    assert_same(stored(tmp_path / "out.onnx"), weights)
    assert_same(stored(model), stored(mlp.build()))


def test_a_wrong_assignment_changes_nothing():
    made = trainer(train="fc2.*")
    before = made.weights
    with pytest.raises(OrtgradError, match="has the shape"):
        made.weights = {"fc2.bias": np.ones(10), "fc1.bias": np.ones(3)}
    with pytest.raises(OrtgradError, match="no float weight"):
        made.weights["fc3.bias"] = np.ones(10)
    assert_same(made.weights, before)


def test_a_function_is_fed_other_weights():
    model = mlp.build()
    function, own = ortgrad.Function(model, device="cpu", threads=1), stored(model)
    for fed in {"fc2.weight": 3 * own["fc2.weight"]}, {}, {"fc1.bias": own["fc1.bias"] + 1}:
        logits, _, gradients = mlp_by_hand(own | fed, DATA)
        inputs = {"x": DATA["x"], **fed}
        np.testing.assert_allclose(function(inputs)["logits"], logits, atol=1e-5)
        _, backward = function.vjp(inputs)
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        seed = (p - np.eye(10)[DATA["target"]]) / len(p)
        assert_same(backward({"logits": seed}), gradients, 1e-5)


def styled():
    return parse(
        """g (float[N, 2] x, float[N, 3] style) => (float[N, 4] y) {
            both = Concat<axis=1>(x, style)
            y = MatMul(both, w)
        }""",
        w=normal(5, 4).astype("f"),
    )


def test_an_input_is_trained_and_stays_an_input_with_a_default(tmp_path):
    np.save(tmp_path / "style.npy", first := np.float32([0, 0, 0]))
    x, target, w = normal(6, 2, seed=1).astype("f"), normal(6, 4, seed=2), stored(styled())["w"]
    inputs = {"style": tmp_path / "style.npy"}
    made = trainer(styled(), "mse", optim.SGD(0.5), train_inputs=inputs, train="style")
    made.step({"x": x, "target": target})
    error = x @ w[:2] + first @ w[2:] - target
    style = first - 0.5 * (2 * error / error.size).sum(0) @ w[2:].T
    assert_same(made.weights, {"style": style[None]}, 1e-5)

    made.export(path := tmp_path / "out.onnx")
    onnx.checker.check_model(path, full_check=True)
    session, other = plain_session(path), np.ones((6, 3), "f")
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ w[:2] + style @ w[2:], atol=1e-5)
    (y,) = session.run(None, {"x": x, "style": other})
    np.testing.assert_allclose(y, x @ w[:2] + other @ w[2:], atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"styl": [0]}, "Did you mean"), ({"style": np.ones((2, 3))}, "one row"), (["x"], "first")],
)
def test_a_trained_input_is_checked(inputs, message):
    with pytest.raises(OrtgradError, match=message):
        trainer(styled(), "mse", train_inputs=inputs)


@pytest.mark.parametrize("optimizer", [optim.AdamW(0.1), optim.SparseAdam(0.1)])
def test_the_moving_average_is_what_is_evaluated_and_exported(optimizer, tmp_path):
    made, plain = (trainer(embedding(), "mse", optimizer, ema=ema) for ema in (0.5, None))
    assert_same(made.averaged_weights, plain.weights)
    seen = []
    for seed in range(3):
        assert made.step(token_batch(seed)) == plain.step(token_batch(seed))
        seen.append(plain.weights)
    average = {n: np.average([w[n] for w in seen], 0, [1, 2, 4]) for n in seen[0]}
    assert_same(made.weights, seen[-1])
    assert_same(made.averaged_weights, average, 1e-6)
    plain.weights = average
    assert made.evaluate(token_batch(9)) == pytest.approx(plain.evaluate(token_batch(9)), 1e-5)

    made.export(tmp_path / "out.onnx")
    made.save_checkpoint(tmp_path / "state")
    ortgrad.export_state(embedding(), tmp_path / "state", tmp_path / "again.onnx")
    for name in "out.onnx", "again.onnx":
        assert_same(stored(tmp_path / name), average, 1e-6)
    resumed = trainer(embedding(), "mse", optimizer, ema=0.5)
    resumed.load_checkpoint(tmp_path / "state")
    for one in made, resumed:
        one.step(token_batch(4))
    assert_same(resumed.averaged_weights, made.averaged_weights)


def test_the_best_epoch_is_kept_by_its_average():
    made = trainer(optimizer=optim.AdamW(0.3), ema=0.9, accumulate=2)
    made.fit(DATA, 6, 8, validation=(held_out := mlp.data(40, seed=5)), keep_best=True)
    assert made.best_epoch.epoch < 6
    assert made.evaluate(held_out, 8) == pytest.approx(made.best_epoch.validation)
