"""Train a U-Net on images and their masks, with random crops and flips, and keep its best IoU.

The pictures are generated: discs and triangles of any colour. PyTorch only makes the .onnx file.

Run it from the repository's root: python -m examples.segmentation
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.metrics import jaccard_score

from examples.common import flags, options, ortgrad, plain_session, report
from examples.images import pixels
from models import pytorch
from models.architecture import Architecture
from models.zoo import images

SIDE = 32


def network(classes: int, side: int) -> Architecture:
    return Architecture("networks.UNet", (images(side),), {"width": 12, "classes": classes})


def write_shapes(folder: Path, count: int, seed: int) -> Path:
    """A mask holds 1 in the disc, 2 in the triangle and 0 elsewhere."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        draw = ImageDraw.Draw(mask := Image.new("L", (SIDE, SIDE)))
        disc, triangle = rng.integers(6, SIDE - 6, (2, 2)).tolist()
        draw.circle(disc, rng.uniform(4, 7), fill=1)
        draw.regular_polygon((*triangle, rng.uniform(6, 10)), 3, rng.uniform(0, 120), fill=2)
        colours = rng.uniform([[0], [110], [110]], [[90], [255], [255]], (3, 3))
        image = colours[np.asarray(mask)] + rng.normal(0, 12, (SIDE, SIDE, 3))
        for kind, picture in (
            ("images", Image.fromarray(np.uint8(image.clip(0, 255)))),
            ("masks", mask),
        ):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            picture.save(folder / kind / f"{number:04}.png")
    return folder


def mean_iou(model: Path, folder: Path, side: int) -> tuple[float, int]:
    session, found, true = plain_session(model), [], []
    for path in sorted(folder.glob("images/[!.]*")):
        [[logits]] = session.run(None, {"x": pixels(path, side, whole=True)[None]})
        found.append(logits.argmax(axis=0))
        with Image.open(folder / "masks" / f"{path.stem}.png") as mask:
            true.append(np.asarray(mask.resize((side, side), Image.Resampling.NEAREST)))
    counts = np.not_equal(true, 255)
    return jaccard_score(np.array(true)[counts], np.array(found)[counts], average="macro"), len(
        true
    )


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'folders, each with "images" and "masks" of class numbers')
    parser.add_argument("--classes", type=int, default=3, help="including the background")
    parser.add_argument("--image-size", type=int, default=SIDE, help="a multiple of 4")
    parser.add_argument("--count", type=int, default=1000, help="training images")
    parser.add_argument("--no-augmentation", action="store_true", help="no random crops and flips")
    given, others = parser.parse_known_args(arguments)
    if given.data:
        (train, held_out), others = given.data, ["--validation", "0.1", *others]
    else:
        train = given.folder / f"shapes-{given.count}"
        write_shapes(train / "train", given.count, seed=0)
        write_shapes(train / "validation", 100, seed=1)
        held_out = write_shapes(given.folder / "shapes-held-out", 200, seed=2)
    model, trained = given.folder / "unet.onnx", given.folder / "unet.trained.onnx"
    pytorch.export(network(given.classes, given.image_size), model, "torchscript", None)

    settings = flags(data=train, image_mean="imagenet", loss="dice", loss_option="cross_entropy=1")
    settings += [] if given.no_augmentation else flags(random_flip="both", random_crop=0.8)
    settings += flags(lr=5e-3, schedule="cosine", epochs=12)
    settings += flags(batch_size=16, metric="iou", monitor="iou", keep_best=True, out=trained)
    ortgrad("train", model, *settings, *others)

    (before, rows), (after, _) = (mean_iou(x, held_out, given.image_size) for x in (model, trained))
    return report(before, after, rows, "Mean IoU")


if __name__ == "__main__":
    main()
