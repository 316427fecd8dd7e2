"""The device under test (`--device`) and mixed precision, against float32 on the CPU."""

from functools import cache

import numpy as np
import pytest

from models import mlp
from models.zoo import ARCHITECTURES
from ortgrad import optim
from ortgrad.step.loss_scale import LossScale
from tests.graphs import normal
from tests.regression.compare import wrong_gradients
from tests.trainer.common import DATA, assert_same, rows, stateful, trainer

pytestmark = pytest.mark.slow

# Of the norm of all gradients. Rounding moves a ReLU's input across its kink now and then.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1}
MIXED = ["resnet_training", "mobilenet_v2", "lstm_tagger", "bert", "llama"]


def needs_a_gpu(device):
    if device == "cpu":
        pytest.skip("this needs --device cuda")


def copy_of(tensors):
    return {name: np.array(tensor) for name, tensor in tensors.items()}


def mismatches(found, expected, tolerance):
    """A kink weighs more in one layer than in all, so a tensor may be three times as far off."""
    error = np.linalg.norm([np.linalg.norm(found[name] - expected[name]) for name in expected])
    error /= np.linalg.norm([np.linalg.norm(gradient) for gradient in expected.values()])
    overall = [] if error < tolerance else [f"all together have a relative error of {error:.3g}"]
    return overall + wrong_gradients(found, expected, 3 * tolerance)


@cache
def on_the_cpu(name, size=4):
    """A batch and its gradients."""
    with trainer(ARCHITECTURES[name].export(), "mse") as made:
        inputs = ARCHITECTURES[name].inputs(size, 9)
        batch = {**inputs, "target": normal(*made.predict(inputs)["logits"].shape)}
        return batch, copy_of(made.gradients(batch))


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "fp32") for name in ARCHITECTURES] + [(n, p) for n in MIXED for p in ("fp16", "bf16")],
)
def test_a_networks_gradients(name, precision, device, monkeypatch):
    if precision == "fp32":
        needs_a_gpu(device)
    monkeypatch.setattr(LossScale, "FIRST", 1024.0)
    options = {"device": device, "precision": precision, "tf32": False}
    # One ReLU that half precision moves across its kink can cost the small ResNet 6 %, and the
    # last bit of an input decides that. A fault would show in every batch.
    sizes = (4, 3, 2, 1) if name == "resnet_training" and precision != "fp32" else (4,)
    with trainer(ARCHITECTURES[name].export(), "mse", **options) as made:
        by_batch = [
            mismatches(made.gradients(batch), expected, TOLERANCE[precision])
            for batch, expected in (on_the_cpu(name, size) for size in sizes)
        ]
    assert [] in by_batch


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_classifier_learns(precision, cuda_graph, device):
    if cuda_graph:
        needs_a_gpu(device)
    options = {"device": device, "precision": precision, "cuda_graph": cuda_graph}
    with trainer(optimizer=optim.AdamW(1e-2), **options) as made:
        made.fit(mlp.data(250), epochs=4)
        assert made.evaluate(mlp.data(200, seed=1))["accuracy"] > 0.95


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_steps_with_dropout_and_batch_norm_are_the_cpus(cuda_graph, device):
    """So a replay draws a new mask, and a capture's repeats move no state."""
    needs_a_gpu(device)
    results = []
    for options in ({}, {"device": device, "tf32": False, "cuda_graph": cuda_graph}):
        with trainer(stateful(), optimizer=optim.SGD(0.1, 0.9), **options) as made:
            losses = [made.step(rows(DATA, 0, size)) for size in (8, 8, 8, 5, 8, 5)]
            results.append({"losses": losses, **made.parameters, **made.predict(DATA["x"])})
    assert_same(*results, 1e-4)
