"""Fine-tune the published MiniLM file on sentence pairs, so that a name finds its description.

The model is Xenova/all-MiniLM-L6-v2, untouched. A pair is a function's name and its docstring's
first line, from Python's standard library (text by the Python Software Foundation and
contributors). No PyTorch is needed.

Run it from the repository's root: python -m examples.pairs
"""

from collections.abc import Sequence
from pathlib import Path

from examples import common, text
from examples.common import flags, options, ortgrad, write_json_lines
from models import hub
from ortgrad import evaluate

METRICS = "recall@1", "recall@10", "mrr@10", "ndcg@10"


def write_pairs(folder: Path) -> tuple[Path, Path]:
    """No name and no text appears twice."""
    texts = {
        name: line for package in ("", *text.PACKAGES) for name, line in text.summaries(package)
    }
    train, held_out = [], []
    for line, name in {line: name for name, line in texts.items()}.items():
        (held_out if text.is_held_out(name) else train).append({"anchor": name, "positive": line})
    return (
        write_json_lines(folder / "pairs.jsonl", train),
        write_json_lines(folder / "pairs.held-out.jsonl", held_out),
    )


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "anchor" and "positive"')
    parser.add_argument("--model", type=Path, help="your own folder, with a BERT and its tokenizer")
    parser.add_argument("--max-length", type=int, default=24, help="in tokens")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or write_pairs(given.folder)
    model, trained = given.model or hub.minilm_folder(), given.folder / "pairs.trained.onnx"

    settings = flags(data=train, loss="multiple_negatives", max_length=given.max_length, lr=5e-5)
    ortgrad("train", model, *settings, *flags(schedule="linear", out=trained), *others)

    reading = {"tokenizer": model / "tokenizer.json", "max_length": given.max_length}
    before, after = (
        evaluate(file, held_out, "multiple_negatives", metrics=METRICS, **reading)
        for file in (model, trained)
    )
    rows = len(common.read_json_lines(held_out))
    figures = [common.report(before[name], after[name], rows, name) for name in METRICS]
    return figures[0]


if __name__ == "__main__":
    main()
