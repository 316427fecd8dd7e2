"""Where a session's time went."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ortgrad.files import replacing
from ortgrad.guard import Guard, guarding, innermost


@dataclass(frozen=True)
class Profile:
    """Seconds in kernels, summed over `runs` and longest first. Nodes are the optimized graph's."""

    runs: int
    by_operator: dict[str, float]
    by_node: dict[str, float]
    trace: str  # JSON, for Perfetto or chrome://tracing
    _guard: Guard = field(default_factory=innermost, repr=False, compare=False)

    @staticmethod
    def from_trace(trace: str, skip: int = 0) -> "Profile":
        """Sum up a trace, leaving out its first `skip` runs."""
        by_operator: dict[str, float] = defaultdict(float)
        by_node: dict[str, float] = defaultdict(float)
        finished = 0
        for event in json.loads(trace, strict=False):  # in the order in which they ended
            if event["name"] == "model_run":
                finished += 1
            elif event["name"].endswith("_kernel_time") and finished >= skip:
                seconds = event["dur"] / 1e6
                by_operator[event["args"]["op_name"]] += seconds
                by_node[event["name"].removesuffix("_kernel_time")] += seconds
        runs = max(finished - skip, 0)
        return Profile(runs, _longest_first(by_operator), _longest_first(by_node), trace)

    def save_trace(self, path: str | Path) -> None:
        with guarding(self._guard), replacing(path) as temporary:
            temporary.write_text(self.trace, encoding="utf-8")


def _longest_first(times: dict[str, float]) -> dict[str, float]:
    return dict(sorted(times.items(), key=lambda item: -item[1]))
