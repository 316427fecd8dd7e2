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


def held_out_accuracy(rules: dict) -> float:
    """After training only the layer before the rounding."""
    optimizer = ortgrad.optim.AdamW(lr=1e-2)
    with ortgrad.Trainer(
        rounded_network(),
        "cross_entropy",
        optimizer,
        train="fc1.*",
        rules=rules,
        materialize_grads=True,
    ) as trainer:
        for seed in range(100):
            trainer.step(mlp.data(64, seed))
        held_out = mlp.data(512, seed=1000)
        logits = trainer.predict({"x": held_out["x"]})["logits"]
    return float(np.mean(logits.argmax(axis=1) == held_out["target"]))


def main() -> tuple[float, float]:
    plain, estimated = held_out_accuracy({}), held_out_accuracy({"Round": straight_through})
    print(
        f"Held-out accuracy: {plain:.1%} with the true gradient, {estimated:.1%} straight through"
    )
    return plain, estimated


if __name__ == "__main__":
    main()
