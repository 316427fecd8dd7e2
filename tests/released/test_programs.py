"""The part of the released interface that no signature shows."""

import numpy as np
import pytest

import ortgrad
from tests.graphs import gradients, normal, parse
from tests.released import runs

DIFFERENTIATING = {"stop": (), "rules": None, "node_rules": None, "input_shapes": None}
EDITING = {"head": None, "lora": None, "tie": False, "untie": False, "random_seed": 0}
TRAINING = {"output": None, "target": "target", "train": None, "freeze": None}
TRAINING |= {"batch_norm": "auto", "dropout": None, "precision": "fp32"}
READING = dict.fromkeys(["target", "classes", "columns", "decimal", "encoding", "tokenizer"])
READING |= dict.fromkeys(["image_size", "image_crop", "image_mean", "image_std", "max_length"])
READING |= {"allow_nan": False, "causal_lm": False}


@pytest.mark.parametrize("transform", ["jvp", "hvp", "jacobian"])
def test_the_keywords_of_transformations(transform):
    model = parse("g (float[2] x) => (float[2] y) {y = Sin(x)}")
    assert getattr(ortgrad, transform)(model, wrt="x", **DIFFERENTIATING).grads


def test_the_keywords_of_convert_and_export_state(tmp_path):
    written = ortgrad.convert(runs.model(), tmp_path, **DIFFERENTIATING, **EDITING, **TRAINING)
    options = EDITING | {"rules": None, "input_shapes": None}
    names = ortgrad.export_state(runs.model(), written.state, tmp_path / "m.onnx", **options)
    assert set(names) == set(runs.SHAPES)


def test_the_keywords_for_data():
    trainer = runs.trainer()
    assert len(trainer.fit(runs.DATA, **READING)) == 1
    assert set(trainer.evaluate(runs.DATA, **READING)) >= {"loss", "accuracy"}
    assert trainer.predict(runs.DATA, **READING)["logits"].shape == (16, 2)


def through_rule(rule, x, dy):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) {y = Elu<alpha=0.5>(x)}")
    built = ortgrad.gradient_graph(model, wrt="x", rules={"Elu": rule})
    return gradients(built, {"x": x}, y=dy)["x"]


FORMULAS = {
    "arithmetic": lambda x, dy: (1 + x) * (2 - dy) / 3 - 4 / (x**2 + 1) + 2 * abs(-x) + 2.0**x,
    "matmul": lambda x, dy: x @ dy.transpose(1, 0) @ x,
    "reductions": lambda x, dy: dy * x.sum() + x.mean() + x.sum(0) + x.mean(1, keepdims=True),
    "shapes": lambda x, dy: dy.reshape([3, -1]).transpose(1, 0) * x.shape[1],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_tensors_follow_numpy(name):
    x, dy, formula = normal(2, 3), normal(2, 3, seed=1), FORMULAS[name]
    found = through_rule(lambda ctx, dy: formula(ctx.inputs[0], dy), x, dy)
    np.testing.assert_allclose(found, formula(x, dy), rtol=1e-5)


def test_what_a_context_tells():
    def rule(ctx, dy, *, alpha):
        assert (ctx.attrs, alpha) == ({"alpha": 0.5}, 0.5)
        assert (ctx.needs_input_grad, ctx.target) == ((True,), "cpu")
        (x,), (y,) = ctx.inputs, ctx.outputs
        return ctx.op.Where((x > 0) & ~(x <= 0) | (x >= 9), dy, dy * (y + alpha))

    x, dy = normal(2, 3), normal(2, 3, seed=1)
    expected = dy * np.where(x > 0, 1, 0.5 * np.exp(x))
    np.testing.assert_allclose(through_rule(rule, x, dy), expected, rtol=1e-5)
