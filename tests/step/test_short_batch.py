"""A short batch gives PyTorch's step on its real rows, and never spoils the running statistics."""

import numpy as np
import pytest
import torch

from ortgrad import optim
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, trainer

NAMES = "scale", "bias", "mean", "variance"
WEIGHTS = {name: (1 + normal(2, seed=i) ** 2).astype("f") for i, name in enumerate(NAMES)}
NORM = "BatchNormalization(x, scale, bias, mean, variance)"


def updating(shape, nodes=f"y = {NORM}", **options):
    model = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {nodes} }}", **WEIGHTS)
    return trainer(model, "mse", optim.SGD(0.5), batch_norm="update", **options)


def batch_of(*shape):
    return {"x": normal(*shape).astype("f"), "target": normal(*shape, seed=1).astype("f")}


def after_pytorchs_step(batch, training):
    scale, bias, mean, variance = tensors = [torch.tensor(WEIGHTS[name]) for name in NAMES]
    x, sgd = torch.tensor(batch["x"]), torch.optim.SGD([scale, bias], 0.5)
    y = torch.nn.functional.batch_norm(
        x, mean, variance, scale.requires_grad_(), bias.requires_grad_(), training
    )
    torch.nn.functional.mse_loss(y, torch.tensor(batch["target"])).backward()
    sgd.step()
    return {name: x.detach().numpy() for name, x in zip(NAMES, tensors, strict=True)}


@pytest.mark.parametrize("kernels", ["portable", "native"])
@pytest.mark.parametrize(
    ("declared", "given", "by_batch"),
    [
        ("4, 2", (3, 2), True),
        ("8, 2, 3, 3", (1, 2, 3, 3), True),
        ("N, 2, 3", (1, 2, 3), True),
        ("4, 2", (1, 2), False),
        ("N, 2", (1, 2), False),
        ("N, 2, 1, 1", (1, 2, 1, 1), False),
        ("N, 2, H, W", (1, 2, 1, 1), False),
        ("N, 2, H, W", (1, 2, 2, 1), True),
    ],
)
def test_a_step_is_pytorchs_on_the_real_rows(declared, given, by_batch, kernels):
    made, batch = updating(declared, kernels=kernels), batch_of(*given)
    made.fit(batch)
    assert_same(made.weights, after_pytorchs_step(batch, by_batch), 1e-5)


def test_a_layer_that_cannot_tell_the_real_rows_keeps_its_statistics():
    folded = NORM.replace("(x", "(flat")
    nodes = f"flat = Flatten<axis=2>(x) n = {folded} s = Shape(x) y = Reshape(n, s)"
    made, batch = updating("4, 3, 2", nodes), batch_of(3, 3, 2)
    made.step(batch)
    flat = {name: x.reshape(9, 2) for name, x in batch.items()}
    assert_same(made.weights, after_pytorchs_step(flat, training=False), 1e-5)


def test_the_single_row_that_ends_each_epoch_does_not_shrink_the_variance():
    made, data = updating("N, 2"), batch_of(33, 2)
    made.fit(data, 60)
    np.testing.assert_allclose(made.weights["variance"], data["x"].var(0, ddof=1), rtol=0.05)
