"""Recover the accuracy that a ResNet-18 loses to 4-bit weights, by distilling its float file.

The network and the images are those of examples.images. ONNX Runtime's own tool quantizes it.

Run it from the repository's root: python -m examples.quantized
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnxruntime import quantization

from examples import images
from examples.common import classes_of, flags, options, ortgrad, plain_session, report


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._batches = iter([{"x": pixels}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def quantize(source: Path, path: Path, pixels: np.ndarray, *, per_channel: bool) -> None:
    """BatchNorm is folded. Weights get 4 bits, and activations 8 bits."""
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    kinds = quantization.QuantType
    bits = {"weight_type": kinds.QInt4, "activation_type": kinds.QUInt8}
    quantization.quantize_static(path, path, Calibration(pixels), per_channel=per_channel, **bits)


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, "folders, with a folder of images for each class")
    parser.add_argument("--model", type=Path, help="a float file that examples.images has trained")
    parser.add_argument("--image-size", type=int, default=48, help="the size it was trained on")
    parser.add_argument("--per-tensor", action="store_true", help="no scale for each channel")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or images.write_digits(given.folder, 640)
    teacher, side = given.model or given.folder / "resnet18.trained.onnx", given.image_size
    if not (given.model or teacher.exists()):
        data = ["--data", train, held_out]
        images.main([*map(str, flags(folder=given.folder, image_size=side) + data)])

    model, trained = (given.folder / f"resnet18.{x}.onnx" for x in ("int4", "int4.trained"))
    known = images.read_folder(train)
    sample = known[:: max(len(known) // 64, 1)]
    pixels = np.stack([images.pixels(path, side) for path, _ in sample])
    quantize(teacher, model, pixels, per_channel=not given.per_tensor)

    settings = flags(data=train, input_shape=f"x=batch,3,{side},{side}", qat=True, teacher=teacher)
    settings += flags(image_mean="imagenet", loss="kl_div")
    settings += flags(lr=2e-4, schedule="cosine", epochs=6, out=trained)
    settings += ["--group", "*_log:lr=3e-3", "--group", "*bias*:lr=5e-3"]  # scales and biases
    ortgrad("train", model, *settings, *others)

    rows, classes = images.read_folder(held_out), classes_of(plain_session(teacher))

    def accuracy(file: Path) -> float:
        session = plain_session(file)
        logits = [session.run(None, {"x": images.pixels(x, side)[None]})[0][0] for x, _ in rows]
        return float(np.mean(classes[np.argmax(logits, axis=1)] == [label for _, label in rows]))

    print(f"The float file's accuracy is {accuracy(teacher):.1%}")
    return report(accuracy(model), accuracy(trained), len(rows))


if __name__ == "__main__":
    main()
