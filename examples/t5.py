"""Teach T5 to write dates as ISO 8601, from its encoder's and its decoder's file.

The weights are google-t5/t5-small. The texts are generated. PyTorch only makes the .onnx files.

Run it from the repository's root: python -m examples.t5
"""

import random
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from examples.common import (
    flags,
    options,
    ortgrad,
    read_json_lines,
    report,
    result_of,
    write_json_lines,
)
from models import hub

FORMATS = "%d %B %Y", "%B %d, %Y", "%A, %d %b %Y", "%d.%m.%Y", "%b %d %Y"
SENTENCES = "{}", "Paid on {}.", "The lease ends on {}", "Signed in Oslo, {}"


def write_dates(folder: Path, count: int) -> tuple[Path, Path]:
    """No day appears twice."""
    rng = random.Random(0)
    days = range(date(1950, 1, 1).toordinal(), date(2030, 1, 1).toordinal())
    rows = [
        {"source": rng.choice(SENTENCES).format(f"{day:{rng.choice(FORMATS)}}"), "target": str(day)}
        for day in map(date.fromordinal, rng.sample(days, 100 + count))
    ]
    return (
        write_json_lines(folder / "dates.jsonl", rows[100:]),
        write_json_lines(folder / "dates.held-out.jsonl", rows[:100]),
    )


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "source" and "target"')
    parser.add_argument("--model", type=Path, help="your own folder, as Optimum exports it")
    parser.add_argument("--count", type=int, default=2400, help="training examples")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or write_dates(given.folder, given.count)
    model, trained = given.model or given.folder / "t5-small", given.folder / "t5.trained"
    if not (given.model or (model / "tokenizer.json").exists()):
        hub.export_t5(model)

    settings = flags(data=train, lr=1e-3, schedule="linear", batch_size=16, out=trained)
    ortgrad("train", model, *settings, *others)

    judging = flags(data=held_out, metric="exact_match", max_new_tokens=24)
    before, after = (result_of("evaluate", x, *judging)["exact_match"] for x in (model, trained))
    return report(before, after, len(read_json_lines(held_out)), "Exact matches")


if __name__ == "__main__":
    main()
