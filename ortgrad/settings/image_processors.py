"""What the image processors of Transformers and timm do, as fields of `ImageSettings`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradient_builders.errors import OrtgradError, quoted

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILTERS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"  # in Pillow's numbering

# What each processor does where its config is silent. A list is a height and a width.
_SWITCHES = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BY_EDGE = {"default_to_square": False}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "DeiT": {"size": 256, "resample": 3, **_HALVES, **_CROPPED},
    "Beit": {"size": 224, "resample": 3, "crop_size": 224, **_HALVES},
    "Siglip": {"size": [224, 224], "resample": 3, **_HALVES, **_BY_EDGE},
    "Segformer": {"size": 512, "resample": 2, **_IMAGENET},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256, **_HALVES, **_BY_EDGE},
    "EfficientNet": {"size": 346, "resample": 3, "crop_size": 289, "include_top": True, **_HALVES},
    "MobileViT": {"size": 224, "resample": 3, **_BY_EDGE, **_CROPPED, "crop_size": 256},
    "Bit": {"size": 224, "resample": 3, **_OPENAI, **_BY_EDGE, **_CROPPED},
    "MobileNetV1": {"size": 256, "resample": 2, **_HALVES, **_BY_EDGE, **_CROPPED},
}
_PROCESSORS |= {"CLIP": _PROCESSORS["Bit"], "MobileNetV2": _PROCESSORS["MobileNetV1"]}
_BY_MODEL_TYPE = {name.lower(): name for name in _PROCESSORS} | {
    **dict.fromkeys(["swin", "swinv2", "vit_mae", "vit_msn"], "ViT"),
    **dict.fromkeys(["resnet", "regnet", "cvt", "convnextv2"], "ConvNext"),
    "dinov2": "Bit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
}


def as_list(value: Any) -> list[Any]:
    """One value or several, as a list of Python's own values."""
    values = value if hasattr(value, "__len__") and not isinstance(value, str) else [value]
    return [x.item() if hasattr(x, "item") else x for x in values]


def _sides_of(size: Any, *, square: bool) -> Sequence[int]:
    if not isinstance(size, Mapping):
        return size if isinstance(size, list) else [size] * (1 + square)
    match sorted(key for key in size if size[key] is not None):
        case ["height", "width"] | ["shortest_edge"] as keys:
            return [size[key] for key in keys]
    raise OrtgradError(f"its size is {quoted(size)}")


def processor_name(config: Mapping[str, Any], model: Mapping[str, Any]) -> str | None:
    """The name of the config's class, unless that is not for images."""
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
    if name in _PROCESSORS:
        return name
    if not config.keys() & {"image_processor_type", "size", "image_mean", "do_resize"}:
        return None
    if kind:
        raise OrtgradError(f"it is a {quoted(kind)}")
    if model.get("model_type") in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model["model_type"]]
    crops = config.keys() & {"crop_pct", "crop_size", "do_center_crop"}
    if "model_type" in model or crops or not config.keys() >= {"size", "image_mean", "image_std"}:
        raise OrtgradError("its config has no image_processor_type")
    return "ViT"


def of_transformers(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    said: dict[str, Any] = _SWITCHES | _PROCESSORS[name]
    said |= {key: x for key, x in config.items() if x is not None}
    for key in "do_pad", "use_square_size":
        if said.get(key):
            raise OrtgradError(f"it has {key}")
    resized: Sequence[int] = ()
    if said["do_resize"]:
        resized = _sides_of(said["size"], square=said.get("default_to_square", True))
    size = resized if len(resized) == 2 else None
    if name == "ConvNext" and resized:
        [edge] = resized
        size = edge, edge
        resized = size if edge >= 384 else [int(edge / said["crop_pct"])]
    if said.get("do_center_crop") and name != "Segformer":
        cropped = _sides_of(said["crop_size"], square=True)
        if name == "ConvNext" and size and tuple(cropped) != size:
            raise OrtgradError("it crops twice")
        size = cropped

    mean, std = [0.0], [1.0]
    if said["do_normalize"] and name != "MobileViT":
        mean, std = as_list(said["image_mean"]), as_list(said["image_std"])
    if name == "EfficientNet":
        mean = [x + bool(said.get("rescale_offset") and said["do_rescale"]) for x in mean]
        if said["include_top"]:  # which divides by the deviation once more
            std = [x ** (1 + bool(said["do_normalize"])) for x in as_list(said["image_std"])]
    scale = 255 * (said["rescale_factor"] if said["do_rescale"] else 1)
    return {
        "size": size,
        "resized": resized,
        "resample": said["resample"],
        "mean": [x / scale for x in mean],
        "std": [x / scale for x in std],
        "bgr": name == "MobileViT" and bool(said.get("do_flip_channel_order", True)),
        "reduce_labels": bool(said.get("do_reduce_labels")),
    }


def of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    _, *size = config["input_size"]
    resized = [math.floor(side / config.get("crop_pct", 0.875)) for side in size]
    mode = config.get("crop_mode", "center")
    if mode != "squash" and (mode != "center" or size[0] != size[1]):
        raise OrtgradError(f"its crop_mode is {quoted(mode)} for the size {quoted(size)}")
    return {
        "size": size,
        "resized": resized if mode == "squash" else resized[:1],
        "rounds_centre": True,
        "resample": FILTERS.index(config.get("interpolation", "bicubic")),
        "mean": config["mean"],
        "std": config["std"],
    }
