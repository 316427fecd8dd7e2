"""Arguments of the wrong kind, as someone who comes from another library would give them."""

import io

import numpy as np
import onnx
import pytest

import ortgrad
from models import mlp
from ortgrad import OrtgradError, losses
from tests.trainer.common import DATA, trainer

MODEL = mlp.build()
X, Y = DATA["x"], DATA["target"]


def rule(ctx, dy):
    return dy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": 0}, "int names no float tensor"),
        ({"wrt": X}, "ndarray names no"),
        ({"wrt": MODEL.graph.initializer}, "TensorProto names no"),
        ({"rules": [rule]}, "as dicts"),
        ({"rules": "rules.py"}, "load_rules"),
        ({"node_rules": rule}, "as dicts"),
        ({"input_shapes": [1, 64]}, "list of sizes"),
        ({"input_shapes": {"x": "batch,64"}}, "list of sizes"),
        ({"input_shapes": {"x": [1.5, 64]}}, "list of sizes"),
    ],
)
def test_options_of_a_gradient_graph(options, message):
    with pytest.raises(OrtgradError, match=message):
        ortgrad.gradient_graph(MODEL, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": 0}, "int names no"),
        ({"target": Y}, "the label's key"),
        ({"freeze": True}, "bool names no"),
        ({"recompute": True}, "bool names no"),
        ({"dropout": 0.1}, "True or False"),
    ],
)
def test_options_of_a_trainer(options, message):
    with pytest.raises(OrtgradError, match=message):
        trainer(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trainer().fit(X, Y), "together, in one dict"),
        (lambda: trainer().predict(X, Y), "together, in one dict"),
        (lambda: trainer().fit(DATA, epochs=0.5), "epochs is 0.5"),
        (lambda: trainer().fit(DATA, validation=20), "fraction between 0 and 1"),
        (lambda: trainer().fit(DATA, checkpoint=True), "no path"),
        (lambda: trainer().load_checkpoint(None), "no path"),
        (lambda: trainer().export(io.BytesIO()), "no path"),
        (lambda: ortgrad.gradient_graph(MODEL).save("a\0b"), "no path"),
        (lambda: ortgrad.convert(MODEL, None), "no path"),
        (lambda: ortgrad.Function(MODEL, custom_ops="warp.so")({"x": X}), "warp.so"),
        (lambda: ortgrad.Function(MODEL, threads="2")({"x": X}), "threads"),
        (lambda: ortgrad.check_gradients(MODEL, X), "as a dict"),
        (lambda: ortgrad.check_gradients(MODEL, tolerance="1e-3"), "tolerance"),
        (lambda: ortgrad.check_gradients(MODEL, random_seed=-1), "random_seed"),
        (lambda: ortgrad.register_gradient(rule), "needs an operator"),
        (lambda: ortgrad.LoRA(alpha="16"), "a positive number"),
        (lambda: losses.Huber(delta=np.nan), "a positive number"),
        (lambda: losses.CrossEntropy(label_smoothing="0.1"), "a number from 0 to 1"),
    ],
)
def test_calls(call, message):
    with pytest.raises(OrtgradError, match=message):
        call()


def test_a_checkpoint_never_replaces_the_model_or_the_data(tmp_path):
    model, data = tmp_path / "model.onnx", tmp_path / "data.npz"
    onnx.save(MODEL, model)
    np.savez(data, **DATA)
    for path in (model, data):
        with pytest.raises(OrtgradError, match="also an input"):
            trainer(model).fit(data, checkpoint=path)
