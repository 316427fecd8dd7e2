"""Predicted masks as PNG files, named after their images."""

import colorsys
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import require
from ortgrad.files import StrPath, as_path, check_writable, replacing
from ortgrad.guard import refuse_input

_MARK = "Software", "ortgrad"
_GOLDEN_ANGLE = 0.381966  # of a turn, which keeps any number of hues apart


class MaskFolder:
    """Replaces only masks that it has written, since true masks have the same names."""

    def __init__(self, folder: StrPath) -> None:
        require("PIL", "images")
        self._folder, self._numbers = as_path(folder), count()
        check_writable(self._folder / "mask.png")

    def plan(self, images: Iterable[Path]) -> dict[Path, Path]:
        """A file for each image, in the same subfolders. One that is taken is refused."""
        paths = {image: Path(os.path.abspath(image)) for image in images}  # noqa: PTH100
        root = os.path.commonpath([path.parent for path in paths.values()] or [Path()])
        stems = Counter(path.with_suffix("") for path in {*paths.values()})
        plan = {}
        for image, path in paths.items():
            name = path.name if stems[path.with_suffix("")] > 1 else path.stem
            plan[image] = self._free(path.relative_to(root).with_name(f"{name}.png"))
        return plan

    def next_numbered(self) -> Path:
        """For an image that came as an array."""
        return self._free(Path(f"{next(self._numbers)}.png"))

    def _free(self, name: Path) -> Path:
        from PIL import Image

        refuse_input(path := self._folder / name)
        if not os.path.lexists(path):
            return path
        with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
            if _MARK in image.info.items():
                return path
        raise OrtgradError(
            f"A predicted mask would replace {quoted(path)}, which is none. Choose another folder "
            "with save_masks (--save-masks)."
        )


def save_mask(mask: Array, path: Path) -> None:
    """Each pixel holds its class number. A palette gives each class a colour to look at."""
    from PIL import Image, PngImagePlugin

    if mask.ndim != 2:
        raise OrtgradError(
            f"A PNG holds one class for each pixel, and this mask has the shape {[*mask.shape]}. "
            "Leave out save_masks (--save-masks)."
        )
    image, notes = Image.fromarray(mask), PngImagePlugin.PngInfo()
    if mask.itemsize == 1:
        hues = (colorsys.hsv_to_rgb(n * _GOLDEN_ANGLE % 1, 0.8, bool(n)) for n in range(256))
        image.putpalette([round(255 * part) for colour in hues for part in colour])
    notes.add_text(*_MARK)
    with replacing(path) as temporary:
        image.save(temporary, "PNG", pnginfo=notes)
