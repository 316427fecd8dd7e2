"""Fine-tune SmolLM2 with LoRA, from onnxruntime-genai's folder to one that it serves.

The model is HuggingFaceTB/SmolLM2-135M-Instruct. It learns to answer a docstring's first line with
JSON that names the package (text by the Python Software Foundation and contributors).

Run it from the repository's root: python -m examples.chat [--stored fp32]
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from examples.common import flags, options, ortgrad, read_json_lines, result_of
from examples.text import read_lines, write_docstrings
from models import genai

VALID_JSON = f"{Path(__file__).with_name('chat_metrics.py')}:valid_json"


class Score(NamedTuple):
    loss: float
    valid_json: float  # the share of answers that are JSON with a package
    correct_package: float


def write_chats(folder: Path) -> list[Path]:
    paths = [folder / "chat.jsonl", folder / "chat.held-out.jsonl"]
    for source, path, count in zip(write_docstrings(folder), paths, (240, 40), strict=True):
        with path.open("w") as file:
            for text, package in random.Random(0).sample(read_lines(source), count):
                turns = {"user": text, "assistant": json.dumps({"package": package})}
                messages = [{"role": role, "content": said} for role, said in turns.items()]
                print(json.dumps({"messages": messages}), file=file)
    return paths


def score(model: Path, held_out: Path) -> Score:
    judging = flags(metric="exact_match", text_metric=VALID_JSON, max_new_tokens=16)
    found = result_of("evaluate", model, "--data", held_out, *judging)
    question = (chats := read_json_lines(held_out))[0]["messages"][-2]["content"]
    sample = result_of("generate", model, question, "--max-new-tokens", 16)["text"]
    result = Score(found["loss"], found["valid_json"], found["exact_match"])
    valid, correct = (round(share * len(chats)) for share in result[1:])
    print(f"{model}: held-out loss {result.loss:.3f}")
    print(f"  Of {len(chats)} answers: {valid} valid JSON, {correct} with the correct package")
    print(f"  {question!r} -> {sample!r}")
    return result


def main(arguments: Sequence[str] | None = None) -> tuple[Score, Score]:
    parser = options(__doc__, 'JSON Lines files, with "messages" of one question and one answer')
    parser.add_argument(
        "--stored", choices=["int4", "fp32"], default="int4", help="the base's type"
    )
    given, others = parser.parse_known_args(arguments)
    given.folder.mkdir(parents=True, exist_ok=True)
    train, held_out = given.data or write_chats(given.folder)
    base, tuned = (given.folder / f"{name}-{given.stored}" for name in ("smollm2", "tuned"))
    genai.built(genai.smollm2_source(), base, given.stored)

    ortgrad("train", base, "--data", train, "--lora", 8, "-o", tuned, *others)
    return score(base, held_out), score(tuned, held_out)


if __name__ == "__main__":
    main()
