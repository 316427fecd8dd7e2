"""Teach SmolLM2 by GRPO to give a sum and stop. It sees no answer, only its own answers' rewards.

The model is HuggingFaceTB/SmolLM2-135M-Instruct, in 4 bits.

Run it from the repository's root: python -m examples.grpo
"""

import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from examples.common import options, ortgrad, read_json_lines, result_of, write_json_lines
from models import genai

_FUNCTIONS = Path(__file__).with_name("grpo_rewards.py")
REWARDS = [
    *("--reward", f"{_FUNCTIONS}:correct"),
    *("--reward", f"{_FUNCTIONS}:brief"),
    *("--loss-option", "max_new_tokens=20"),
]


def write_sums(folder: Path) -> list[Path]:
    """No held-out sum is trained on with its terms swapped."""
    pairs = [(a, b) for a, b in product(range(1, 13), repeat=2) if a <= b]
    random.Random(0).shuffle(pairs)
    parts = {"sums.jsonl": pairs[20:68], "sums.held-out.jsonl": pairs[:20]}
    return [write_json_lines(folder / name, map(_record, part)) for name, part in parts.items()]


def _record(terms: tuple[int, int]) -> dict[str, Any]:
    question = {"role": "user", "content": f"What is {terms[0]} + {terms[1]}?"}
    return {"prompt": [question], "answer": sum(terms)}


def score(model: Path, held_out: Path) -> dict[str, float]:
    found: dict[str, float] = result_of("evaluate", model, "--data", held_out, *REWARDS)
    question = read_json_lines(held_out)[0]["prompt"][-1]["content"]
    sample = result_of("generate", model, question, "--max-new-tokens", 20)["text"]
    print(f"{model}: held-out reward {found['reward']:.2f}")
    print(f"  Sampled answers: {found['reward_correct']:.0%} correct, ", end="")
    print(f"{found['completion_length']:.1f} tokens long\n  {question!r} -> {sample!r}")
    return found


def main(arguments: Sequence[str] | None = None) -> tuple[dict[str, float], dict[str, float]]:
    parser = options(__doc__, 'JSON Lines files, with a chat as "prompt" and a number as "answer"')
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or write_sums(given.folder)
    base, tuned = given.folder / "smollm2-int4", given.folder / "grpo"
    genai.built(genai.smollm2_source(), base, "int4")

    ortgrad("train", base, "--data", train, "--lora", 8, *REWARDS, "-o", tuned, *others)
    return score(base, held_out), score(tuned, held_out)


if __name__ == "__main__":
    main()
