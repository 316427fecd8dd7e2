"""The tiny classifier that the manual's examples use, and data that it can learn."""

import numpy as np
import onnx
from onnx import helper

from models.handmade import classifier, layer_node, layer_weights


def build(seed: int = 0) -> onnx.ModelProto:
    """`x` [batch, 64] through `fc1`, a ReLU (`hidden`, 32 wide) and `fc2` to `logits`."""
    rng = np.random.default_rng(seed)
    nodes = [
        layer_node("Gemm", "fc1", "x", transB=1),
        helper.make_node("Relu", ["fc1"], ["hidden"], "relu"),
        layer_node("Gemm", "fc2", "hidden", transB=1),
    ]
    weights = [*layer_weights(rng, "fc1", 32, 64), *layer_weights(rng, "fc2", 10, 32)]
    return classifier("mlp", nodes, weights, [64])


def data(rows: int = 256, seed: int = 0) -> dict[str, np.ndarray]:
    """`x` and `target`: noisy points around ten centres, which are the same for every seed."""
    centres = np.random.default_rng(0).standard_normal((10, 64))
    rng = np.random.default_rng([1, seed])
    target = rng.integers(10, size=rows)
    x = centres[target] + rng.standard_normal((rows, 64))
    return {"x": x.astype(np.float32), "target": target}


if __name__ == "__main__":
    onnx.save(build(), "model.onnx")
    np.savez("data.npz", **data())
