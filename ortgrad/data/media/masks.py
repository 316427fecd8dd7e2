"""Turning masks, which are images with a class in each pixel, into a loss's target."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.media.crops import Crop
from ortgrad.data.media.pixels import opened
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import ignored_label
from ortgrad.data.sources.folders import refuse_mixed_rows, report_unread
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_ENDING = re.compile(r"[ _.-](mask|labels?|gt|seg|segmentation)$", re.IGNORECASE)
_COLOUR = 1 << 24  # added to 0xrrggbb, so that no grey level is taken for one
_GREY = 0x010101
_WHITE = 255
_ON_ITS_SIDE = (5, 6, 7, 8)  # of EXIF's orientations


def paired(
    image_folder: Path, mask_folder: Path, images: Sequence[Path], masks: Sequence[Path]
) -> list[Path]:
    """Each image's mask: "a.png" or "a_mask.png" for "a.jpg"."""
    refuse_mixed_rows(image_folder, {path.parent for path in images})
    named: defaultdict[Path, list[Path]] = defaultdict(list)
    for mask in masks:
        name = mask.relative_to(mask_folder)
        for stem in {name.stem, _ENDING.sub("", name.stem)}:
            named[name.parent / stem].append(mask)
    chosen = []
    for image in images:
        found = named[image.relative_to(image_folder).with_suffix("")]
        if len(found) != 1:
            raise OrtgradError(
                f"{quoted(image)} has {len(found) or 'no'} masks in {quoted(mask_folder)}. Give it "
                f"one, such as {quoted(image.stem + '.png')}, or remove it."
            )
        chosen += found
    report_unread(mask_folder, masks, chosen, "the mask of any image")
    _check_alignment(images, chosen)
    return chosen


def _check_alignment(images: Sequence[Path], masks: Sequence[Path]) -> None:
    turned = None
    for image, mask in zip(images, masks, strict=True):
        (size, orientation), (mask_size, mask_orientation) = _upright(image), _upright(mask)
        if size != mask_size:
            raise OrtgradError(
                f"{quoted(image)} is {size[0]}×{size[1]} when upright, but its mask {quoted(mask)} "
                f"is {mask_size[0]}×{mask_size[1]}. Give both the same size."
            )
        turned = turned or (orientation != mask_orientation and image)
    if turned:
        logger.warning(
            "EXIF data turns %s, but not its mask. Masks must show their images upright.",
            quoted(turned),
        )


def _upright(path: Path) -> tuple[tuple[int, ...], int]:
    with opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation) or 1
        return image.size[:: -1 if orientation in _ON_ITS_SIDE else 1], orientation


