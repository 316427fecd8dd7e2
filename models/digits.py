"""A small convolutional network for the handwritten digits that ship with scikit-learn.

The data are from E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits".
"""

import numpy as np
import onnx
from onnx import helper

from models.handmade import classifier, layer_node, layer_weights


def build(seed: int = 0) -> onnx.ModelProto:
    """The untrained network: `x` [batch, 1, 8, 8] to `logits` [batch, 10]."""
    rng = np.random.default_rng(seed)
    nodes = [
        layer_node("Conv", "conv1", "x", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["conv1"], ["edges"], "relu1"),
        layer_node("Conv", "conv2", "edges", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["conv2"], ["strokes"], "relu2"),
        helper.make_node(
            "MaxPool", ["strokes"], ["pooled"], "pool", kernel_shape=[2, 2], strides=[2, 2]
        ),
        helper.make_node("Flatten", ["pooled"], ["features"], "flatten"),
        layer_node("Gemm", "fc", "features", transB=1),
    ]
    weights = [
        *layer_weights(rng, "conv1", 16, 1, 3, 3),
        *layer_weights(rng, "conv2", 32, 16, 3, 3),
        *layer_weights(rng, "fc", 10, 32 * 4 * 4),
    ]
    return classifier("digits", nodes, weights, [1, 8, 8])


def split(seed: int = 0) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """1,437 rows to train on and 360 held out, each as `x` (in 0..1) and `target`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    labels = digits.target.astype(np.int64)
    held_out, train = np.split(np.random.default_rng(seed).permutation(len(labels)), [360])
    return (
        {"x": images[train], "target": labels[train]},
        {"x": images[held_out], "target": labels[held_out]},
    )
