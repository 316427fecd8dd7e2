from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, find_classes, open_data
from tests.data.common import LABEL, read, write

Image = pytest.importorskip("PIL.Image")

PIXELS = Field("pixels", np.float32, ("batch", 3, 4, 6))
RAW = Field("pixels", np.uint8, ("batch", None, None, 1))


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (9, 7), (255, 0, 51))).save(path, **options)


def test_images_get_the_models_size_and_imagenet_normalisation(tmp_path):
    save(tmp_path / "dog/more/a.PNG")
    save(tmp_path / "cat/b.png", Image.new("RGBA", (3, 20), (255, 0, 51, 255)))
    save(tmp_path / ".thumbnails/c.png")
    write(tmp_path / "cat/._b.png", "a resource fork")
    write(tmp_path / "cat/notes.txt", "no image")
    batch, found = read(tmp_path, [PIXELS, LABEL])
    colour = np.float32([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
    expected = np.broadcast_to(colour[:, None, None], (2, 3, 4, 6))
    np.testing.assert_allclose(batch["pixels"], expected, rtol=1e-6)
    assert (batch["target"].tolist(), found.classes) == ([0, 1], ("cat", "dog"))

    batch, _ = read(
        tmp_path, [PIXELS, LABEL], image_mean=[0], image_std=[2], classes=["dog", "cat"]
    )
    np.testing.assert_allclose(batch["pixels"][0, :, 0, 0], [0.5, 0, 0.1], rtol=1e-6)
    assert batch["target"].tolist() == [1, 0]
    (empty_share,) = open_data(tmp_path, [PIXELS, LABEL]).batches(2, rank=2, ranks=3)
    assert empty_share.arrays["pixels"].shape == (0, 3, 4, 6)


def test_cropping_turning_and_deep_pixels(tmp_path):
    grid = np.arange(8, dtype=np.uint8).reshape(2, 4) * 30

    def pixels(image, size, **saving):
        save(tmp_path / "a.png", image, **saving)
        batch, _ = read(tmp_path, [RAW, replace(LABEL, optional=True)], image_size=size)
        return batch["pixels"][0, ..., 0]

    np.testing.assert_array_equal(pixels(Image.fromarray(grid), 2), grid[:, 1:3])
    np.testing.assert_array_equal(pixels(Image.fromarray(grid * np.uint16(257)), (2, 4)), grid)
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    turned = pixels(Image.fromarray(grid), (2, 4), exif=upside_down)
    np.testing.assert_array_equal(turned, grid[::-1, ::-1])


def test_numbered_classes_sort_as_numbers(tmp_path):
    for name in ("10", "9", "0"):
        save(tmp_path / name / "a.png")
    assert find_classes(tmp_path) == ("0", "9", "10")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "empty"),
        (["a.png", "cat/b.png"], {}, "has no class"),
        (["train/cat/a.png", "val/cat/a.png"], {}, "splits"),
        (["cat/a.png"], {"classes": ["dog"]}, "not one of the classes"),
        (["cat/a.png"], {"image_size": 5}, "images of 5×5"),
        (["cat/a.png"], {"image_std": [1, 1]}, "3 channels"),
    ],
)
def test_bad_folders_and_options(tmp_path, files, options, message):
    for name in files:
        save(tmp_path / name)
    with pytest.raises(OrtgradError, match=message):
        read(tmp_path, [PIXELS, LABEL], **options)


def test_a_file_that_is_no_image_is_found_when_opening(tmp_path):
    save(tmp_path / "cat/a.png")
    write(tmp_path / "cat/b.jpg", "<html>")
    with pytest.raises(OrtgradError, match=r"b\.jpg"):
        open_data(tmp_path, [PIXELS, LABEL])
