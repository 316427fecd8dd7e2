"""Each network's steps under replay, against the CPU's."""

import numpy as np
import pytest

from models.zoo import ARCHITECTURES
from ortgrad import optim
from tests.graphs import normal
from tests.regression.test_device import needs_a_gpu
from tests.trainer.common import trainer


def losses_and_movement(name, **options):
    """Two shapes take turns, and no batch comes twice."""
    network, losses = ARCHITECTURES[name], []
    with trainer(network.export(), "mse", optim.SGD(1e-2), **options) as made:
        before = made.parameters.vector.copy()
        for seed, rows in enumerate((4, 4, 3, 4, 3)):
            inputs = network.inputs(rows, 9, seed)
            target = normal(*made.predict(inputs)["logits"].shape, seed=seed)
            losses.append(made.step({**inputs, "target": target}))
        return losses, made.parameters.vector - before


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_replayed_steps(name, device):
    needs_a_gpu(device)
    losses, moved = losses_and_movement(name, device=device, tf32=False, cuda_graph=True)
    expected_losses, expected = losses_and_movement(name)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    assert np.linalg.norm(moved - expected) < 1e-2 * np.linalg.norm(expected)
