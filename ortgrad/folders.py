"""Replacing files that belong together, such as a model's, all or none.

The new files are written into a scratch folder inside their own, which may therefore be a mount
point or the working directory. They take the old ones' place once all of them are on the disk.
"""

import itertools
import logging
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.files import (
    StrPath,
    check_destination,
    link_or_copy,
    real_path,
    refuse_special,
    set_permissions,
    sync_file,
    sync_folder,
    writing,
)
from ortgrad.guard import Kind, refuse_input, reserve
from ortgrad.scratch import NEW, clear_abandoned, files_in, scratch_in, swap_in
from ortgrad.stand_in import standing_in

logger = logging.getLogger("ortgrad")


@dataclass(frozen=True)
class Destination:
    """What a write does to a folder. Names are relative to it, and all other files stay.

    Attributes:
        written: The files that are made or replaced.
        removed: Those that go with the ones replaced, such as their external data.
        set_aside: Those that must go, but may be of value. They move into a subfolder.
        sources: For a file that is made from others, those. It is no more readable than they are.
            The empty name stands for the folder itself, if that has to be made.
    """

    path: Path
    written: Collection[Path]
    removed: Collection[Path] = ()
    set_aside: Collection[Path] = ()
    sources: Mapping[Path, Collection[Path]] = field(default_factory=dict)
    kind: Kind = None

    def check(self) -> None:
        """Refuse, before any work is done, what `replacing` would."""
        for name in self.written:
            check_destination(self.path / name, self.kind)
        for name in self._names - {*self.written}:
            reserve(self.path / name, self.kind)
        self._refuse_obstacles()

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files move into this one if the block succeeds."""
        folder = real_path(self.path)
        recover(folder)
        self._refuse_obstacles()
        sources = self.sources.get(Path(), ())
        with writing(self.path), _made(folder, sources), scratch_in(folder) as scratch:
            (staged := scratch / NEW).mkdir()
            yield staged
            self._finish(staged)
            aside = self._link_set_aside(staged)
            leaving = [name for name in self._names if os.path.lexists(folder / name)]
            with standing_in(scratch, leaving) as place:
                swap_in(place, leaving)
            for parent in {folder.parent, *((folder / name).parent for name in self._names)}:
                sync_folder(parent)
        if self.set_aside:
            logger.warning(
                "%s held files that do not belong with the new ones. They are kept in %s: %s.",
                quoted(self.path),
                quoted(self.path / aside),
                ", ".join(map(quoted, sorted(self.set_aside))),
            )

    @property
    def _names(self) -> set[Path]:
        return {*self.written, *self.removed, *self.set_aside}

    def _refuse_obstacles(self) -> None:
        folder = real_path(self.path)
        for name in self._names:
            refuse_input(self.path / name, self.kind)
            with writing(self.path / name):
                refuse_special(folder / name)
                if real_path(folder / name.parent) != folder / name.parent:
                    raise OSError(f"{quoted(name.parent)} is a link to another folder")

    def _finish(self, staged: Path) -> None:
        for name in list(files_in(staged)):
            new, old = staged / name, self.path / name
            if os.path.lexists(old) and name not in self._names:
                raise unnamed_file(old)
            sync_file(new)
            if old.exists():
                set_permissions(new, old.stat())
            _restrict(new, self.sources.get(name, ()))

    def _link_set_aside(self, staged: Path) -> str:
        """Returns the subfolder's name."""
        names = (f"previous-{n}" if n > 1 else "previous" for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(self.path / name))
        for name in self.set_aside:
            (kept := staged / aside / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(real_path(self.path / name), kept)
        return aside


def recover(folder: StrPath) -> None:
    """Finish or undo a write that a kill has cut short. It comes before any look at the folder."""
    clear_abandoned(folder := real_path(folder))
    clear_abandoned(folder.parent)


def unnamed_file(path: Path) -> OrtgradError:
    return OrtgradError(
        f"This would replace {quoted(path)}, which you did not name, and which ortgrad did not "
        "write for that purpose. Move it away, or choose another output."
    )


@contextmanager
def _made(folder: Path, sources: Collection[Path]) -> Iterator[None]:
    """A folder that is made for a write does not outlast its failure."""
    if is_new := not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _restrict(folder, sources)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def _restrict(path: Path, sources: Collection[Path]) -> None:
    """Take from the group and from others the rights that they lack on any of `sources`."""
    own = path.stat()
    mode = stat.S_IMODE(own.st_mode)
    for source in (source.stat() for source in sources if source.exists()):
        others = source.st_mode & stat.S_IRWXO
        group = source.st_mode & stat.S_IRWXG if source.st_gid == own.st_gid else others << 3
        mode &= ~(stat.S_IRWXG | stat.S_IRWXO) | group | others
    with suppress(OSError):  # not every file system has modes
        path.chmod(mode)
