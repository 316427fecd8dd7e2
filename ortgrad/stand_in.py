"""Changing several files of a folder in what others see as one step.

Linux can exchange two folders atomically. A stand-in of hard links, which shows the result, takes
the folder's place while the folder is changed, and then gives it back. So a kill leaves a whole
folder at the path, and a shell or a container that is in the folder sees the new files.
"""

import ctypes
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortgrad.files import set_permissions
from ortgrad.scratch import NEW, files_in, is_scratch, scratch_in

_MOST_FILES = 10_000  # a folder with more is a workplace, which takes too long to mirror
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def standing_in(scratch: Path, leaving: Collection[Path]) -> Iterator[Path]:
    """Yield where `scratch` is now. It has not moved if nothing can stand in for its folder.

    The stand-in has the new files in `scratch`, and those of the folder that are not `leaving`.
    """
    folder, place = scratch.parent, scratch
    with ExitStack() as stack:
        with suppress(OSError):  # as for a mount point, or a file system without hard links
            if not Path.cwd().is_relative_to(folder):  # a kill would leave the shell hidden
                stand_in = stack.enter_context(scratch_in(folder.parent)) / "stand-in"
                linked: dict[Path, int] = {}
                _mirror(folder, stand_in, {scratch, *(folder / name for name in leaving)}, linked)
                _mirror(scratch / NEW, stand_in, (), linked)
                _exchange(folder, stand_in)
                stack.callback(_give_back, folder, stand_in, linked)
                place = stand_in / scratch.name
        yield place


def _mirror(source: Path, copy: Path, omitted: Collection[Path], linked: dict[Path, int]) -> None:
    """`linked` gets the inode of each link."""
    if is_scratch(source.name) or len(linked) > _MOST_FILES:
        raise OSError("the folder is in use for other work")
    if source.is_dir() and not source.is_symlink():
        if not copy.exists():
            copy.mkdir()
            set_permissions(copy, source.stat())
        for entry in source.iterdir():
            if entry not in omitted:
                _mirror(entry, copy / entry.name, omitted, linked)
    else:
        os.link(source, copy, follow_symlinks=False)
        linked[copy] = copy.lstat().st_ino


def _give_back(folder: Path, stand_in: Path, linked: Mapping[Path, int]) -> None:
    """What others have written into the stand-in meanwhile goes along."""
    _exchange(folder, stand_in)
    for name in list(files_in(stand_in)):
        if (stand_in / name).lstat().st_ino != linked.get(stand_in / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stand_in / name).replace(folder / name)


def _exchange(one: Path, other: Path) -> None:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if not rename or rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        raise OSError("the system cannot exchange folders")
