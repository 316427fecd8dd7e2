"""Twenty AdamW steps on a network with BatchNorm, beside the same steps in PyTorch."""

import numpy as np
import onnx
import pytest

import ortgrad
from models.zoo import ARCHITECTURES
from tests.regression.compare import plain_session

RESNET = ARCHITECTURES["resnet_training"]
BATCHES = [
    {**RESNET.inputs(6, seed=step), "target": (np.arange(6) + step) % 10} for step in range(20)
]


def train_in_pytorch(module):
    import torch

    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3)
    for batch in BATCHES:
        x, target = map(torch.from_numpy, batch.values())
        loss = torch.nn.functional.cross_entropy(module(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.slow
def test_losses_weights_statistics_and_predictions_are_pytorchs(tmp_path):
    import torch

    module = RESNET.module()
    expected_losses = list(train_in_pytorch(module))

    with ortgrad.Trainer(RESNET.export(), "cross_entropy", ortgrad.optim.AdamW(lr=1e-3)) as trainer:
        losses = [trainer.step(batch) for batch in BATCHES]
        trainer.export(tmp_path / "trained.onnx")

    assert losses == pytest.approx(expected_losses, rel=1e-3)
    trained = onnx.load(tmp_path / "trained.onnx")
    stored = {i.name: onnx.numpy_helper.to_array(i) for i in trained.graph.initializer}
    before = RESNET.module().state_dict()
    for name, after in module.state_dict().items():
        if after.is_floating_point():  # judged by how far it moved, which is stricter than by size
            error = np.linalg.norm(stored[name] - after.numpy())
            assert error <= 1e-2 * (after - before[name]).norm(), name
    inputs = RESNET.inputs(3, seed=99)
    expected = module.eval()(torch.from_numpy(inputs["x"])).detach().numpy()
    np.testing.assert_allclose(plain_session(trained).run(None, inputs)[0], expected, atol=1e-3)
