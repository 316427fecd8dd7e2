"""Finding each tensor's counterpart in the reference, which may have named or laid it out anew."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ortgrad.testing.summary import Summary

_NEAR = 0.1  # of the norm. Unrelated tensors are about 1.4 apart


class Evidence(IntEnum):
    """From the strongest. Values go before names, since exporters number what they name."""

    NAME_AND_VALUES = 0
    VALUES = 1
    NAME = 2
    LIKENESS = 3


@dataclass(frozen=True)
class Match:
    reference: str
    evidence: Evidence
    distance: float
    transposed: bool = False


def match(
    found: Mapping[str, Summary],
    expected: Mapping[str, Summary],
    transposed: Callable[[str], Summary | None] = lambda _: None,
) -> dict[str, Match]:
    """One to one, in the order of `found`. Equal tensors pair off in the order of both."""
    matches = {
        name: Match(name, Evidence.NAME_AND_VALUES, distance)
        for name, summary in found.items()
        if name in expected
        and summary.shape == expected[name].shape
        and (distance := summary.distance(expected[name])) <= expected[name].tolerance
    }
    free = {name: summary for name, summary in expected.items() if name not in matches}
    index, proposals = _Index(free), []
    for name in (name for name in found if name not in matches):
        for is_transposed, summary in ((False, found[name]), (True, transposed(name))):
            if summary is None:
                continue
            for other in dict.fromkeys([*index.near(summary), *{name} & free.keys()]):
                proposal = _proposal(name, summary, other, free[other], is_transposed)
                rank = proposal.evidence, proposal.distance, summary.shape != free[other].shape
                proposals.append((rank, name, proposal))
    for _, name, proposal in sorted(proposals, key=lambda entry: entry[0]):
        if name not in matches and proposal.reference in free:
            del free[proposal.reference]
            matches[name] = proposal
    return {name: matches[name] for name in found if name in matches}


def _proposal(name: str, found: Summary, other: str, expected: Summary, transposed: bool) -> Match:
    if (distance := found.distance(expected)) <= expected.tolerance:
        evidence = Evidence.NAME_AND_VALUES if name == other else Evidence.VALUES
    else:
        evidence = Evidence.NAME if name == other else Evidence.LIKENESS
    return Match(other, evidence, distance, transposed)


class _Index:
    def __init__(self, summaries: Mapping[str, Summary]) -> None:
        self._names: defaultdict[int, list[str]] = defaultdict(list)
        for name, summary in summaries.items():
            self._names[summary.size].append(name)
        self._sketches = {
            size: np.array([summaries[name].sketch for name in names])
            for size, names in self._names.items()
        }

    def near(self, summary: Summary) -> Iterator[str]:
        if (sketches := self._sketches.get(summary.size)) is not None:
            distances = np.linalg.norm(sketches - summary.sketch, axis=1)
            for row in np.flatnonzero(distances <= _NEAR * summary.norm):
                yield self._names[summary.size][row]


def paired(names: Collection[str], reference: Collection[str]) -> dict[str, str]:
    """Inputs or outputs: by name, and the rest by position if both sides have as many left."""
    ours, theirs = (
        [n for n in names if n not in reference],
        [n for n in reference if n not in names],
    )
    renamed = dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}
    return {name: renamed.get(name, name) for name in names if name in renamed or name in reference}


def have_spare_copies(
    found: Mapping[str, Summary], expected: Mapping[str, Summary], matches: Mapping[str, Match]
) -> list[str]:
    """Matched weights that one file stores more often, so that their gradients are split apart."""
    taken = {m.reference for m in matches.values()}
    spare = [s for n, s in found.items() if n not in matches]
    spare += [s for n, s in expected.items() if n not in taken]

    def is_copy(weight: Summary, other: Summary) -> bool:  # in any layout
        return weight.size == other.size and abs(weight.norm - other.norm) < 1e-12 * other.norm

    return [name for name in matches if any(is_copy(found[name], other) for other in spare)]
