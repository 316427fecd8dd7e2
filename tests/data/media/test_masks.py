"""Images with masks, and the random crops and flips that they share."""

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.callbacks import Callback
from ortgrad.data import DataOptions, Field, Sampler, find_classes, open_data
from tests.data.common import arrays, read
from tests.data.media.common import read_as
from tests.graphs import normal, parse
from tests.trainer.common import assert_same, trainer

Image = pytest.importorskip("PIL.Image")

CLASSES = np.array([[0, 0, 1, 2], [0, 1, 1, 2]]).repeat(8, 0).repeat(6, 1)
NUMBERS = np.uint8(CLASSES)
COLOURS = np.uint8([[0, 0, 0], [0, 0, 200], [200, 0, 0]])
PIXELS = Field("x", np.uint8, ("batch", 3, 16, 24))


def per_pixel(classes=3, size=(None, None)):
    shape = "batch", *size
    return Field("target", np.int64, shape, range(classes), ignore_index=-100, target=True)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def write_pairs(folder, mask=NUMBERS, count=1, ending=".png"):
    for number in range(count):
        save(folder / f"images/{number}.png", COLOURS[CLASSES])
        save(folder / f"masks/{number}{ending}", mask)
    return folder


def with_palette():
    image = Image.fromarray(np.uint8(CLASSES))
    image.putpalette(COLOURS[::-1].ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("mask", "ending", "options"),
    [
        (np.uint8(CLASSES), "_mask.png", {}),
        (np.uint16(CLASSES), ".png", {}),
        (np.float32(CLASSES), ".tif", {}),
        (np.uint8(CLASSES)[..., None].repeat(3, 2), ".bmp", {}),
        (with_palette(), ".png", {}),
        (COLOURS[CLASSES], ".png", {}),
        (with_palette(), ".png", {"mask_values": ["#c80000", "#0000C8", "#000000"]}),
        (np.uint8([128, 255, 0])[CLASSES], ".png", {"mask_values": [128, 255, 0]}),
    ],
)
def test_masks_give_the_same_classes_however_they_are_saved(tmp_path, mask, ending, options):
    batch, _ = read(write_pairs(tmp_path, mask, ending=ending), [PIXELS, per_pixel()], **options)
    np.testing.assert_array_equal(batch["target"], [CLASSES])
    assert len(find_classes(tmp_path, **options)) == 3


@pytest.mark.parametrize(
    "mask", [np.uint8(CLASSES == 1), np.uint8(CLASSES == 1) * 255, CLASSES == 1]
)
def test_white_is_the_second_of_two_classes(tmp_path, mask):
    write_pairs(tmp_path, mask)
    single = Field("target", np.float32, ("batch", 1, None, None), target=True)
    np.testing.assert_array_equal(read(tmp_path, [PIXELS, single])[0]["target"], [[CLASSES == 1]])
    np.testing.assert_array_equal(
        read(tmp_path, [PIXELS, per_pixel(2)])[0]["target"], [CLASSES == 1]
    )


def test_white_among_more_classes_does_not_count_and_the_output_gives_the_size(tmp_path):
    write_pairs(tmp_path, np.uint8([0, 255, 2])[CLASSES])
    batch, _ = read(tmp_path, [PIXELS, per_pixel(size=(2, 4))])
    assert batch["target"].tolist() == [[[0, 0, -100, 2], [0, -100, -100, 2]]]


