"""Train a small convolutional network on handwritten digits, with no framework but ONNX Runtime.

Run it from the repository's root: python -m examples.digits [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortgrad
from models import digits


def accuracy(model: Path, data: dict[str, np.ndarray]) -> float:
    """A file's accuracy in a plain ONNX Runtime session, without ortgrad."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (logits,) = session.run(["logits"], {"x": data["x"]})
    return float(np.mean(logits.argmax(axis=1) == data["target"]))


def main(folder: Path) -> float:
    folder.mkdir(parents=True, exist_ok=True)
    untrained = folder / "digits.onnx"
    gradient = folder / "digits.grad.onnx"
    trained = folder / "digits.trained.onnx"
    train, held_out = digits.split()

    onnx.save(digits.build(), untrained)
    print(f"Wrote {untrained}: held-out accuracy {accuracy(untrained, held_out):.1%}")

    built = ortgrad.gradient_graph(untrained)
    built.save(gradient)
    print(f"Wrote {gradient}: gradients of {', '.join(built.grads)}")

    optimizer = ortgrad.optim.AdamW(lr=5e-3)
    with ortgrad.Trainer(untrained, loss="cross_entropy", optimizer=optimizer) as trainer:
        trainer.fit(train, epochs=15, batch_size=32)
        trainer.learning_rate = 5e-4  # smaller steps, to settle
        trainer.fit(train, epochs=5, batch_size=32)
        trainer.export(trained)

    reached = accuracy(trained, held_out)
    print(f"Wrote {trained}: held-out accuracy {reached:.1%}")
    return reached


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out"))
