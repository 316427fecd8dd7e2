"""What a folder of data holds, and whether its subfolders can be classes."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_SYSTEM_NAMES = (".", "__MACOSX", "Thumbs.db", "desktop.ini", "lost+found")
_SPLITS = set(
    "train training val valid validation dev eval evaluation test testing holdout pred".split()
)
_PICTURES = set("image images img imgs jpegimages".split())
_ANNOTATIONS = set(
    "mask masks label labels annotation annotations gt segmentation segmentations trimaps".split()
)


def files_in(folder: Path) -> list[Path]:
    """At any depth and through links, in order, without what the system hides."""
    return sorted(_walk(folder, ()), key=lambda path: path.parts)


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for path in folder.iterdir():
        if not path.name.startswith(_SYSTEM_NAMES):
            yield from _walk(path, (*above, real)) if path.is_dir() else [path]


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


def refuse_mixed_rows(folder: Path, files: Sequence[Path]) -> None:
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
            f"Pair them in a loader. {otherwise}"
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
