from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, Sampler, find_classes, open_data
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
    (empty_share,) = open_data(tmp_path, [PIXELS, LABEL]).batches(Sampler(2, rank=2, ranks=3))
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
    assert find_classes(tmp_path) == ["0", "9", "10"]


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


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("Train/cat Test/cat", "splits"),
        ("seg_train/cat seg_test/cat seg_pred", "splits"),
        ("TrainingSet/cat dev/cat", "splits"),
        ("images masks", "annotations"),
        ("Images/a ground_truth_masks/a", "annotations"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, folders, message):
    for folder in folders.split():
        save(tmp_path / folder / "a.png")
    with pytest.raises(OrtgradError, match=message):
        read(tmp_path, [PIXELS, LABEL])
    named = [folder.partition("/")[0] for folder in folders.split()]
    assert len(read(tmp_path, [PIXELS, LABEL], classes=named)[0]["target"]) == len(named)


@pytest.mark.parametrize(
    ("folders", "is_doubtful"),
    [
        ("PetImages/cat PetImages/dog", True),
        ("train test", True),
        ("2023/cat 2023/dog 2024/cat 2024/dog", True),
        ("mask no_mask", False),
        ("car/red train/slow", False),
        ("valid/a invalid/b", False),
    ],
)
def test_doubtful_classes_are_named(tmp_path, caplog, folders, is_doubtful):
    for folder in folders.split():
        save(tmp_path / folder / "a.png")
    assert set(find_classes(tmp_path)) == {folder.partition("/")[0] for folder in folders.split()}
    assert ("taken as the classes" in caplog.text) == is_doubtful


def test_every_file_is_read_or_named(tmp_path, caplog):
    names = ["a.jfif", "b.JPE", "c.tga", *["d.avif"] * (".avif" in Image.registered_extensions())]
    for name in names:
        save(tmp_path / "data/cat" / name)
    save(tmp_path / "elsewhere/a.gif", save_all=True, append_images=[Image.new("RGB", (9, 7))])
    (tmp_path / "data/dog").mkdir()
    (tmp_path / "data/dog/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/dog/loop").symlink_to(tmp_path / "data")
    write(tmp_path / "data/dog/raw.cr2", "a camera's own format")
    write(tmp_path / "data/dog/Thumbs.db", "Explorer's")
    assert read(tmp_path / "data", [PIXELS, LABEL])[0]["target"].tolist() == [0] * len(names) + [1]
    assert f"Leaving out 1 of the {len(names) + 2} files" in caplog.text
    assert "raw.cr2" in caplog.text
    assert "only the first frame" in caplog.text


def grey(folder, image, name, **options):
    save(folder / name, image)
    batch, found = read(folder, [RAW], image_size=(image.height, image.width), **options)
    return batch["pixels"][0, 0, :, 0].tolist(), found


@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 204, 0]), (255, [0, 51, 255])])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_drawing_on_nothing_stays_visible(tmp_path, caplog, mode, ink, expected):
    drawing = Image.fromarray(np.uint8([[[ink, 0], [ink, 51], [ink, 255]]])).convert(mode)
    assert grey(tmp_path, drawing, "a.png")[0] == expected
    assert "Transparent" in caplog.text


@pytest.mark.parametrize(
    ("values", "dtype", "ends", "expected"),
    [
        ([0, 0.25, 0.5], np.float32, (0, 1), [0, 64, 128]),
        ([0, 64, 255], np.float32, (0, 255), [0, 64, 255]),
        ([-1, np.nan, 0, 3], np.float32, (-1, 3), [0, 0, 64, 255]),
        ([0, 64, 200], np.int32, (0, 255), [0, 64, 200]),
        ([0, 1000, 4000], np.int32, (0, 4000), [0, 64, 255]),
        ([0, 256, 60000], np.int32, (0, 65535), [0, 1, 234]),
    ],
)
def test_the_range_of_deep_images_is_found(tmp_path, caplog, values, dtype, ends, expected):
    pixels, found = grey(tmp_path, Image.fromarray(np.array([values], dtype)), "a.tif")
    assert (pixels, found.image_range) == (expected, ends)
    assert f"{ends[1]} as white" in caplog.text


def test_twelve_bits_in_sixteen(tmp_path, caplog):
    image = Image.fromarray(np.uint16([[0, 1024, 4095]]))
    assert grey(tmp_path, image, "a.png", image_range=[0, 4095])[0] == [0, 64, 255]
    assert not caplog.text
    assert grey(tmp_path, image, "a.png")[0] == [0, 4, 15]
    assert "nearly black" in caplog.text
