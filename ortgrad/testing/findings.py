"""The parts of a comparison's report."""

import math
from dataclasses import dataclass
from typing import Literal

from gradient_builders.errors import plain, quoted
from ortgrad.graph.names import listing
from ortgrad.testing.probe import Place
from ortgrad.testing.summary import Summary, TensorKind

Pass = Literal["forward", "backward"]


@dataclass(frozen=True)
class Difference:
    """One tensor's error and tolerance, both relative to its norm in the reference.

    The error is infinite if the shapes differ, or the places of infinities and NaN.
    """

    kind: TensorKind
    name: str
    reference: str  # its name in the reference
    error: float
    tolerance: float
    node: str | None = None  # of an inner tensor
    operator: str | None = None

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def difference(
    kind: TensorKind,
    name: str,
    reference: str,
    found: Summary,
    expected: Summary,
    place: Place | None = None,
) -> Difference:
    reshaped = kind == "output" and found.shape != expected.shape
    distance = math.inf if reshaped else found.distance(expected)
    unit = expected.norm or found.norm or 1.0
    where = (place.node, place.operator) if place else ()
    return Difference(kind, name, reference, distance / unit, expected.tolerance / unit, *where)


@dataclass(frozen=True)
class Parting:
    """The first mismatch: the first node at which a pass differs from the reference's."""

    direction: Pass
    node: str
    operator: str
    weight: str | None  # one that the node reads, and that has changed
    suspects: list[str]  # the nodes just before it that have no counterpart in the reference

    def __str__(self) -> str:
        where = f"{plain(self.operator)} (node {quoted(self.node)})"
        text = f"First mismatch in the {self.direction} pass: {where}"
        if self.weight:
            return f"{text}, whose weight {quoted(self.weight)} has changed."
        if self.suspects:
            return f"{text}, or an earlier node that has no counterpart: {listing(self.suspects)}."
        return f"{text}."


@dataclass(frozen=True)
class Unmatched:
    """A tensor that could not be compared."""

    kind: TensorKind
    name: str
    reason: str
