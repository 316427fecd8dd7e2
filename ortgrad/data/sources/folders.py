"""What a folder of data holds: splits, classes, or images and their masks."""

import logging
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import reading
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_SYSTEM_NAMES = (".", "__MACOSX", "Thumbs.db", "desktop.ini", "lost+found")
_TRAINING = {"train", "training"}
_VALIDATION = set("val valid validation dev eval evaluation holdout".split())
_SPLITS = _TRAINING | _VALIDATION | {"test", "testing", "pred"}
_DATA_FILES = tuple(".npz .csv .tsv .parquet .jsonl .ndjson .json".split())
_PICTURES = set("image images img imgs jpegimages".split())
_ANNOTATIONS = set(
    "mask masks label labels annotation annotations gt segmentation segmentations trimaps".split()
)


def files_in(folder: Path) -> list[Path]:
    """At any depth and through links, in order, without what the system hides."""
    return sorted(_walk(folder, ()), key=lambda path: path.parts)


def without_markers(folder: Path, files: Sequence[Path]) -> list[Path]:
    """Writers of shards keep their markers and unfinished files under names such as _SUCCESS."""
    return [f for f in files if not any(part[0] == "_" for part in f.relative_to(folder).parts)]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for path in _entries(folder):
        yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(_SYSTEM_NAMES))


def images_and_masks(folder: Path) -> tuple[Path, Path] | None:
    """Its "images" and "masks". Or else it is "images/train", and they are "masks/train"."""
    if pair := _side_by_side(folder):
        return pair
    above = folder.absolute().parent
    if above.name.casefold() in _PICTURES and (pair := _side_by_side(above.parent)):
        return (folder, masks) if (masks := pair[1] / folder.name).is_dir() else None
    return None


def _side_by_side(folder: Path) -> tuple[Path, Path] | None:
    inner = [path for path in _entries(folder) if path.is_dir()]
    pictures = [path for path in inner if path.name.casefold() in _PICTURES]
    annotations = [path for path in inner if _words(path.name) & _ANNOTATIONS]
    if len(annotations) > 1:  # the others may hold boxes
        annotations = [path for path in annotations if _words(path.name) & {"mask", "masks"}]
    return (pictures[0], annotations[0]) if len(pictures) == len(annotations) == 1 else None


class Splits(NamedTuple):
    train: Path
    validation: Path | None
    others: list[Path]


def find_splits(source: object, classes: Sequence[str] | None, *, labelled: bool) -> Splits | None:
    """Those of a folder that has one file or folder for each. A test split is never validation."""
    if not isinstance(source, str | os.PathLike):
        return None
    with reading(source):
        if not (folder := Path(source)).is_dir():
            return None
        pair = _side_by_side(folder)
        entries = _entries(pair[0] if pair else folder)
        parts = [path for path in entries if path.suffix.lower() in _DATA_FILES and path.is_file()]
        if not any(splits_in(path.stem) & _TRAINING for path in parts) or _is_of_images(folder):
            parts = [path for path in entries if path.is_dir()]
            if not all(splits_in(path.name) and path.name not in (classes or ()) for path in parts):
                return None
            if labelled and not pair and not any(map(_has_labels, parts)):
                return None
    train, validation = (
        [path for path in parts if (words := splits_in(path.name)) and words <= kind]
        for kind in (_TRAINING, _VALIDATION)
    )
    if len(train) != 1 or sum(bool(splits_in(path.name)) for path in parts) < 2:
        return None
    held_out = validation[0] if len(validation) == 1 else None
    return Splits(train[0], held_out, [path for path in parts if path not in (*train, held_out)])


def _is_of_images(folder: Path) -> bool:
    """Then a "train.csv" in it only lists them."""
    kinds = [mimetypes.guess_type(path.name)[0] or "" for path in files_in(folder)]
    return 2 * sum(kind.startswith("image/") for kind in kinds) > len(kinds)


def _has_labels(folder: Path) -> bool:
    """Otherwise it holds only images, and its own name is their class."""
    kinds = (*_DATA_FILES, ".npy")
    return any(path.is_dir() or path.suffix.lower() in kinds for path in _entries(folder))


def report_unread(folder: Path, files: Collection[Path], read: Collection[Path], kind: str) -> None:
    if unread := sorted(set(files).difference(read)):
        logger.warning(
            "Leaving out %d of the %d files in %s, which are not %s: %s.",
            len(unread),
            len(files),
            quoted(folder),
            kind,
            listing([str(path.relative_to(folder)) for path in unread]),
        )


def splits_in(name: str) -> set[str]:
    """The words in a name that speak of a split, as in "seg_train" or "TestSet"."""
    return _words(name) & _SPLITS


def refuse_mixed_rows(folder: Path, files: Collection[Path]) -> None:
    if (folder / "_delta_log").exists():
        raise OrtgradError(
            f"{quoted(folder)} is a Delta table, whose files also hold the rows that were changed "
            "or deleted. Export its current version as Parquet."
        )
    names = [path.relative_to(folder).as_posix() for path in files]
    if len(splits := {frozenset(splits_in(name)) for name in names} - {frozenset()}) > 1:
        raise OrtgradError(
            f"{quoted(folder)} holds the splits {listing(sorted(set[str]().union(*splits)))}, "
            "which would be mixed. Give one split's file or folder."
        )


def check_classes(folder: Path, paths: Sequence[Path]) -> None:
    """Refuse subfolders that are plainly no classes, and warn of those that may not be."""
    inner: defaultdict[str, set[str]] = defaultdict(set)
    for path in paths:
        top, *below, _ = path.relative_to(folder).parts
        inner[top].update(below[:1])
    names, is_nested = sorted(inner), any(inner.values())
    splits = [name for name in names if splits_in(name)]
    otherwise = "If they are the classes, name them with the classes option."
    are_only_splits = len(splits_in(" ".join(names))) > 1 or set(names) <= _SPLITS
    if is_nested and splits == names and are_only_splits:
        raise OrtgradError(
            f"{quoted(folder)} holds the splits {listing(names)}, not classes. "
            f"Give one of those folders. {otherwise}"
        )
    pictures = [name for name in names if name.casefold() in _PICTURES]
    annotations = [name for name in names if _words(name) & _ANNOTATIONS]
    if pictures and annotations and {*pictures, *annotations} == {*names}:
        raise OrtgradError(
            f"{quoted(folder)} holds {listing(names)}: images and their annotations, not classes. "
            f"Masks need a model and a loss with a score for each pixel. {otherwise}"
        )
    layouts = [frozenset(below) for below in inner.values() if len(below) > 1]
    if len(names) == 1 or len(splits) > 1 or pictures or len(set(layouts)) < len(layouts):
        logger.warning(
            "The folders in %s are taken as the classes: %s. If the classes lie deeper, give the "
            "folder that holds them. %s",
            quoted(folder),
            listing(names),
            otherwise,
        )


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
