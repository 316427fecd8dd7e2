"""Train a network whose activations are rounded to whole numbers.

Rounding has a gradient of zero, so nothing before it can learn. The straight-through estimator
replaces that gradient with the identity's.

Run it from the repository's root: python -m examples.straight_through
"""

import numpy as np
import onnx

import ortgrad
from models import mlp


def rounded_network() -> onnx.ModelProto:
    model = mlp.build()
    model.graph.node.insert(2, onnx.helper.make_node("Round", ["hidden"], ["codes"], "round"))
    model.graph.node[3].input[0] = "codes"
    return model


def straight_through(ctx, dy):
    return dy


def accuracy(trainer: ortgrad.Trainer) -> float:
    held_out = mlp.data(512, seed=1000)
    logits = trainer.predict({"x": held_out["x"]})["logits"]
    return float(np.mean(logits.argmax(axis=1) == held_out["target"]))


def main() -> tuple[float, float]:
    """Only the layer before the rounding trains, so all that is learnt comes through the rule."""
    optimizer, rules = ortgrad.optim.AdamW(lr=1e-2), {"Round": straight_through}
    with ortgrad.Trainer(
        rounded_network(), optimizer=optimizer, train="fc1.*", rules=rules
    ) as trainer:
        before = accuracy(trainer)
        for seed in range(100):
            trainer.step(mlp.data(64, seed))
        after = accuracy(trainer)
    print(f"Held-out accuracy went from {before:.1%} to {after:.1%}")
    return before, after


if __name__ == "__main__":
    main()
