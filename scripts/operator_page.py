"""Rewrites the tables at the end of docs/operators.md: python -m scripts.operator_page"""

from itertools import groupby
from pathlib import Path

from gradient_builders.status import Status, statuses

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- What follows is written by `python -m scripts.operator_page`. -->\n"


def page() -> str:
    lines = [PAGE.read_text("utf-8").partition(MARK)[0] + MARK.strip()]
    for domain, entries in groupby(statuses(), lambda entry: entry.domain):
        rows: dict[tuple[Status, str], list[str]] = {}
        for entry in sorted(entries, key=lambda entry: list(Status).index(entry.status)):
            rows.setdefault((entry.status, entry.reason), []).append(entry.operator)
        lines += ["", f"### {domain or 'ai.onnx'}", "", "| Status | Operators |", "|---|---|"]
        for (status, reason), names in rows.items():
            lines.append(f"| {status}{reason and f': {reason}'} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
