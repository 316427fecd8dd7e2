"""Give a pretrained ResNet-18 a new head, and fine-tune it on a folder of images.

The weights are timm/resnet18.a1_in1k. The images are E. Alpaydin and C. Kaynak's "Optical
Recognition of Handwritten Digits", as scikit-learn ships them. PyTorch only makes the .onnx file.

Run it from the repository's root: python -m examples.images
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from examples.common import Rows, accuracies, flags, options, ortgrad
from models import hub

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def write_digits(folder: Path, count: int) -> tuple[Path, Path]:
    """The set's first `count` images to train on and its last 360 held out, a folder per digit."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = range(len(digits.target))
    train, held_out = folder / f"digits-{count}", folder / "digits-held-out"
    for part, chosen in ((train, rows[:-360][:count]), (held_out, rows[-360:])):
        for row in chosen:
            path = part / str(digits.target[row]) / f"{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(digits.images[row] * 255 / 16)).save(path)
    return train, held_out


def read_folder(folder: Path) -> Rows:
    suffixes = Image.registered_extensions()
    paths = (path for path in sorted(folder.glob("*/**/[!.]*")) if path.suffix.lower() in suffixes)
    return [(path, path.relative_to(folder).parts[0]) for path in paths]


def pixels(path: Path, side: int, *, whole: bool = False) -> np.ndarray:
    """What `ortgrad train --image-mean imagenet` does, and so what the trained file expects."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    width, height = (side if whole else side * x // min(upright.size) for x in upright.size)
    left, top = (width - side) // 2, (height - side) // 2
    resized = upright.resize((width, height), Image.Resampling.BILINEAR)
    square = resized.crop((left, top, left + side, top + side))
    return ((np.float32(square) / 255 - MEAN) / STD).transpose(2, 0, 1)


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, "folders, with a folder of images for each class")
    parser.add_argument("--image-size", type=int, default=48, help="224 suits photographs")
    parser.add_argument("--count", type=int, default=640, help="training images")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or write_digits(given.folder, given.count)

    model, trained = given.folder / "resnet18.onnx", given.folder / "resnet18.trained.onnx"
    if not model.exists():
        hub.export_resnet18(model)
    shape = f"x=batch,3,{given.image_size},{given.image_size}"  # a fixed size trains faster
    settings = flags(data=train, input_shape=shape, head="auto", batch_norm="update")
    settings += flags(image_mean="imagenet", lr=2e-3, schedule="cosine", epochs=3, out=trained)
    ortgrad("train", model, *settings, *others)

    def logits(session: onnxruntime.InferenceSession, paths: list[Path]) -> np.ndarray:
        return session.run(None, {"x": np.stack([pixels(x, given.image_size) for x in paths])})[0]

    def features(session: onnxruntime.InferenceSession, paths: list[Path]) -> np.ndarray:
        scores = logits(session, paths)  # ImageNet's logits, whose mean carries no information
        return scores - scores.mean(axis=1, keepdims=True)

    return accuracies(model, trained, features, logits, read_folder(train), read_folder(held_out))


if __name__ == "__main__":
    main()
