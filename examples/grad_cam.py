"""Grad-CAM: where a convolutional network looks, from the gradient of one of its inner tensors.

The network learns to name a handwritten digit that lies anywhere on a larger, speckled canvas.

Run it from the repository's root: python -m examples.grad_cam [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from matplotlib.figure import Figure
from onnx import helper

import ortgrad
from models import digits
from models.handmade import classifier, layer_node, layer_weights

SIDE = 20


def network() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    nodes = [
        layer_node("Conv", "conv1", "x", pads=[2] * 4),
        helper.make_node("Relu", ["conv1"], ["edges"]),
        layer_node("Conv", "conv2", "edges", pads=[2] * 4, strides=[2, 2]),
        helper.make_node("Relu", ["conv2"], ["maps"]),
        helper.make_node("GlobalMaxPool", ["maps"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        layer_node("Gemm", "fc", "features", transB=1),
    ]
    shapes = {"conv1": (8, 1, 5, 5), "conv2": (32, 8, 5, 5), "fc": (10, 32)}
    weights = [w for layer, shape in shapes.items() for w in layer_weights(rng, layer, *shape)]
    return classifier("finder", nodes, weights, [1, SIDE, SIDE])


def scattered(images: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each 8 × 8 image somewhere on a canvas, and the corner at which it lies."""
    canvas = rng.uniform(0, 0.2, (len(images), 1, SIDE, SIDE)).astype(np.float32)
    corners = rng.integers(SIDE - 7, size=(len(images), 2))
    for sheet, image, (row, column) in zip(canvas, images, corners, strict=True):
        sheet[:, row : row + 8, column : column + 8] += image
    return canvas, corners


def grad_cam(model: Path, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The predicted classes, and for each a map of the evidence for it."""
    proto = onnx.load(model)
    proto.graph.output.append(helper.make_tensor_value_info("maps", onnx.TensorProto.FLOAT, None))
    outputs, backward = ortgrad.Function(proto, "maps", materialize_grads=False).vjp({"x": x})
    classes = outputs["logits"].argmax(axis=1)
    gradient = backward({"logits": np.eye(10)[classes]})["maps"]
    importance = gradient.mean(axis=(2, 3), keepdims=True)
    return classes, np.maximum((importance * outputs["maps"]).sum(axis=1), 0)


def draw(x: np.ndarray, classes: np.ndarray, heat: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(1.3 * len(x), 2.9), layout="constrained")
    columns = figure.subplots(2, len(x), subplot_kw={"xticks": [], "yticks": []}).T
    for (top, bottom), image, label, evidence in zip(columns, x, classes, heat, strict=True):
        top.imshow(image[0], cmap="gray")
        top.set_title(f"read as {label}", fontsize=10)
        bottom.imshow(evidence, cmap="inferno")
    figure.savefig(path, dpi=80)


def main(folder: Path) -> float:
    rng, trained = np.random.default_rng(0), folder / "finder.onnx"
    train, held_out = digits.split()
    with ortgrad.Trainer(network(), "cross_entropy", ortgrad.optim.AdamW(lr=1e-2)) as trainer:
        for rows in rng.integers(len(train["x"]), size=(400, 32)):
            trainer.step(
                {"x": scattered(train["x"][rows], rng)[0], "target": train["target"][rows]}
            )
        trainer.export(trained)

    x, corners = scattered(held_out["x"], rng)
    classes, heat = grad_cam(trained, x)
    draw(x[:6], classes[:6], heat[:6], folder / "grad_cam.png")
    peaks = 2 * np.array([np.unravel_index(each.argmax(), each.shape) for each in heat])
    on_digit = float(((corners <= peaks) & (peaks < corners + 8)).all(axis=1).mean())
    print(f"Held-out accuracy {np.mean(classes == held_out['target']):.1%}")
    print(f"The peak is on the digit in {on_digit:.1%} of images; chance is {64 / SIDE**2:.0%}")
    print(f"Wrote {folder / 'grad_cam.png'}")
    return on_digit


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build"))
