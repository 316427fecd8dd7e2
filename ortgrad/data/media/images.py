"""A folder of images, with a folder for each class or with masks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.labels import encode_labels, single_target
from ortgrad.data.media.crops import Crop
from ortgrad.data.media.masks import Masks, paired
from ortgrad.data.media.pixels import Pixels, image_suffixes
from ortgrad.data.options import DataOptions
from ortgrad.data.sources.folders import check_classes, files_in, images_and_masks, report_unread
from ortgrad.graph.names import listing
from ortgrad.guard import protect


def read_image_folder(
    folder: Path, files: Sequence[Path], fields: Sequence[Field], options: DataOptions
) -> Rows:
    target, masks = single_target(fields, "An image folder"), None
    inputs = [field for field in fields if not field.target and not field.optional]
    if len(inputs) > 1:
        raise OrtgradError(
            f"An image folder fills one input, but the model has "
            f"{listing([field.name for field in inputs])}. Give arrays, or a loader."
        )
    if pair := _images_and_masks(folder, target, options):
        paths = _images_in(pair[0], files_in(pair[0]))
        labels = from_arrays({}, [], options)
        if target and not target.optional:
            mask_paths = paired(*pair, paths, _images_in(pair[1], files_in(pair[1])))
            masks = Masks(target, mask_paths, options)
            labels = replace(labels, options=masks.options)
    else:
        paths = _images_in(folder, files)
        labels = _labels(folder, paths, target, options)
    if not inputs:
        return masks.largest_classes() if masks else labels
    pixels = Pixels(inputs[0], labels.options)
    options = pixels.survey(paths)

    def cropped(indices: Array, crops: Sequence[Crop]) -> dict[str, Array]:
        images = pixels.batch([paths[i] for i in indices], crops)
        targets = masks.batch(indices, crops, pixels.size) if masks else labels.take(indices)
        return {inputs[0].name: images, **targets}

    centre = Crop.central(options, pixels.size)
    return Rows(
        lambda indices: cropped(indices, [centre] * len(indices)),
        np.arange(len(paths)),
        options,
        take_seeded=lambda indices, seeds: cropped(
            indices, [centre.varied(options, seed) for seed in seeds]
        ),
        crops_and_flips=True,
    )


def _images_in(folder: Path, files: Sequence[Path]) -> list[Path]:
    suffixes = image_suffixes()
    paths = [path for path in files if path.suffix.lower() in suffixes]
    protect(*paths)
    report_unread(folder, files, paths, "in an image format that can be read")
    if not paths:
        raise OrtgradError(
            f"{quoted(folder)} is empty of data. Put .npy or .parquet files in it, or a folder of "
            "images for each class."
        )
    return paths


def _images_and_masks(
    folder: Path, target: Field | None, options: DataOptions
) -> tuple[Path, Path] | None:
    """A loss that takes one label for each image has no use for masks, whatever lies nearby."""
    if target and target.shape is not None and not _has_pixels(target):
        return None
    pair = images_and_masks(folder)
    return None if pair is None or pair[0].name in (options.classes or ()) else pair


def _labels(folder: Path, paths: list[Path], target: Field | None, options: DataOptions) -> Rows:
    unsorted = [path for path in paths if path.parent == folder]
    if target is None or (unsorted and target.optional):
        return from_arrays({}, [], options)
    if _has_pixels(target) and not target.optional:
        raise OrtgradError(
            f"The loss needs a label for each pixel, and {quoted(folder)} has no masks. Put the "
            'images in a folder "images", and their masks beside it in "masks".'
        )
    if unsorted:
        raise OrtgradError(f"{quoted(unsorted[0])} has no class. Move it into its class's folder.")
    names = [path.relative_to(folder).parts[0] for path in paths]
    if options.classes is None:
        check_classes(folder, paths)
    numbered = all(name.isdecimal() for name in names)
    classes = options.classes or sorted(dict.fromkeys(names), key=int if numbered else str)

    def locate(row: int) -> str:
        return quoted(paths[row])

    numbers, _ = encode_labels(names, target, classes, locate)
    return from_arrays({target.name: numbers}, [target], replace(options, classes=classes), locate)


def _has_pixels(target: Field) -> bool:
    return sum(size != 1 for size in (target.shape or ())[1:]) > 1
