"""Pixels and masks, against those of Transformers' own processors."""

from dataclasses import asdict

import numpy as np
import pytest

from ortgrad import OrtgradError
from ortgrad.data import Field
from ortgrad.settings.image import ImageSettings
from tests.data.media.common import as_json, read_as

Image = pytest.importorskip("PIL.Image")

OPEN = Field("x", np.float32, ("batch", 3, None, None))
MASK = Field("target", np.int64, ("batch", None, None), range(4), ignore_index=255, target=True)
FAMILIES = "ViT DeiT Beit Siglip Segformer ConvNext EfficientNet MobileViT Bit CLIP".split()
FAMILIES += ["MobileNetV1", "MobileNetV2"]
SHAPES = (37, 58), (61, 40), (9, 9)
VIT = {"image_processor_type": "ViTImageProcessor", "size": 8}


def noise(*shape, top=256):
    return Image.fromarray(np.random.default_rng(shape).integers(top, size=shape, dtype=np.uint8))


IMAGES = [noise(*shape, 3) for shape in SHAPES]
RECORDS = [{"image": image} for image in IMAGES]


def processor(config):
    import transformers

    return getattr(transformers, config["image_processor_type"] + "Pil").from_dict(as_json(config))


def assert_served(pixels, config):
    expected = processor(config)(IMAGES, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(pixels, expected, atol=1e-5 * abs(expected).max())


def drawn(family, seed):
    """Settings that are not the defaults. Each is left out of some configs."""
    rng = np.random.default_rng([seed, *family.encode()])
    height, width, crop = rng.integers(12, 30, 3).tolist()
    config = {
        "resample": int(rng.choice([0, 1, 2, 3])),
        "image_mean": rng.uniform(0.2, 0.8, 3).tolist(),
        "image_std": rng.uniform(0.2, 0.8, 3).tolist(),
        "rescale_factor": 1 / 127.5,
        "do_rescale": False,
        "do_normalize": False,
    }
    config |= {
        "ConvNext": {"crop_pct": 0.7},
        "MobileViT": {"do_flip_channel_order": False},
        "EfficientNet": {"rescale_offset": True, "include_top": False},
    }.get(family, {})
    config = {key: x for key, x in config.items() if rng.random() < 0.5}
    config |= {"image_processor_type": f"{family}ImageProcessor", "size": height}
    if family == "Segformer" or (family != "ConvNext" and seed % 2):
        config["size"] = {"height": height, "width": width}
    elif family != "ConvNext":
        config["do_center_crop"] = True
    return config | {"crop_size": crop}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_pixels_are_the_processors(family):
    for config in (
        {"image_processor_type": f"{family}ImageProcessor"},
        *(drawn(family, n) for n in range(8)),
    ):
        batch, used = read_as(config, RECORDS, [OPEN])
        assert_served(batch["x"], config)
        assert used.image.written(config) == config
        assert ImageSettings(**as_json(asdict(used.image))) == used.image


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, *FAMILIES])
@pytest.mark.parametrize(
    "options",
    [
        {"image_size": 17},
        {"image_size": 400},
        {"image_size": (10, 19), "image_crop": None},
        {"image_size": 20, "image_crop": 0.8},
        {"image_mean": [0.1], "image_std": [0.2, 0.3, 0.4]},
    ],
)
def test_the_written_config_gives_the_pixels_of_training(family, options):
    config = drawn(family, 0) if family else {}
    if family == "MobileViT" and "image_mean" in options:
        with pytest.raises(OrtgradError, match="Leave image_mean and image_std out"):
            read_as(config, RECORDS, [OPEN], **options)
        return
    batch, used = read_as(
        config, RECORDS, [OPEN], **({} if family else {"image_mean": "imagenet"}) | options
    )
    written = as_json(used.image.written(config))
    assert_served(batch["x"], written)
    np.testing.assert_allclose(read_as(written, RECORDS, [OPEN])[0]["x"], batch["x"], atol=1e-5)


def test_what_transformers_cannot_say_is_written_too():
    options = {"image_size": (8, 20), "image_mean": "imagenet", "image_range": (0, 4095)}
    batch, used = read_as({}, RECORDS, [OPEN], **options)
    again, found = read_as(as_json(used.image.written({})), RECORDS, [OPEN])
    np.testing.assert_array_equal(again["x"], batch["x"])
    assert found.image.image_range == (0, 4095)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "family"), [("vit", "ViT"), ("resnet", "ConvNext")])
