"""Images and their masks: the records of a folder of them, and the part that reads any records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate
from ortgrad.data.media.crops import Crop
from ortgrad.data.media.masks import Masks, paired
from ortgrad.data.media.pixels import FORMATS, Pixels, opened
from ortgrad.data.media.stored import Stored, stored_in
from ortgrad.data.part import Part, Request
from ortgrad.data.sources.folders import check_classes, files_in, images_and_masks, report_unread
from ortgrad.data.sources.records import Records
from ortgrad.graph.names import listing

_MASK_KEYS = "mask segmentation_mask segmentation_map annotation label labels target".split()

Pair = tuple[Stored, Stored | None]
"""An image and its mask."""


class Images(Part):
    """Fills the one image input, and a target that has a class for each pixel."""

    options = (
        *("columns", "target", "classes", "preprocessor", "random_flip", "random_crop"),
        *("image_size", "image_crop", "image_mean", "image_std", "image_range"),
        *("mask_values", "mask_ignore"),
    )
    is_cheap = False
    is_random = True

    def __init__(self, records: Records, key: str, request: Request) -> None:
        self.keys, self._options = [key], request.options
        target = request.target
        inputs = [field for field in request.fields if not field.target and not field.optional]
        if len(inputs) > 1:
            raise OrtgradError(
                f"Images fill one input, but the model has "
                f"{listing([field.name for field in inputs])}. Give arrays, or a loader."
            )
        self._masks = self._pixels = None
        whole = bool(target and has_pixels(target))
        if target and (whole or not inputs):
            mask_key = records.key(request.options.targets or _MASK_KEYS)
            if mask_key and not target.optional:
                self.keys, self._masks = [key, mask_key], Masks(target, request)
            elif not target.optional:
                raise OrtgradError(
                    f"The loss needs a label for each pixel, and {records.locate(0)} has no mask. "
                    'Put it under "mask", or name its key with the target option.'
                )
        if inputs:
            self._input, self._pixels = inputs[0], Pixels(inputs[0], request, whole=whole)

    def parse(self, records: Records) -> list[Pair]:
        images = stored_in(records, self.keys[0], "columns")
        masks = stored_in(records, self.keys[1], "target") if self._masks else [None] * len(images)
        return list(zip(images, masks, strict=True))

    def name(self, value: Pair) -> str | None:
        return value[0].name

    def survey(self, values: Sequence[Pair], locate: Locate) -> None:
        for stored, mask in values:
            with opened(stored) as image:
                if self._masks and mask:
                    self._masks.survey(mask, image, stored.place)
                if self._pixels:
                    self._pixels.survey(image, stored.place)

    def settle(self) -> dict[str, Any]:
        found = self._pixels.settle() if self._pixels else {}
        return found | ({"mask_values": self._masks.settle()} if self._masks else {})

    def collate(self, values: Sequence[Pair], seeds: Array | None) -> dict[str, Array]:
        masks = [mask for _, mask in values if mask]
        if not (pixels := self._pixels):
            return self._masks.largest_classes(masks) if self._masks else {}
        chosen: Any = [None] * len(values) if seeds is None else seeds
        crops = [Crop(pixels.settings, self._options, seed) for seed in chosen]
        batch = {self._input.name: pixels.batch([image for image, _ in values], crops)}
        return batch | (self._masks.batch(masks, crops, pixels.size) if self._masks else {})


def has_pixels(target: Field) -> bool:
    return sum(size != 1 for size in (target.shape or ())[1:]) > 1


def image_records(folder: Path, files: Sequence[Path], request: Request) -> list[dict[str, Any]]:
    """Each "image", with its "mask" or with its class folder's name as its "label"."""
    target, classes = request.target, request.options.classes
    is_needed = target is not None and not target.optional
    # A loss that takes one label for each image has no use for masks, whatever lies nearby.
    takes_masks = not (target and target.shape) or has_pixels(target)
    pair = images_and_masks(folder) if takes_masks else None
    if pair and pair[0].name not in (classes or ()):
        paths = _images_in(pair[0], files_in(pair[0]))
        if not is_needed:
            return [{"image": path} for path in paths]
        masks = paired(*pair, paths, _images_in(pair[1], files_in(pair[1])))
        return [{"image": path, "mask": mask} for path, mask in zip(paths, masks, strict=True)]

    paths = _images_in(folder, files)
    unsorted = [path for path in paths if path.parent == folder]
    if target is None or (not is_needed and (unsorted or has_pixels(target))):
        return [{"image": path} for path in paths]
    if has_pixels(target):
        raise OrtgradError(
            f"The loss needs a label for each pixel, and {quoted(folder)} has no masks. Put the "
            'images in a folder "images", and their masks beside it in "masks".'
        )
    if unsorted:
        raise OrtgradError(f"{quoted(unsorted[0])} has no class. Move it into its class's folder.")
    if classes is None:
        check_classes(folder, paths)
    return [{"image": path, "label": path.relative_to(folder).parts[0]} for path in paths]


def _images_in(folder: Path, files: Sequence[Path]) -> list[Path]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
    paths = [path for path in files if path.suffix.lower() in suffixes]
    report_unread(folder, files, paths, "in an image format that can be read")
    if not paths:
        raise OrtgradError(
            f"{quoted(folder)} is empty of data. Put .npy or .parquet files in it, or a folder of "
            "images for each class."
        )
    return paths
