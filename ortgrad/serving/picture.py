"""Drawing a confusion matrix."""

import warnings
from collections.abc import Sequence
from heapq import nlargest

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import require
from ortgrad.files import StrPath, as_path, replacing

_MOST_NUMBERED = 20  # classes, for a count in each cell
_MOST_NAMED = 60  # on an axis
_MOST_LISTED = 30
_LONGEST_NAME = 28
_DPI = 120


def picture_format(path: StrPath) -> str:
    """Refuse, before any work is done, a picture that could not be drawn."""
    suffix = as_path(path).suffix.lower().lstrip(".")
    if suffix not in ("png", "svg", "pdf"):
        raise OrtgradError(f"Cannot draw {quoted(path)}. End its name in .png, .svg or .pdf.")
    require("matplotlib", "plot")
    return suffix


def draw_confusion(matrix: Array, classes: Sequence[str], path: StrPath) -> None:
    """Colours are shares of a row, so that a rare class shows as clearly as a common one."""
    from matplotlib import colors, rc_context
    from matplotlib.figure import Figure

    if not (count := len(classes)):
        raise OrtgradError("There is nothing to draw: the loss ignores every label in the data.")
    suffix, shares = picture_format(path), matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    ticks = range(0, count, -(-count // _MOST_NAMED))
    names = list(map(_shortened, classes))
    fonts, missing = _fonts_for("".join(names))
    if suffix != "svg":  # which holds the text itself, for the viewer's fonts
        names = [f"#{t}" if missing & {*x} else x for t, x in enumerate(names)]
    side = float(np.clip(0.55 * count, 3, 10))
    style = {"font.family": fonts, "text.parse_math": False, "text.usetex": False}
    with rc_context(style | {"svg.fonttype": "none"}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(side, side))
        axes = figure.add_axes((0, 0, 1, 1), xlabel="predicted", ylabel="true")
        # The root lets a few mistakes be seen beside a full diagonal.
        norm = colors.PowerNorm(0.5, 0, 1)
        image = axes.imshow(shares, cmap="Blues", norm=norm, interpolation="none")
        size = 9 if len(ticks) <= 40 else 7
        shown = names[:: ticks.step]
        is_crowded = max(map(len, shown)) * len(shown) > 9 * side
        axes.set_yticks(ticks, shown, fontsize=size)
        axes.set_xticks(ticks, shown, fontsize=size, rotation=90 * is_crowded)
        if count > _MOST_NUMBERED:
            figure.text(1 + 1.1 / side, 1, _commonest_mistakes(matrix, names), va="top")
        for true, chosen in np.argwhere(matrix) if count <= _MOST_NUMBERED else ():
            colour = "white" if shares[true, chosen] > 0.4 else "black"
            text = _short_count(int(matrix[true, chosen]))
            axes.text(chosen, true, text, ha="center", va="center", color=colour, fontsize=8)
        bar = figure.add_axes((1 + 0.15 / side, 0, 0.15 / side, 1))
        figure.colorbar(image, bar, label="share of the true class")
        dpi = max(_DPI, 2 * count / side if count <= 2000 else 400)  # two pixels for each class
        with replacing(path) as temporary:
            figure.savefig(temporary, format=suffix, dpi=dpi, bbox_inches="tight")


def _commonest_mistakes(matrix: Array, names: Sequence[str]) -> str:
    """In words, where cells are too small to be told apart."""
    cells = [(matrix[a, b], names[a], names[b]) for a, b in np.argwhere(matrix) if a != b]
    most = nlargest(_MOST_LISTED, cells, key=lambda cell: cell[0])
    lines = [f"{_short_count(times)} × {true} → {chosen}" for times, true, chosen in most]
    return "\n".join(["The commonest mistakes (true → predicted)", "", *(lines or ["none"])])


def _shortened(name: str) -> str:
    """By its middle, since long labels often share their start."""
    name, half = "".join(c if c.isprintable() else " " for c in name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _short_count(count: int) -> str:
    if count < 100_000:
        return str(count)
    return f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:,.1f}M"


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The installed fonts that cover a text between them, and the characters that none has."""
    from matplotlib.font_manager import fontManager, get_font

    chosen, missing = ["DejaVu Sans"], {*text}
    for font in sorted(fontManager.ttflist, key=lambda x: (x.name != chosen[0], x.name)):
        is_plain = font.style == "normal" and font.weight in (400, "normal")
        if missing and is_plain and not font.name.startswith("Last Resort"):
            covered = get_font(font.fname).get_charmap()
            if found := {c for c in missing if ord(c) in covered}:
                chosen.append(font.name)
                missing -= found
    return list(dict.fromkeys(chosen)), missing
