"""Results on stdout, as plain text or as JSON."""

import json
import math
from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    """With control characters escaped, so that no name in a model can command the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_json(result: object) -> None:
    print(json.dumps(_finite(result), indent=2, default=str))


def print_json_list(items: Iterable[object]) -> None:
    """One array, with each item on a line of its own as soon as it is there."""
    opening = "["
    for item in items:
        print(opening, json.dumps(_finite(item), default=str), flush=True)
        opening = ","
    print("[]" if opening == "[" else "]")


def _finite(value: object) -> object:
    """JSON has no NaN and no infinity, so they become null."""
    value = getattr(value, "tolist", lambda: value)()
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """A title, and under it rows in aligned columns. Without rows, nothing."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if cells:
        print(title)
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def bytes_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
