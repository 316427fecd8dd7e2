"""What a comparison found."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gradient_builders.errors import OrtgradError, plain
from ortgrad.files import StrPath
from ortgrad.graph.names import listing
from ortgrad.testing.findings import Difference, Parting, Unmatched
from ortgrad.testing.picture import draw

_MOST_ROWS = 8


@dataclass(frozen=True)
class Comparison:
    """True if the model agrees with the reference.

    Attributes:
        tensors: The weights, outputs, gradients, losses and updates, which decide the verdict.
        problems: Other differences, such as an output that the model lacks.
        parting: The first mismatch, if the models differ and a node is to blame.
        forward, backward: The inner tensors that have a counterpart, in the order of their pass.
        growth: The error that each inner tensor's node adds in that pass, the largest first.
        made_with: The versions and settings of the "model" and of the "reference".
    """

    tensors: list[Difference]
    problems: list[str]
    unmatched: list[Unmatched]
    parting: Parting | None
    forward: list[Difference]
    backward: list[Difference]
    growth: dict[str, float]
    made_with: dict[str, dict[str, str]]

    def __bool__(self) -> bool:
        return not self.problems and all(tensor.agrees for tensor in self.tensors)

    @property
    def worst(self) -> list[Difference]:
        """The tensors that differ: outputs first, and each kind by its error."""
        differing = (tensor for tensor in self.tensors if not tensor.agrees)
        kinds = list(dict.fromkeys(tensor.kind for tensor in self.tensors))
        return sorted(differing, key=lambda tensor: (kinds.index(tensor.kind), -tensor.error))

    def to_dict(self) -> dict[str, Any]:
        worst = [asdict(tensor) for tensor in self.worst]
        return {"agrees": bool(self), "worst": worst, **asdict(self)}

    def plot(self, path: StrPath) -> None:
        """Draw the error along the graph, as .png, .svg or .pdf. Needs `ortgrad[plot]`."""
        draw({"forward": self.forward, "backward": self.backward}, self.parting, path)

    def __str__(self) -> str:
        verdict = self._agreement() if self else self._disagreement()
        return "\n".join([*verdict, *_unmatched(self.unmatched)])

    def _agreement(self) -> Iterator[str]:
        counts = Counter(tensor.kind for tensor in self.tensors)
        compared = ", ".join(_counted(n, kind) for kind, n in counts.items())
        yield f"The model agrees with the reference: {compared}."

    def _disagreement(self) -> Iterator[str]:
        worst = self.worst
        share = f"{len(worst)} of {len(self.tensors)}"
        yield f"The model differs from the reference in {share} tensors."
        yield from self.problems
        kinds = Counter(tensor.kind for tensor in worst)
        if self.parting:
            yield str(self.parting)
        elif kinds.keys() & {"output", "gradient"}:
            yield (
                "All nodes that could be compared agree when run one by one. The likely cause is "
                "a fusion or a kernel, or a node that has no counterpart."
            )
        elif kinds.keys() & {"loss", "update"}:
            yield "Outputs and gradients agree. Check the loss, the optimizer and training mode."
        for kind, count in kinds.items():
            rows = [tensor for tensor in worst if tensor.kind == kind][: _MOST_ROWS // 2]
            title = f"{_counted(count, kind)}{', of which the worst' if count > len(rows) else ''}:"
            yield from _table(title, map(_row, rows))
        if len(self.growth) > 1 and self.parting:
            inner = {tensor.name: tensor for tensor in getattr(self, self.parting.direction)}
            grown = [(inner[name], added) for name, added in self.growth.items()][:_MOST_ROWS]
            yield from _table(
                "The error grows most at:",
                (
                    (t.node, t.operator, f"from {t.error - by:.1e} to {t.error:.1e}")
                    for t, by in grown
                ),
            )
        ours, theirs = self.made_with["model"], self.made_with["reference"]
        changes = [
            (k, f"was {was}, now {ours[k]}") for k, was in theirs.items() if ours.get(k, was) != was
        ]
        yield from _table("Changed since the reference:", changes)


def _row(tensor: Difference) -> list[str]:
    name = tensor.name if tensor.name == tensor.reference else f"{tensor.name} ({tensor.reference})"
    if math.isinf(tensor.error):
        return [name, "different shape, infinities or NaN"]
    return [name, f"relative error {tensor.error:.1e}, tolerance {tensor.tolerance:.1e}"]


def _unmatched(tensors: Sequence[Unmatched]) -> Iterator[str]:
    for kind, reason in dict.fromkeys((tensor.kind, tensor.reason) for tensor in tensors):
        names = [t.name for t in tensors if (t.kind, t.reason) == (kind, reason)]
        yield f"Not compared: {_counted(len(names), kind)} {reason}: {listing(names, most=3)}."


def _counted(count: int, kind: str) -> str:
    return f"{count} {kind}{'' if count == 1 else 'es' if kind.endswith('s') else 's'}"


def _table(title: str, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if cells:
        yield title
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


class RegressionError(OrtgradError, AssertionError):
    """A model differs from its reference."""

    def __init__(self, report: Comparison) -> None:
        super().__init__(str(report))
        self.report = report
