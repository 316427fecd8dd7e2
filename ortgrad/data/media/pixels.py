"""Turning image files into a model's input."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field
from ortgrad.data.media.crops import Crop
from ortgrad.data.options import DataOptions

# Not all that Pillow reads: for some formats it starts other programs. HEIF needs a plug-in.
_FORMATS = "JPEG MPO PNG BMP DIB GIF WEBP TIFF PPM AVIF HEIF JPEG2000 TGA QOI".split()
_MODES = {1: "L", 3: "RGB"}
_IMAGENET_MEAN = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
_IMAGENET_STD = {1: (0.226,), 3: (0.229, 0.224, 0.225)}
_DEFAULT_SIDE = 224
_SIXTEEN_BITS = (0.0, 65535.0)
_USUAL_WHITES = (1.0, 255.0, 65535.0)
_DIM = 1 / 8  # of the way from black to white


def image_suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(path, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as image:
            yield image
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise OrtgradError(
            f"Cannot read the image {quoted(path)}: {quoted(error)}. Replace or remove it."
        ) from error


class Pixels:
    """Makes batches of images, with channels first or last."""

    def __init__(self, field: Field, options: DataOptions) -> None:
        self._options = options
        self._ranges: dict[str, tuple[float, float]] = {}  # by Pillow's mode
        self._warnings: set[str] = set()
        self._dtype = field.dtype
        self._channels_last = field.size(3) in _MODES and field.size(1) not in _MODES
        axes = (3, 1, 2) if self._channels_last else (1, 2, 3)
        channels, height, width = map(field.size, axes)
        self._channels = channels or 3

        size = options.image_size or (height or _DEFAULT_SIDE, width or _DEFAULT_SIDE)
        sides = [size] if isinstance(size, int) else list(size)
        if len(sides) > 2 or min(sides) < 1:
            raise OrtgradError(f"image_size is {size}. Give a side, or a height and a width.")
        self._height, self._width = sides[0], sides[-1]
        self.size = self._width, self._height  # in Pillow's order
        if self._channels not in _MODES or not field.fits(self._empty_shape()):
            raise OrtgradError(
                f"The input {quoted(field.name)} of shape {quoted(field.shape)} does not take grey "
                f"or RGB images of {self._height}×{self._width}. Change image_size, or give arrays."
            )

        self._mean = np.array(options.image_mean or _IMAGENET_MEAN[self._channels], np.float32)
        self._std = np.array(options.image_std or _IMAGENET_STD[self._channels], np.float32)
        if {self._mean.size, self._std.size} - {1, self._channels} or not self._std.all():
            raise OrtgradError(
                f"image_mean and image_std need one value, or one for each of the model's "
                f"{self._channels} channels, and image_std cannot be 0."
            )

    def survey(self, paths: Sequence[Path]) -> DataOptions:
        """Check every header, and find the range of 32-bit images, whose files do not give it."""
        extremes: dict[str, tuple[float, float]] = {}
        for path in paths:
            with opened(path) as image:
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    self._warn("Of %s and any like it, only the first frame is used.", path)
                is_open_ended = image.mode == "F" or (image.mode, image.format) == ("I", "TIFF")
                if is_open_ended and not self._options.image_range:
                    values = np.asarray(image)
                    values = values[np.isfinite(values)]
                    low, high = extremes.get(image.mode, (0, 0))
                    extremes[image.mode] = values.min(initial=low), values.max(initial=high)
        for mode, (low, high) in extremes.items():
            fitting = (top for top in _USUAL_WHITES if low == 0 and top * _DIM < high <= top)
            self._ranges[mode] = float(low), next(fitting, float(high) if high > low else 1.0)
            logging.getLogger("ortgrad").warning(
                "In %s images, %g is taken as black and %g as white. Give image_range if that is "
                "wrong.",
                "floating-point" if mode == "F" else "32-bit",
                *self._ranges[mode],
            )
        if len(found := set(self._ranges.values())) > 1:  # later data must be scaled alike
            raise OrtgradError(
                "The floating-point and the 32-bit images have different ranges. Convert them to "
                "one kind, and give image_range."
            )
        return replace(self._options, image_range=found.pop()) if found else self._options

    def batch(self, paths: Sequence[Path], crops: Sequence[Crop]) -> Array:
        shape = (len(paths), self._height, self._width, self._channels)
        pixels: Array = np.array(list(map(self._decode, paths, crops)), np.uint8).reshape(shape)
        if self._dtype.kind not in "iu":  # a model that takes integers normalises them itself
            pixels = (pixels / np.float32(255) - self._mean) / self._std
        ordered = pixels if self._channels_last else pixels.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(ordered, self._dtype)

    def _decode(self, path: Path, crop: Crop) -> Array:
        with opened(path) as stored:
            ImageOps.exif_transpose(stored, in_place=True)
            image: Image.Image = stored
            if image.mode.startswith(("I", "F")):  # convert() would clip the values
                image = self._in_eight_bits(image, path)
            elif image.has_transparency_data:
                image = self._on_background(image.convert("RGBA"), path)
            image = image.convert(_MODES[self._channels])
            return crop.of(image, self.size, Image.Resampling.BILINEAR)

    def _in_eight_bits(self, image: Image.Image, path: Path) -> Image.Image:
        black, white = self._options.image_range or self._ranges.get(image.mode, _SIXTEEN_BITS)
        levels = (np.asarray(image, np.float64) - black) / (white - black)
        if not ((levels >= 0) & (levels <= 1)).all():
            self._warn("Values in %s are NaN or outside image_range, and are clipped.", path)
        elif 0 < levels.max() < _DIM and not self._options.image_range:
            self._warn("%s comes out nearly black. Give image_range if it should not.", path)
        return Image.fromarray((np.nan_to_num(levels * 256).clip(0, 255)).astype(np.uint8))

    def _on_background(self, image: Image.Image, path: Path) -> Image.Image:
        """The colour under a transparent pixel is arbitrary, and usually black."""
        if image.getchannel("A").getextrema() == (255, 255):
            return image
        self._warn("Transparent parts of %s and others become white, or black behind white.", path)
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if on_white.convert("L").getextrema() != (255, 255):
            return on_white
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)

    def _warn(self, message: str, path: Path) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger("ortgrad").warning(message, quoted(path))

    def _empty_shape(self) -> tuple[int, ...]:
        sides = (self._height, self._width)
        return (0, *sides, self._channels) if self._channels_last else (0, self._channels, *sides)