class Masks:
    """Reads all of them once, so that no stray value turns up in the middle of training.

    Attributes:
        options: With `mask_values` as found.
    """

    def __init__(self, target: Field, paths: Sequence[Path], options: DataOptions) -> None:
        self._target, self._paths = target, paths
        self._ignored = _code(options.mask_ignore)
        given = list(map(_code, options.mask_values or ()))
        self._in_colour = max([*given, self._ignored]) >= _COLOUR
        self._axis, capacity = _class_axis(target)
        self._found = [set(np.unique(self._codes(path)).tolist()) for path in paths]
        self._values = values = given or self._usual_values(set().union(*self._found), capacity)
        self._check(capacity, options.classes)
        self.options = replace(options, mask_values=list(map(_name, values)))

    def batch(
        self, indices: Array, crops: Sequence[Crop], image_size: tuple[int, int]
    ) -> dict[str, Array]:
        """In the size of the model's output where that is fixed, and otherwise of its input."""
        target, axis = self._target, self._axis
        rows, columns = (target.size(a) for a in range(1, 4 if axis else 3) if a != axis)
        size = columns or image_size[0], rows or image_size[1]
        codes = np.empty((len(indices), *size[::-1]), np.int32)
        for row, (index, crop) in enumerate(zip(indices, crops, strict=True)):
            whole = Image.fromarray(self._codes(self._paths[index]))
            codes[row] = crop.of(whole, size, Image.Resampling.NEAREST)
        classes = self._classes(codes)
        if axis:
            count = target.size(axis) or len(self._values)
            channels = np.arange(count) if count > 1 else [1]
            classes = np.moveaxis(classes[..., None] == channels, -1, axis)
        return {target.name: np.ascontiguousarray(classes, target.dtype)}

    def largest_classes(self) -> Rows:
        """Enough to count the classes, while there is no model to give the masks a size."""
        largest = np.array([self._classes(np.array([*found])).max() for found in self._found])
        name, indices = self._target.name, np.arange(len(largest))
        return Rows(lambda chosen: {name: largest[chosen]}, indices, self.options)

    def _classes(self, codes: Array) -> Array:
        order = np.argsort(values := np.array(self._values))
        numbers = order[np.searchsorted(values, codes, sorter=order).clip(max=len(values) - 1)]
        return np.where(values[numbers] == codes, numbers, ignored_label(self._target))

    def _codes(self, path: Path) -> Array:
        """Each pixel's grey level, place in the palette, or colour."""
        with opened(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "1":
                return np.asarray(image.convert("L"), np.int32)
            if len(image.getbands()) > 1 or (image.mode == "P" and self._in_colour):
                *colour, alpha = np.asarray(image.convert("RGBA"), np.int32).transpose(2, 0, 1)
                rgb = colour[0] << 16 | colour[1] << 8 | colour[2]
                return _of_colour(rgb) if np.ptp(rgb) or not np.ptp(alpha) else np.array(alpha)
            levels = np.asarray(image)
        if levels.dtype.kind == "f" and (levels != np.round(levels)).any():
            raise OrtgradError(f"{quoted(path)} holds fractions. Give each pixel a class's number.")
        return np.array(levels, np.int32)

    def _usual_values(self, found: set[int], capacity: int | None) -> list[int]:
        if found == {0, _WHITE} and capacity in (None, 2):
            return [0, _WHITE]
        if max(found) < _COLOUR:
            numbers = found - {self._ignored} | {0}
            if not capacity and 2 * len(numbers) <= max(numbers):  # grey levels, or a JPEG's noise
                raise OrtgradError(
                    f"The masks hold {listing(list(map(str, sorted(found))))}, which are not "
                    "class numbers from 0. Give each class's value in mask_values."
                )
            return list(range(capacity or max(numbers) + 1))
        values = sorted(found if self._ignored == _WHITE else found - {self._ignored})
        logger.warning(
            "The classes are the masks' colours, in the order %s. Give mask_values for another.",
            listing(list(map(_name, values))),
        )
        return values

    def _check(self, capacity: int | None, classes: Sequence[str] | None) -> None:
        values, names = self._values, listing(list(map(_name, self._values)))
        if capacity and max(len(values), len(classes or ())) > capacity:
            raise OrtgradError(
                f"The masks have the classes {listing(classes) if classes else names}, but the "
                f"model and its loss have room for {capacity}. Save masks as PNG and without "
                "smoothing, or give the model more outputs."
            )
        can_ignore = self._target.is_integer
        known = {*values, self._ignored} if can_ignore else {*values}
        for path, found in zip(self._paths, self._found, strict=True):
            if stray := sorted(found - known):
                remedy = "Save masks as PNG without smoothing, or list the values in mask_values"
                if stray == [self._ignored]:
                    remedy = "To leave pixels out, use a loss with a score for each class"
                raise OrtgradError(
                    f"{quoted(path)} holds {listing(list(map(_name, stray)))}, but the classes "
                    f"have the values {names}. {remedy}."
                )
        if self._ignored not in values and any(self._ignored in found for found in self._found):
            logger.info("Pixels of the value %s do not count.", _name(self._ignored))


def _class_axis(target: Field) -> tuple[int | None, int | None]:
    """The axis along which a target has a channel for each class, and how many classes it takes."""
    rank = len(target.shape or (0, 0, 0))
    if rank == 3:
        return None, (len(target.valid or ()) or None) if target.is_integer else 2
    if rank != 4 or target.is_integer:
        raise OrtgradError(
            f"The loss takes a target of the shape {quoted(target.shape)}, which a mask does not "
            "fill. Give the data as arrays, or as a map-style dataset."
        )
    axis = min((1, 3), key=lambda axis: target.size(axis) or np.inf)
    count = target.size(axis)
    return axis, count and max(count, 2)


def _of_colour(rgb: Array) -> Array:
    return np.where(rgb % _GREY == 0, rgb // _GREY, rgb + _COLOUR)


def _code(value: int | str) -> int:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text := str(value)):
        return int(_of_colour(np.array(int(text[1:], 16))))
    if not re.fullmatch(r"-?[0-9]{1,7}", text):
        raise OrtgradError(
            f'{quoted(text)} is no value of a mask. Give a whole number, or a colour as "#ff8000".'
        )
    return int(text)


def _name(code: int) -> str:
    return str(code) if code < _COLOUR else f"#{code - _COLOUR:06x}"