@pytest.mark.parametrize(
    ("path", "image", "message"),
    [
        ("images/1.png", COLOURS[CLASSES], r"1\.png.* has no masks"),
        ("masks/0_mask.png", np.uint8(CLASSES), "has 2 masks"),
        ("masks/0.png", np.uint8(CLASSES.T), "24×16 when upright, but its mask .* is 16×24"),
        ("masks/0.png", np.uint8(CLASSES * 100), r'0\.png" holds "100" and "200"'),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, path, image, message):
    save(write_pairs(tmp_path) / path, image)
    with pytest.raises(OrtgradError, match=message):
        open_data(tmp_path, [PIXELS, per_pixel()])


def test_masks_are_judged_whole_even_where_the_processor_crops(tmp_path):
    config = {"image_processor_type": "MobileNetV2ImageProcessor", "size": 8, "crop_size": 4}
    fields = [Field("x", np.float32, ("batch", 3, None, None)), per_pixel()]
    for said, options in (config, {}), ({}, {"image_size": 4, "image_mean": "imagenet"}):
        batch, used = read_as(said, write_pairs(tmp_path), fields, **options)
        np.testing.assert_array_equal(batch["target"], [CLASSES[::4, ::6]])
        assert not used.image.written(said)["do_center_crop"]


def test_a_mask_that_exif_may_have_parted_from_its_image_is_refused(tmp_path):
    turning = Image.Exif()
    turning[0x0112] = 6
    save(write_pairs(tmp_path) / "images/0.png", np.rot90(COLOURS[CLASSES]), exif=turning)
    np.testing.assert_array_equal(read(tmp_path, [PIXELS, per_pixel()])[0]["target"], [CLASSES])
    turning[0x0112] = 3
    save(tmp_path / "images/0.png", COLOURS[CLASSES], exif=turning)
    with pytest.raises(OrtgradError, match="EXIF"):
        read(tmp_path, [PIXELS, per_pixel()])


def test_an_export_remembers_its_masks_values_and_can_get_a_larger_head(tmp_path):
    def written(mask, **options):
        fields = [PIXELS, per_pixel(2)]
        return read_as({}, write_pairs(tmp_path, mask), fields, **options)[1].image.written({})

    config = written(np.uint8([9, 7, 5])[CLASSES], mask_values=[9, 7], mask_ignore=5)
    batch, _ = read_as(config, tmp_path, [PIXELS, per_pixel(2)])
    np.testing.assert_array_equal(batch["target"], [np.array([0, 1, -100])[CLASSES]])
    batch, _ = read_as(written(NUMBERS % 2), write_pairs(tmp_path), [PIXELS, per_pixel(3)])
    np.testing.assert_array_equal(batch["target"], [CLASSES])


def test_logits_may_be_smaller_than_the_masks(tmp_path):
    text = "g (float[n,3,h,w] x) => (float[n,3,r,c] y) { y = Conv<strides=[4,4]>(x, k) }"
    made = trainer(parse(text, k=np.zeros((3, 3, 4, 4), "f")))
    found = made.evaluate(write_pairs(tmp_path), image_size=16, image_mean="imagenet")
    assert found["loss"] == pytest.approx(np.log(3))


def test_grey_levels_do_not_size_a_head(tmp_path):
    with pytest.raises(OrtgradError, match="not class numbers"):
        find_classes(write_pairs(tmp_path, np.uint8(CLASSES * 100)))


def epoch(folder, batch_size=8, seed=0, options=None, **where):
    options = DataOptions(**options or {"random_flip": "both", "random_crop": 0.5})
    data = open_data(folder, [PIXELS, per_pixel()], options)
    batches = [
        batch.arrays for batch in data.batches(Sampler(batch_size, augmentation_seed=seed, **where))
    ]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in ("x", "target")}


def test_a_mask_is_cropped_and_flipped_with_its_image(tmp_path):
    found = epoch(write_pairs(tmp_path, count=8))
    assert len(np.unique(found["target"], axis=0)) == 8
    pixels = found["x"].transpose(0, 2, 3, 1)
    is_pure = (pixels[..., None, :] == COLOURS).all(-1).any(-1)  # not blended at an edge
    assert is_pure.mean() > 0.6
    np.testing.assert_array_equal(pixels[is_pure], COLOURS[found["target"]][is_pure])


@pytest.mark.parametrize(("kind", "axis"), [("vertical", 0), ("horizontal", 1)])
def test_some_images_are_flipped_and_none_in_evaluation(tmp_path, kind, axis):
    masks = epoch(write_pairs(tmp_path, count=12), options={"random_flip": kind})["target"]
    assert {x.tobytes() for x in masks} == {CLASSES.tobytes(), np.flip(CLASSES, axis).tobytes()}
    batch, _ = read(tmp_path, [PIXELS, per_pixel()], random_flip=kind, random_crop=0.5)
    np.testing.assert_array_equal(batch["target"], [CLASSES] * 12)


def test_changes_depend_on_the_seed_and_the_epoch_alone(tmp_path):
    whole = epoch(write_pairs(tmp_path, count=8))["x"]
    np.testing.assert_array_equal(epoch(tmp_path, 3, start=2)["x"], whole[2:])
    np.testing.assert_array_equal(epoch(tmp_path, rank=1, ranks=2)["x"], whole[4:])
    assert (epoch(tmp_path, epoch=1)["x"] != whole).any((1, 2, 3)).all()
    assert (epoch(tmp_path, seed=1)["x"] != whole).any((1, 2, 3)).all()


def test_an_augmented_run_resumes_exactly(tmp_path):
    class Stop(Callback):
        def on_step(self, trainer, report):
            return report.step == 4

    def run(name, callbacks=(), **options):
        text = "g (float[n,3,16,24] x) => (float[n,3,16,24] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
        made = trainer(parse(text, w=normal(3, 3, 3, 3).astype("f")))
        made.fit(
            data,
            2,
            3,
            checkpoint=tmp_path / name,
            resume=True,
            callbacks=callbacks,
            **plain,
            **options,
        )
        return made.parameters

    plain = {"image_mean": [0], "image_std": [1]}
    data, changes = write_pairs(tmp_path / "data", count=8), {"random_crop": 0.5}
    run("broken", [Stop()], **changes)
    assert_same(whole := run("whole", **changes), run("broken"))
    assert (whole.vector != run("plain").vector).any()


def test_arrays_are_not_silently_left_as_they_are():
    with pytest.raises(OrtgradError, match="folders of images"):
        open_data(
            arrays(),
            [Field("x", np.float32), Field("target", np.int64)],
            DataOptions(random_crop=0.5),
        ).check_augmentation()
