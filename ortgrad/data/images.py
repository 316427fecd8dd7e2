"""A folder with one folder of images per class."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.labels import encode_labels, single_target
from ortgrad.data.options import DataOptions
from ortgrad.graph.names import listing

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB"}
_IMAGENET_MEAN = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
_IMAGENET_STD = {1: (0.226,), 3: (0.229, 0.224, 0.225)}
_DEFAULT_SIDE = 224
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_image_folder(folder: Path, fields: Sequence[Field], options: DataOptions) -> Rows:
    paths = _image_paths(folder)
    if not paths:
        raise OrtgradError(
            f"{quoted(folder)} is empty of data. Put .npy files in it, or a folder of images "
            "for each class."
        )
    labels = _labels(folder, paths, single_target(fields, "An image folder"), options)
    inputs = [field for field in fields if not field.target and not field.optional]
    if not inputs:
        return labels
    if len(inputs) > 1:
        raise OrtgradError(
            f"An image folder fills one input, but the model has "
            f"{listing([field.name for field in inputs])}. Give arrays, or a loader."
        )
    pixels = _Pixels(inputs[0], options)
    for path in paths:  # a file that is no image should not wait for its turn in training
        pixels.decode(path, header_only=True)

    def take(indices: Array) -> dict[str, Array]:
        return {inputs[0].name: pixels.batch([paths[i] for i in indices]), **labels.take(indices)}

    return Rows(take, np.arange(len(paths)), labels.options)


def _image_paths(folder: Path) -> list[Path]:
    found = [*folder.iterdir()]
    for child in [path for path in found if path.is_dir()]:  # a class may be a link to a folder
        found += (Path(root, name) for root, _, names in os.walk(child) for name in names)
    images = [
        path
        for path in found
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    return sorted(images, key=lambda path: path.parts)


def _labels(folder: Path, paths: list[Path], target: Field | None, options: DataOptions) -> Rows:
    unsorted = [path for path in paths if path.parent == folder]
    if target is None or (unsorted and target.optional):
        return from_arrays({}, [], options)
    if unsorted:
        raise OrtgradError(f"{quoted(unsorted[0])} has no class. Move it into its class's folder.")
    names = [path.relative_to(folder).parts[0] for path in paths]
    if set(names) <= _SPLITS and any(path.parent.parent != folder for path in paths):
        raise OrtgradError(
            f"{quoted(folder)} holds the splits {listing(sorted(set(names)))}, not classes. "
            "Give one of those folders."
        )
    numbered = all(name.isdecimal() for name in names)
    classes = options.classes or sorted(dict.fromkeys(names), key=int if numbered else str)

    def locate(row: int) -> str:
        return quoted(paths[row])

    numbers, _ = encode_labels(names, target, classes, locate)
    return from_arrays({target.name: numbers}, [target], replace(options, classes=classes), locate)


class _Pixels:
    """Turns image files into the model's input, with channels first or last."""

    def __init__(self, field: Field, options: DataOptions) -> None:
        self._dtype = field.dtype
        self._crop = options.image_crop
        self._channels_last = field.size(3) in _MODES and field.size(1) not in _MODES
        axes = (3, 1, 2) if self._channels_last else (1, 2, 3)
        channels, height, width = map(field.size, axes)
        self._channels = channels or 3

        size = options.image_size or (height or _DEFAULT_SIDE, width or _DEFAULT_SIDE)
        sides = [size] if isinstance(size, int) else list(size)
        if len(sides) > 2 or min(sides) < 1:
            raise OrtgradError(f"image_size is {size}. Give a side, or a height and a width.")
        self._height, self._width = sides[0], sides[-1]
        if self._channels not in _MODES or not field.fits(self._empty_shape(), any_rows=True):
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

    def batch(self, paths: Sequence[Path]) -> Array:
        shape = (len(paths), self._height, self._width, self._channels)
        pixels: Array = np.array([self.decode(path) for path in paths], np.uint8).reshape(shape)
        if self._dtype.kind not in "iu":  # a model that takes integers normalises them itself
            pixels = (pixels / np.float32(255) - self._mean) / self._std
        ordered = pixels if self._channels_last else pixels.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(ordered, self._dtype)

    def decode(self, path: Path, *, header_only: bool = False) -> Array | None:
        try:
            with Image.open(path, formats=_FORMATS) as image:
                return None if header_only else np.asarray(self._fitted(image))
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise OrtgradError(
                f"Cannot read the image {quoted(path)}: {quoted(error)}. Replace or remove it."
            ) from error

    def _fitted(self, image: Image.Image) -> Image.Image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # convert() would clip 16-bit values, not scale them
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        image = image.convert(_MODES[self._channels])
        size = (self._width, self._height)
        if self._crop is None:
            return image.resize(size, Image.Resampling.BILINEAR)
        return ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=(1 - self._crop) / 2)

    def _empty_shape(self) -> tuple[int, ...]:
        sides = (self._height, self._width)
        return (0, *sides, self._channels) if self._channels_last else (0, self._channels, *sides)
