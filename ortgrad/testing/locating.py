"""Following one pass through the graph, to its first mismatch with the reference."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ortgrad.testing.findings import Difference, Parting, Pass, difference
from ortgrad.testing.matching import Evidence, match
from ortgrad.testing.probe import Place
from ortgrad.testing.summary import Summary

_GROSS = 0.3  # an error that could hardly leave a later tensor as it was


@dataclass(frozen=True)
class Trace:
    """A pass of the model, with the difference of each inner tensor that has a counterpart."""

    kind: Pass
    places: Mapping[str, Place]
    differences: Mapping[str, Difference]

    @staticmethod
    def of(
        kind: Pass,
        places: Mapping[str, Place],
        found: Mapping[str, Summary],
        expected: Mapping[str, Summary],
    ) -> "Trace":
        matches, differences = match(found, expected), {}
        vouched: set[str] = set()  # those that a tensor which agrees is made of
        for name, place in reversed(list(places.items())):
            if (m := matches.get(name)) is not None:
                entry = difference(
                    kind, name, m.reference, found[name], expected[m.reference], place
                )
                is_chance = m.evidence == Evidence.LIKENESS or entry.error > _GROSS
                if entry.agrees or not (is_chance and name in vouched):
                    differences[name] = entry
                if entry.agrees and 0 < entry.tolerance < _GROSS:
                    vouched.add(name)
            if name in vouched:
                vouched.update(place.reads)
        return Trace(kind, places, dict(reversed(differences.items())))

    def parting(self, changed_weights: Collection[str] = ()) -> Parting | None:
        for name, place in self.places.items():
            if weight := next((x for x in place.reads if x in changed_weights), None):
                return Parting(self.kind, place.node, place.operator, weight, [])
            if name in self.differences and not self.differences[name].agrees:
                return Parting(self.kind, place.node, place.operator, None, self._suspects(place))
        return None

    def _suspects(self, place: Place) -> list[str]:
        """The nodes between this one and the nearest tensors that could be compared."""
        unknown, pending = set(), list(place.reads)
        while pending:
            name = pending.pop()
            if name in self.places and name not in self.differences and name not in unknown:
                unknown.add(name)
                pending += self.places[name].reads
        nodes = (p.node for name, p in self.places.items() if name in unknown)
        return [node for node in dict.fromkeys(nodes) if node != place.node]

    def growth(self) -> dict[str, float]:
        """For each tensor that differs, how much larger its error is than any that comes in."""
        errors: dict[str, float] = {}
        grown = {}
        for name, place in self.places.items():
            errors[name] = incoming = max((errors.get(x, 0.0) for x in place.reads), default=0.0)
            if (entry := self.differences.get(name)) and math.isfinite(entry.error):
                errors[name] = entry.error
                if not entry.agrees and entry.error > incoming:
                    grown[name] = entry.error - incoming
        return grown
