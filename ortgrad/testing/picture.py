"""A picture of the error along the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gradient_builders.errors import OrtgradError, plain, quoted
from ortgrad.data.reading import require
from ortgrad.files import StrPath, as_path, replacing
from ortgrad.testing.findings import Difference, Parting

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_FLOOR, _CEILING = 1e-9, 10.0  # where an error of zero is drawn, and an infinite one


def draw(
    passes: Mapping[str, Sequence[Difference]], parting: Parting | None, path: StrPath
) -> None:
    if (suffix := as_path(path).suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise OrtgradError(f"Cannot draw {quoted(path)}. End its name in .png, .svg or .pdf.")
    require("matplotlib", "plot")
    from matplotlib.figure import Figure

    passes = {direction: tensors for direction, tensors in passes.items() if tensors}
    figure = Figure(figsize=(9, 3.2 * max(len(passes), 1)), layout="constrained")
    for row, (direction, tensors) in enumerate(passes.items(), 1):
        axes = figure.add_subplot(len(passes), 1, row, yscale="log", ylabel="relative error")
        axes.set_xlabel(f"tensors of the {direction} pass, in its order")
        _draw_pass(axes, tensors)
        if parting and parting.direction == direction:
            title = f"First mismatch: {parting.operator} {parting.node}"
            axes.set_title(plain(title), loc="left", fontsize="medium", parse_math=False)
            for position in [i for i, t in enumerate(tensors) if t.node == parting.node][:1]:
                axes.axvline(position, color="black", linewidth=0.8, linestyle=":")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=suffix, dpi=120)


def _draw_pass(axes: Axes, tensors: Sequence[Difference]) -> None:
    def shown(error: float) -> float:
        return _CEILING if math.isnan(error) else min(max(error, _FLOOR), _CEILING)

    tolerances = [shown(tensor.tolerance) for tensor in tensors]
    axes.fill_between(
        range(len(tensors)), _FLOOR, tolerances, step="mid", color="0.9", label="tolerance"
    )
    for agrees, label, color in ((True, "agrees", "tab:blue"), (False, "differs", "tab:red")):
        chosen = [i for i, tensor in enumerate(tensors) if tensor.agrees == agrees]
        errors = [shown(tensors[i].error) for i in chosen]
        axes.plot(chosen, errors, ".", color=color, label=label, markersize=4)
    axes.legend(loc="lower right", ncols=3)
