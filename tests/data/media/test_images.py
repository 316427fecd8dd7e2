import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

from gradient_builders.errors import OrtgradError
from ortgrad.data import Field, Sampler, find_classes, open_data
from tests.data.common import LABEL, read, write

Image = pytest.importorskip("PIL.Image")

FLOATS = Field("pixels", np.float32, ("batch", 3, 4, 6))
PIXELS = replace(FLOATS, dtype=np.uint8)
PLAIN = {"image_mean": [0], "image_std": [1]}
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
    batch, found = read(tmp_path, [FLOATS, LABEL], image_mean="imagenet")
    colour = np.float32([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
    expected = np.broadcast_to(colour[:, None, None], (2, 3, 4, 6))
    np.testing.assert_allclose(batch["pixels"], expected, rtol=1e-6)
    assert (batch["target"].tolist(), tuple(found.classes)) == ([0, 1], ("cat", "dog"))

    batch, _ = read(
        tmp_path, [FLOATS, LABEL], image_mean=[0], image_std=[2], classes=["dog", "cat"]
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
        (["cat/a.png"], {"image_size": 5}, r"the size \(5, 5\)"),
        (["cat/a.png"], {"image_std": [1, 1]}, "1 or 3 numbers"),
        (["cat/a.png"], {"image_mean": [1]}, "plain pixels"),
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
    save(tmp_path / "elsewhere/a.gif")
    (tmp_path / "data/dog").mkdir()
    (tmp_path / "data/dog/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/dog/loop").symlink_to(tmp_path / "data")
    write(tmp_path / "data/dog/raw.cr2", "a camera's own format")
    write(tmp_path / "data/dog/Thumbs.db", "Explorer's")
    assert read(tmp_path / "data", [PIXELS, LABEL])[0]["target"].tolist() == [0] * len(names) + [1]
    assert f"Leaving out 1 of the {len(names) + 2} files" in caplog.text
    assert "raw.cr2" in caplog.text


def grey(folder, image, name, **options):
    save(folder / name, image)
    batch, found = read(folder, [RAW], image_size=(image.height, image.width), **options)
    return batch["pixels"][0, 0, :, 0].tolist(), found


@pytest.mark.parametrize(("ink", "expected"), [(0, [255, 204, 0]), (255, [0, 51, 255])])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_drawing_on_nothing_stays_visible(tmp_path, mode, ink, expected):
    drawing = Image.fromarray(np.uint8([[[ink, 0], [ink, 51], [ink, 255]]])).convert(mode)
    assert grey(tmp_path, drawing, "a.png")[0] == expected


@pytest.mark.parametrize(
    ("values", "dtype", "ends", "expected"),
    [
        ([0, 0.25, 0.5], np.float32, (0, 1), [0, 64, 128]),
        ([0, 64, 255], np.float32, (0, 255), [0, 64, 255]),
        ([-1, 0, 3], np.float32, (-1, 3), [0, 64, 255]),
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


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({}, "image_mean and image_std"),
        ({"image_mean": [0.5]}, "image_std"),
        ({"image_std": "imagenet"}, "image_mean"),
    ],
)
def test_a_mean_and_a_deviation_are_never_guessed(tmp_path, options, lacking):
    save(tmp_path / "a.png")
    with pytest.raises(OrtgradError, match=f"give {lacking}\\."):
        read(tmp_path, [FLOATS], **options)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", ["<u2", ">u2", "f"])
def test_deep_images_keep_their_levels_through_resizing(channels, dtype):
    ramp = np.arange(4096).reshape(1, -1).repeat(2, 0)
    field = Field("x", np.float32, ("batch", channels, 1, 2048))
    records = [{"image": Image.fromarray(ramp.astype(dtype))}]
    pixels = read(records, [field], image_range=(0, 4000), **PLAIN)[0]["x"]
    expected = np.broadcast_to(np.arange(2048) * 2 + 0.5, pixels.shape) / 4000
    np.testing.assert_allclose(pixels[..., 1:-1], expected[..., 1:-1], rtol=1e-5)


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def png_header(width, height, bits):
    """An RGB file with no pixels, which only a check of its header can refuse by its size."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0), b"IDAT", b"IEND"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_an_image_is_the_same_however_a_record_holds_it(tmp_path):
    grid = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    turning = Image.Exif()
    turning[0x0112] = 6
    save(path := tmp_path / "a.png", Image.fromarray(np.rot90(grid)), exif=turning)
    with Image.open(path) as image:
        values = [path, str(path), path.read_bytes(), image, Image.fromarray(grid)]
        values += [
            {"bytes": path.read_bytes(), "path": "x.png"},
            {"bytes": None, "path": str(path)},
        ]
        values += [encoded(Image.fromarray(np.rot90(grid)), "TIFF", exif=turning)]
        for value in values:
            batch, _ = read([{"image": value, "label": 1}], [PIXELS, LABEL])
            np.testing.assert_array_equal(batch["pixels"], [grid.transpose(2, 0, 1)])
        assert image.size == (4, 6)


def test_images_come_from_parquet_and_from_paths_beside_a_file(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    save(path := tmp_path / "photos/a.png")
    record = {"image": {"bytes": path.read_bytes(), "path": "a.png"}, "label": 2}
    parquet.write_table(
        pytest.importorskip("pyarrow").Table.from_pylist([record]), tmp_path / "a.parquet"
    )
    write(tmp_path / "a.jsonl", '{"image": "photos/a.png", "label": 2}')
    write(tmp_path / "a.csv", "image,label\nphotos/a.png,2")
    for name in "a.parquet", "a.jsonl", "a.csv":
        batch, _ = read(tmp_path / name, [PIXELS, LABEL])
        assert (batch["pixels"][0, :, 0, 0].tolist(), batch["target"]) == ([255, 0, 51], [2])


BLACK, WHITE = Image.new("L", (2, 2)), Image.new("L", (2, 2), 255)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "is empty"),
        (7, "neither a path"),
        ("missing.png", "no such file"),
        (b"<html>", "format is unknown"),
        (png_header(9000, 9000, 8), "80,000,000 pixels"),
        (png_header(2, 2, 16), "16 bits for each colour"),
        (encoded(BLACK, "TIFF", save_all=True, append_images=[WHITE]), "several frames"),
        (Image.fromarray(np.float32([[0, np.nan]])), "NaN"),
        (Image.fromarray(np.float32([[0, 255]])), "outside the image_range"),
    ],
    ids=range(9),
)
def test_an_image_that_cannot_be_used_whole_is_refused(value, message):
    with pytest.raises(OrtgradError, match=message):
        read([{"image": BLACK}, {"image": value}], [FLOATS], image_range=(0, 1), **PLAIN)


def test_a_long_thin_image_is_resized_only_where_it_is_kept():
    line = np.zeros((1, 2_000_000), np.uint8)
    line[:, 999_000:1_001_000] = 9
    assert (read([{"image": Image.fromarray(line)}], [RAW])[0]["pixels"] == 9).all()
