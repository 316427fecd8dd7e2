"""A folder with one folder of images per class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field
from ortgrad.data.folders import check_classes, report_unread
from ortgrad.data.labels import encode_labels, single_target
from ortgrad.data.options import DataOptions
from ortgrad.data.pixels import Pixels, image_suffixes
from ortgrad.graph.names import listing
from ortgrad.guard import protect


def read_image_folder(
    folder: Path, files: Sequence[Path], fields: Sequence[Field], options: DataOptions
) -> Rows:
    suffixes = image_suffixes()
    paths = [path for path in files if path.suffix.lower() in suffixes]
    protect(*paths)
    report_unread(folder, files, paths, "in an image format that can be read")
    if not paths:
        raise OrtgradError(
            f"{quoted(folder)} is empty of data. Put .npy or .parquet files in it, or a folder of "
            "images for each class."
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
    pixels = Pixels(inputs[0], labels.options)
    options = pixels.survey(paths)

    def take(indices: Array) -> dict[str, Array]:
        return {inputs[0].name: pixels.batch([paths[i] for i in indices]), **labels.take(indices)}

    return Rows(take, np.arange(len(paths)), options)


def _labels(folder: Path, paths: list[Path], target: Field | None, options: DataOptions) -> Rows:
    unsorted = [path for path in paths if path.parent == folder]
    if target is None or (unsorted and target.optional):
        return from_arrays({}, [], options)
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
