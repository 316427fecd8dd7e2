"""Choosing the keys of a record that hold its texts."""

import re
from collections.abc import Sequence

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import matches
from ortgrad.data.sources.records import Records

_TEXTS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("sentence",),
)
QUERIES = ("anchor", "query", "question")
_ANSWERS = ("positive", "document", "passage", "answer", "response", "sentence")
_NEGATIVE = re.compile(r"(hard[ _-]?)?negatives?[ _-]?\d*", re.IGNORECASE)
_DETAILS = ("input", "context")  # what Alpaca and Dolly add to an instruction


def text_keys(
    records: Records, others: Sequence[str], count: int = 1, *, negatives: bool = False
) -> list[str]:
    """The usual ones, or else the only `count` that hold text and are not among `others`."""
    usual: list[Sequence[str]] = [(query, answer) for query in QUERIES for answer in _ANSWERS]
    usual = [
        keys
        for keys in (*_TEXTS[:4], *usual, *_TEXTS[4:])
        if not any(matches(k, others) for k in keys)
    ]
    # A first line that lacks a key must be reported, and not make another key the text.
    present = (keys for test in (records.has, records.mentions) for keys in usual if test(*keys))
    if keys := next(present, None):
        return [
            *keys,
            *filter(_NEGATIVE.fullmatch, map(str, records.examples) if negatives else ()),
        ]
    for key, value in records.examples.items():
        if is_chat(value):
            raise OrtgradError(
                f"{quoted(key)} holds chat messages, which only a language model learns from, "
                "through its chat template. Use the causal_lm loss, or choose another key with "
                "the columns option."
            )
    texts = [k for k, x in records[0].items() if isinstance(x, str) and not matches(k, others)]
    return texts if len(texts) == count else ["text"]


def instruction_keys(records: Records) -> list[str]:
    """Those of Alpaca's form. The second may be empty or missing."""
    if not records.mentions("instruction"):
        return []
    return ["instruction", records.key(_DETAILS) or _DETAILS[0]]


def joined(records: Records, keys: Sequence[str]) -> list[str]:
    """One prompt of several keys, with an empty line between those that say something."""
    if len(keys) == 1:
        return records.texts(keys[0])
    columns = [records.texts(key, optional=key in ("system", *_DETAILS)) for key in keys]
    return ["\n\n".join(filter(str.strip, texts)) for texts in zip(*columns, strict=True)]


def is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(first.keys() & {"role", "from", "content"})
