"""Train the digits network with differential privacy, and have Opacus check the arithmetic.

Run it from the repository's root: python -m examples.private_digits [FOLDER]
"""

import sys
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import ortgrad
from examples.digits import accuracy
from models import digits
from ortgrad.optim import SGD, Privacy

NOISE, LIMIT, DELTA, BATCH_SIZE, EPOCHS = 2.0, 1.0, 1e-5, 128, 15


class Result(NamedTuple):
    accuracy: float
    epsilon: float
    opacus_epsilon: float
    difference: float  # between the clipped gradients, over their norm


def main(folder: Path) -> Result:
    folder.mkdir(parents=True, exist_ok=True)
    model, trained = digits.build(), folder / "digits.private.onnx"
    train, held_out = digits.split()

    # Opacus's accountant of this name gives the same figure. The default one is tighter.
    privacy = Privacy(NOISE, LIMIT, delta=DELTA, accountant="rdp")
    with ortgrad.Trainer(model, "cross_entropy", SGD(lr=0.6, privacy=privacy)) as trainer:
        trainer.fit(train, epochs=EPOCHS, batch_size=BATCH_SIZE)
        trainer.export(trained)
        epsilon, steps = trainer.epsilon, trainer.steps

    batch = {name: array[:BATCH_SIZE] for name, array in train.items()}
    ours, theirs = clipped(model, batch), clipped_by_opacus(model, batch)
    difference = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    result = Result(accuracy(trained, held_out), epsilon, opacus_epsilon(steps), difference)
    print(f"Wrote {trained}: held-out accuracy {result.accuracy:.1%}")
    print(f"Epsilon after {steps} steps: {epsilon:.4f}, and {result.opacus_epsilon:.4f} by Opacus")
    print(f"A batch's clipped gradient differs from Opacus's by {difference:.0e} of its norm")
    return result


def clipped(model: onnx.ModelProto, batch: dict[str, np.ndarray]) -> np.ndarray:
    """The mean of the clipped gradients, without noise."""
    optimizer = SGD(privacy=Privacy(0.0, LIMIT, batch_size=BATCH_SIZE))
    with ortgrad.Trainer(model, "cross_entropy", optimizer) as trainer:
        gradients = trainer.gradients(batch)
    return np.concatenate([gradients[weight.name].ravel() for weight in model.graph.initializer])


def clipped_by_opacus(model: onnx.ModelProto, batch: dict[str, np.ndarray]) -> np.ndarray:
    import opacus
    import torch
    from torch import nn

    layers = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc=nn.Linear(32 * 4 * 4, 10),
    )
    network = nn.Sequential(layers)
    stored = {w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in model.graph.initializer}
    network.load_state_dict(stored)
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(network.parameters()),
        noise_multiplier=0.0,
        max_grad_norm=LIMIT,
        expected_batch_size=BATCH_SIZE,
    )
    logits = opacus.GradSampleModule(network)(torch.tensor(batch["x"], requires_grad=True))
    nn.functional.cross_entropy(logits, torch.tensor(batch["target"])).backward()
    optimizer.pre_step()
    return np.concatenate([network.get_parameter(name).grad.ravel() for name in stored])


def opacus_epsilon(steps: int) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    for _ in range(steps):
        accountant.step(noise_multiplier=NOISE, sample_rate=EPOCHS / steps)
    return float(accountant.get_epsilon(DELTA))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
