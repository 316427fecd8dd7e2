"""The check's folder, and the report that sums it up."""

import json
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from scripts.benchmark.engines import ENGINES, OURS, PYTORCH
from scripts.benchmark.report import TITLES, speedups
from scripts.gpu_check import sanitizer
from scripts.gpu_check.parts import PARTS

_FAILURES_SHOWN = 15
_WORST_FIRST = ("crashed", "error", "wrong", "excused")


class Report:
    """`report.md`, made of what the parts have written so far."""

    def __init__(self, folder: Path, head: str, parts: list[str]) -> None:
        self.records, self.log = folder / "tests.jsonl", folder / "log.txt"
        self.outcomes = dict.fromkeys(parts, "not started")
        self._folder, self._head = folder, head
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = (folder / name for name in ("results.md", "results.json", "chart.png"))
        for path in (*benchmark, *map(self.sanitizer_log, PARTS)):  # of an earlier run
            path.unlink(missing_ok=True)
        for path in (self.records, self.log):
            path.write_text("")

    def sanitizer_log(self, part: str) -> Path:
        return self._folder / f"sanitizer-{part}.txt"

    def write(self) -> None:
        sections = [self._head, *map(self.section, self.outcomes)]
        (self._folder / "report.md").write_text("\n\n".join(sections) + "\n")

    def section(self, part: str) -> str:
        body = self._tests(part) if PARTS[part].tests else self._benchmark()
        body.append(_verbatim(sanitizer.findings(self.sanitizer_log(part))))
        heading = f"## {part}: {self.outcomes[part]}\n\n{PARTS[part].title}."
        return "\n\n".join(filter(None, [heading, *body]))

    def failed_engines(self) -> list[str]:
        return _errors(json.loads((self._folder / "results.json").read_text())["results"])

    def _tests(self, part: str) -> list[str]:
        planned, results = 0, {}
        *lines, _unfinished = self.records.read_text().split("\n")
        for record in map(json.loads, lines):
            if record["part"] != part:
                continue
            planned = record.get("planned", planned)
            # A worker that ends itself after a failure is also reported as a crash.
            if "test" in record and "message" not in results.get(record["test"], {}):
                results[record["test"]] = record
        counts = Counter(result["outcome"] for result in results.values())
        counts += Counter({"not run": planned - len(results)})
        notes = [f"- `{_name(r)}`: {r['note']}" for r in results.values() if "note" in r]
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        skips = Counter(r["reason"] for r in results.values() if "reason" in r)
        notes = sorted(notes) + [f"- {count} skipped: {why}" for why, count in skips.items()]
        return [summary, "\n".join(notes), self._failures(list(results.values()))]

    def _failures(self, results: list[dict[str, Any]]) -> str:
        failed = [r for outcome in _WORST_FIRST for r in results if r["outcome"] == outcome]
        lines = [f"{r['outcome']}: {_name(r)}: {r['message']}" for r in failed[:_FAILURES_SHOWN]]
        if len(failed) > len(lines):
            lines.append(f"and {len(failed) - len(lines)} more in {self.records.name}")
        return _verbatim(lines)

    def _benchmark(self) -> list[str]:
        try:
            run = json.loads((self._folder / "results.json").read_text())
            tables = (self._folder / "results.md").read_text().strip()
        except (FileNotFoundError, json.JSONDecodeError):  # not written yet, or only half
            return []
        faults = _verbatim(list(dict.fromkeys(run["faults"] + _errors(run["results"]))))
        return ["\n".join(_ratios(run["results"])), tables, faults]


def _errors(results: dict[str, Any]) -> list[str]:
    return [
        f"{workload}: {engine} failed: {result['error']}"
        for workload, by_engine in results.items()
        for engine, result in by_engine.items()
        if "error" in result
    ]


def _ratios(results: dict[str, Any]) -> list[str]:
    """Each of our engines over each of PyTorch's in the same precision."""
    lines = []
    for ours, theirs in product(OURS, PYTORCH):
        ratios = speedups(results, ours, [theirs])
        if ratios and ENGINES[ours].precision == ENGINES[theirs].precision:
            figures = ", ".join(f"{ratio:.2f}× on {row}" for row, ratio in ratios.items())
            lines.append(f"- `{ours}` over {TITLES[theirs]}: {figures}")
    return lines


def _name(result: dict[str, Any]) -> str:
    return result["test"].split("::")[-1]


def _verbatim(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)
