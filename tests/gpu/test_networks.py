"""Each network's steps under replay, against the CPU's."""

import numpy as np
import pytest

from models.zoo import ARCHITECTURES
from ortgrad import optim
from tests.gpu.updates import assert_same_updates, snapshot
from tests.graphs import normal
from tests.regression.test_device import needs_a_gpu
from tests.trainer.common import trainer


def train(name, **options):
    """The losses, and the parameters before and after. Two shapes take turns."""
    network, losses = ARCHITECTURES[name], []
    with trainer(network.export(), "mse", optim.SGD(1e-2), **options) as made:
        before = snapshot(made)
        for seed, rows in enumerate((4, 4, 3, 4, 3)):
            inputs = network.inputs(rows, 9, seed)
            target = normal(*made.predict(inputs)["logits"].shape, seed=seed)
            losses.append(made.step({**inputs, "target": target}))
        return losses, before, snapshot(made)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_replayed_steps(name, device):
    needs_a_gpu(device)
    losses, before, found = train(name, device=device, tf32=False, cuda_graph=True)
    expected_losses, _, expected = train(name)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    assert_same_updates(before, found, expected)
