"""Teach SmolLM2 a preference with DPO and LoRA.

The model is HuggingFaceTB/SmolLM2-135M-Instruct. It is asked which package a docstring's first line
is from (text by the Python Software Foundation and contributors). The chosen answer is JSON with
the right package. Half of the rejected ones are prose, and the others name a wrong package.

Run it from the repository's root: python -m examples.preferences [--stored int4]
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path

from examples.common import flags, options, ortgrad, read_json_lines, report, write_json_lines
from examples.text import read_lines, write_docstrings
from models import genai
from ortgrad import evaluate


def write_pairs(folder: Path) -> list[Path]:
    paths, rng = [folder / "pairs.jsonl", folder / "pairs.held-out.jsonl"], random.Random(0)
    for source, path, count in zip(write_docstrings(folder), paths, (160, 48), strict=True):
        lines, pairs = read_lines(source), []
        for row, (text, package) in enumerate(rng.sample(lines, count)):
            wrong = rng.choice([other for _, other in lines if other != package])
            chosen, mistaken = (json.dumps({"package": name}) for name in (package, wrong))
            rejected = mistaken if row % 2 else f"It is from {package}."
            prompt = [{"role": "user", "content": f"Which Python package is this from? {text}"}]
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        write_json_lines(path, pairs)
    return paths


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "prompt", "chosen" and "rejected"')
    parser.add_argument(
        "--stored", choices=["fp32", "int4"], default="fp32", help="the base's type"
    )
    given, others = parser.parse_known_args(arguments)
    given.folder.mkdir(parents=True, exist_ok=True)
    train, held_out = given.data or write_pairs(given.folder)
    base, tuned = (given.folder / f"{name}-{given.stored}" for name in ("smollm2", "preferring"))
    genai.built(genai.smollm2_source(), base, given.stored)

    ortgrad("train", base, *flags(data=train, loss="dpo", lora=8, lr=5e-4, out=tuned), *others)
    before, after = (evaluate(model, held_out, "dpo", teacher=base) for model in (base, tuned))
    print(f"Held-out loss: {before['loss']:.3f} before, {after['loss']:.3f} after")
    print(f"Reward accuracy {after['reward_accuracy']:.1%}, margin {after['reward_margin']:.2f}")
    shares = before["logp_accuracy"], after["logp_accuracy"]
    return report(*shares, len(read_json_lines(held_out)), "The chosen answer is the likelier")


if __name__ == "__main__":
    main()
