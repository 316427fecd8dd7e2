"""The reward functions of examples/grpo.py, as `--reward FILE.py:FUNCTION` takes them."""

import re
from collections.abc import Mapping, Sequence

Answers = Sequence[Sequence[Mapping[str, str]]]


def correct(completions: Answers, answer: Sequence[int]) -> list[float]:
    """Whether the last number is the right one."""
    numbers = (re.findall(r"\d+", message["content"]) for (message,) in completions)
    return [float(x[-1:] == [str(right)]) for x, right in zip(numbers, answer, strict=True)]


def brief(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    return [-len(ids) / 50 for ids in completion_ids]
