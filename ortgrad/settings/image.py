"""How a model's image input is prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.image_processors import (
    FILTERS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    as_list,
    of_timm,
    of_transformers,
    processor_name,
)

MOST_PIXELS = 80_000_000
_DEFAULT_SIDE = 224
_IN_GREY: dict[object, list[float]] = {IMAGENET_MEAN: [0.449], IMAGENET_STD: [0.226]}
_OWN_KEY = "ortgrad"  # holds what Transformers has no key for
_OWN_FIELDS = "crop", "rounds_centre", "image_range", "mask_values", "mask_ignore"


@dataclass(frozen=True)
class ImageSettings:
    """An image is resized, cropped at its centre, and normalised. Plain values, fit for JSON."""

    size: Sequence[int] | None = None
    """The height and width that the model gets."""
    resized: Sequence[int] | None = None
    """Before the crop: a height and a width, or the shorter side, or empty for not at all."""
    crop: float | Literal["auto"] | None = "auto"
    """The option `image_crop`. Unless it is "auto", it stands in for `resized`."""
    rounds_centre: bool = False
    """Whether the crop's corner is rounded, as by torchvision, and not floored."""
    resample: int = 2
    """The number of one of Pillow's filters."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    """For RGB pixels between 0 and 1, so a processor's rescaling is folded in."""
    bgr: bool = False
    reduce_labels: bool = False
    """Whether 0 in a mask does not count, and the classes start at 1."""
    image_range: Sequence[float] | None = None
    mask_values: Sequence[str] | None = None
    mask_ignore: str = "255"
    unsupported: str | None = None
    """Why the model's own processor cannot be followed."""

    def __post_init__(self) -> None:
        def keep(name: str, label: str, *counts: int, whole: bool = False) -> Any:
            if (given := getattr(self, name)) is None:
                return ()
            values, kinds = tuple(as_list(given)), (int,) if whole else (int, float)
            if len(values) not in counts or not all(
                type(x) in kinds and abs(x) < 1e30 for x in values
            ):
                raise _wrong(label, given, f"Give {' or '.join(map(str, counts))} numbers")
            object.__setattr__(self, name, values)
            return values

        size = keep("size", "image_size", 2, whole=True)
        for sides in size, keep("resized", "size", 0, 1, 2, whole=True):
            if sides and not (min(sides) > 0 and sides[0] * sides[-1] <= MOST_PIXELS):
                raise _wrong("image_size", sides, f"Give 1 to {MOST_PIXELS:,} pixels")
        keep("mean", "image_mean", 1, 3)
        if 0 in keep("std", "image_std", 1, 3):
            raise _wrong("image_std", self.std, "Give no 0")
        if (ends := keep("image_range", "image_range", 2)) and ends[0] >= ends[1]:
            raise _wrong("image_range", ends, "Give black's value, then white's")
        crop = self.crop
        if crop not in (None, "auto") and not (isinstance(crop, int | float) and 0 < crop <= 1):
            raise _wrong("image_crop", crop, "Give a part above 0, up to 1")
        if not isinstance(self.resample, int) or self.resample not in range(len(FILTERS)):
            raise _wrong("resample", self.resample, "Give the number of one of Pillow's filters")
        if self.mask_values is not None:
            object.__setattr__(self, "mask_values", tuple(map(str, as_list(self.mask_values))))
        object.__setattr__(self, "mask_ignore", str(self.mask_ignore))

    @classmethod
    def of(cls, config: Mapping[str, Any], model: Mapping[str, Any] | None = None) -> Self:
        """From a preprocessor's config, which may be empty or of another kind.

        `model` is the `config.json`. It names the processor of older folders, and holds timm's.
        """
        model = model or {}
        try:
            if name := processor_name(config, model):
                own = config.get(_OWN_KEY, {})
                extras = {field: own[field] for field in _OWN_FIELDS if field in own}
                return cls(**of_transformers(name, config) | extras)
            return cls(**of_timm(model["pretrained_cfg"])) if "pretrained_cfg" in model else cls()
        except OrtgradError as error:
            return cls(unsupported=str(error).partition(". Give")[0])
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            return cls(unsupported=f"its config is damaged ({quoted(error)})")

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """`options` are fields of `DataOptions`. Those at their defaults say nothing."""
        given = {name: x for name, x in options.items() if x is not None}
        new: dict[str, Any] = {n: given[n] for n in ("image_range", "mask_values") if n in given}
        if "mask_ignore" in given:
            new["mask_ignore"] = given["mask_ignore"]
        if options.get("image_crop", "auto") != "auto":
            new["crop"] = options["image_crop"]
        for name, usual in ("mean", IMAGENET_MEAN), ("std", IMAGENET_STD):
            if (values := as_list(given.get(f"image_{name}"))) == ["imagenet"]:
                new |= {"std": IMAGENET_STD, name: usual}
            elif values != [None]:
                new[name] = values
        changed = replace(self, **new)
        changed = changed._at(as_list(given["image_size"])) if "image_size" in given else changed
        if self.resized is not None and self.crop == "auto" and changed._sides() is None:
            # The model's processor cannot cover an oblong crop, but it can stretch to one.
            sides = [int(x / changed._part()) for x in changed.size or ()]
            return replace(changed, crop="auto", resized=sides)
        return changed

    def completed(
        self, channels: int, fixed: Sequence[int | None], *, is_float: bool
    ) -> dict[str, Any]:
        """The options that fit these settings to an input whose height and width may be fixed.

        Any size can be trained at, so an open one has a default. A mean has none.
        """
        found: dict[str, Any] = {}
        if self.size or self.resized is None:
            usual = self.size or (_DEFAULT_SIDE, _DEFAULT_SIDE)
            found["image_size"] = [x or y for x, y in zip(fixed, usual, strict=True)]
        levels = {"image_mean": self.mean, "image_std": self.std} if is_float else {}
        lacking = [name for name, values in levels.items() if not values]
        if self.unsupported and (lacking or (not self.size and None in fixed)):
            raise OrtgradError(
                f"The model's image processor cannot be followed: {self.unsupported}. Give arrays "
                "that it has prepared, or replace it with image_size, image_mean and image_std."
            )
        if lacking:
            raise OrtgradError(
                f"Nothing says how the model's images are normalised. For pixels from 0 to 1, give "
                f"{' and '.join(lacking)}. A model that was trained with ImageNet's takes "
                'image_mean="imagenet" (--image-mean imagenet), and one that normalises its own '
                "input takes a mean of 0 and a std of 1."
            )
        for name, values in levels.items():
            if values and len(values) != channels:
                if channels == 1 and values not in _IN_GREY:
                    raise _wrong(name, values, "Give one value, for the model's one channel")
                found[name] = _IN_GREY[values] if channels == 1 else [*values] * channels
        return found

    def _at(self, sides: Sequence[int]) -> Self:
        """The same preparation for another size: a crop keeps the same part of the image."""
        new = replace(self, size=[*sides, *sides] if len(sides) == 1 else sides)
        if self.resized is None or new.size is None or new.size == self.size:
            return new
        if not (self.size and self.resized):
            return replace(new, resized=new.size)
        (height, width), (old_height, old_width) = new.size, self.size
        if len(self.resized) == 2:
            sides = self.resized[0] * height // old_height, self.resized[1] * width // old_width
            return replace(new, resized=sides)
        if height == width:
            return replace(new, resized=[self.resized[0] * height // min(self.size)])
        return replace(new, resized=new.size)  # no shortest edge suits an oblong crop

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        """The size that an image of this size is resized to, before the crop."""
        sides = self._sides()
        if sides is None:  # the least that covers an oblong crop
            assert self.size
            scale = max(self.size[0] / height, self.size[1] / width) / self._part()
            return round(height * scale), round(width * scale)
        if len(sides) == 1:
            shorter = min(height, width)
            return int(sides[0] * height / shorter), int(sides[0] * width / shorter)
        return (sides[0], sides[1]) if sides else (height, width)

    @property
    def stretches(self) -> bool:
        return len(self._sides() or ()) == 2

    def _part(self) -> float:
        return self.crop if isinstance(self.crop, int | float) else 1.0

    def _sides(self) -> Sequence[int] | None:
        """`resized`, with `crop` put first."""
        if self.size is None or (self.crop == "auto" and self.resized is not None):
            return self.resized
        if self.crop is None:
            return self.size
        return (int(self.size[0] / self._part()),) if self.size[0] == self.size[1] else None

    def _effect(self) -> tuple[object, ...]:
        """All that Transformers can say."""
        sides = self._sides()
        if sides is None and self.size:  # right for images at least as oblong as the crop
            sides = (round(min(self.size) / self._part()),)
        levels = [([*(values or ())] * 3)[:3] for values in (self.mean, self.std)]
        return sides, self.size, self.resample, levels, self.bgr, self.reduce_labels

    def written(
        self, config: Mapping[str, Any], model: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The preprocessor's config, changed where it says something else."""
        before = self.of(config, model)
        if self == before or (self.size is None and self.resized is None):
            return dict(config)
        name = None if before.unsupported else processor_name(config, model or {})
        result = {key: x for key, x in config.items() if key != _OWN_KEY}
        if not name or self._effect() != before._effect():
            result = self._rewritten(result if name else {}, model)
        rest = replace(self, crop=self._part() if self._sides() is None else self.crop or "auto")
        own = {n: x for n in _OWN_FIELDS if (x := getattr(rest, n)) != getattr(ImageSettings, n)}
        return result | ({_OWN_KEY: own} if own else {})

    def _rewritten(
        self, config: Mapping[str, Any], model: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """For the config's own processor if that can do it, and otherwise for a general one."""
        sides: Any = self._effect()[0]
        keys: dict[str, Any] = {"do_resize": bool(sides), "resample": self.resample}
        keys |= {"size": _size_dict(sides)} if sides else {}
        keys["do_center_crop"] = self.size not in (None, sides)
        keys |= {"crop_size": _size_dict(self.size)} if self.size else {}
        has_mean = bool(self.mean and self.std)  # a model that takes integers has none
        levels: dict[str, Any] = {"do_rescale": has_mean, "do_normalize": has_mean}
        if self.mean and self.std:
            levels |= {"rescale_factor": 1 / 255}
            for key, values in ("image_mean", self.mean), ("image_std", self.std):
                levels[key] = list(values) if len(values) > 1 else values[0]
        levels |= {key: False for key in ("include_top", "rescale_offset") if key in config}
        by_edge = {"size": _size_dict(self.size[:1])} if self.size else {}  # for crop_pct
        for changes in levels, keys, keys | levels, by_edge, by_edge | levels:
            candidate = {**config, **changes}
            if config and self.of(candidate, model)._effect() == self._effect():
                return candidate
        name = "MobileNetV2" if self.reduce_labels else "Bit"
        keys |= {"do_reduce_labels": True} if self.reduce_labels else {}
        keys |= {key: config[key] for key in ("processor_class",) if key in config}
        keys["do_convert_rgb"] = len(self.mean or ()) == 3
        return {"image_processor_type": f"{name}ImageProcessor", **keys, **levels}


def _wrong(name: str, value: object, remedy: str) -> OrtgradError:
    return OrtgradError(f"{name} is {quoted(value)}. {remedy}.")


def _size_dict(sides: Sequence[int]) -> dict[str, int]:
    names = ["shortest_edge"] if len(sides) == 1 else ["height", "width"]
    return dict(zip(names, sides, strict=True))