def test_an_old_config_has_its_class_from_the_model_or_its_old_name(model_type, family):
    config = {"size": 16, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    for more, model in (
        ({}, {"model_type": model_type}),
        ({"feature_extractor_type": f"{family}FeatureExtractor"}, None),
    ):
        pixels = read_as(config | more, RECORDS, [OPEN], model)[0]["x"]
        assert_served(pixels, config | {"image_processor_type": f"{family}ImageProcessor"})


def test_timm_resizes_by_crop_pct_and_rounds_the_corner():
    cfg = {"input_size": [3, 16, 16], "crop_pct": 0.8, "interpolation": "bicubic"}
    model = {"pretrained_cfg": cfg | {"mean": [0, 0, 0], "std": [1, 1, 1]}}
    batch, used = read_as({}, RECORDS[:1], [OPEN], model)
    expected = np.asarray(IMAGES[0].resize((31, 20), Image.Resampling.BICUBIC))[2:18, 8:24]
    np.testing.assert_allclose(batch["x"][0], expected.transpose(2, 0, 1) / 255, atol=1e-6)
    assert used.image.written({}, model) == {}


@pytest.mark.slow
@pytest.mark.parametrize("reduces", [False, True])
def test_masks_are_segformers(reduces):
    config = drawn("Segformer", 1) | {"do_reduce_labels": reduces}
    masks = [noise(*shape, top=4 + reduces) for shape in SHAPES]
    records = [{"image": x, "annotation": y} for x, y in zip(IMAGES, masks, strict=True)]
    batch, used = read_as(config, records, [OPEN, MASK])
    written = as_json(used.image.written(config))
    for served in config, written:
        expected = processor(served)(IMAGES, masks, return_tensors="np")
        np.testing.assert_array_equal(batch["target"], expected["labels"])
        assert_served(batch["x"], served)
    np.testing.assert_array_equal(
        read_as(written, records, [OPEN, MASK])[0]["target"], batch["target"]
    )


def test_a_fixed_input_sets_the_size_and_an_open_one_is_remembered():
    fixed = Field("x", np.float32, ("batch", 3, 5, 6))
    assert read_as(VIT, RECORDS, [fixed])[1].image.written(VIT)["size"] == {"height": 5, "width": 6}
    assert read_as({}, RECORDS, [OPEN], image_mean="imagenet")[1].image.size == (224, 224)


def test_images_that_are_not_resized_must_be_of_one_size():
    config = VIT | {"do_resize": False}
    assert read_as(config, RECORDS[:1], [OPEN])[0]["x"].shape == (1, 3, *SHAPES[0])
    with pytest.raises(OrtgradError, match=r"61×40.*image_size"):
        read_as(config, RECORDS, [OPEN])
    assert read_as(config, RECORDS, [OPEN], image_size=4)[0]["x"].shape == (3, 3, 4, 4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "DetrImageProcessor"),
        ({"image_processor_type": None}, "image_processor_type"),
        ({"do_pad": True}, "do_pad"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"size": 10**6}, "image_size"),
        ({"image_std": 0}, "image_std"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused_unless_replaced(change, reason):
    with pytest.raises(OrtgradError, match=f"cannot be followed.*{reason}"):
        read_as(VIT | change, RECORDS, [OPEN])
    _, used = read_as(VIT | change, RECORDS, [OPEN], image_size=4, image_mean="imagenet")
    assert ImageSettings.of(used.image.written(VIT | change)).size == (4, 4)


@pytest.mark.parametrize("family", ["ViT", "ConvNext", "EfficientNet", "Bit"])
def test_no_damaged_config_gives_a_traceback(family):
    config = drawn(family, 0)
    for key in {*config, "crop_pct", "image_mean", "resample", "rescale_factor", "ortgrad"}:
        for value in "x", -1, 0, 2.5, True, [], [1], [[1]], {}, {"crop": []}, float("nan"), 10**400:
            try:
                batch, _ = read_as(config | {key: value}, RECORDS[:1], [OPEN])
            except OrtgradError:
                continue
            assert np.isfinite(batch["x"]).all()
