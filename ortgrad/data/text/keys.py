"""Choosing the keys of JSON objects that hold the text and the label."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.options import DataOptions
from ortgrad.data.reading import matches
from ortgrad.data.sources.records import Records
from ortgrad.graph.names import listing

logger = logging.getLogger("ortgrad")

_TEXTS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("sentence",),
)
_MATCHING_TEXTS = (
    ("anchor", "positive", "negative"),
    ("query", "positive", "negative"),
    ("anchor", "positive"),
    ("query", "positive"),
)


def label_keys(records: Records, options: DataOptions) -> list[str]:
    return options.targets or [next(filter(records.has, ("label", "labels", "target")), "label")]


def completion_key(records: Records, options: DataOptions) -> str | None:
    """The key of what a language model is to write after the text, if the lines have one."""
    named = _texts(records, options.targets) if options.causal_lm else []
    return options.targets[0] if named and not matches(named[0], options.columns or ()) else None


def with_text_keys(records: Records, options: DataOptions) -> DataOptions:
    """The options with `columns` filled in, and with `target` where that is a completion."""
    if options.columns is None:
        options = _found(records, options)
    if options.causal_lm and options.columns and options.targets == [*options.columns[1:]]:
        options = replace(options, columns=options.columns[:1])  # the second is the completion
    assert options.columns is not None
    completion = completion_key(records, options)
    if len(options.columns) > (1 if completion else 2) and not options.split_pairs:
        remedy = "Give the prompt's one key" if completion else "Give one key, or two for pairs"
        raise OrtgradError(f"columns names {listing(options.columns)}. {remedy}.")
    if options.causal_lm and options.targets not in ([], [completion], [*options.columns]):
        logger.warning(
            "target names %s, which is no completion. The model learns to write all of %s.",
            listing(options.targets),
            listing(options.columns),
        )
    return options


def _found(records: Records, options: DataOptions) -> DataOptions:
    usual = (*_TEXTS, *(_MATCHING_TEXTS if options.split_pairs else ()))
    # A first line that lacks a key must be reported, and not make another key the text.
    present = (keys for test in (records.has, records.mentions) for keys in usual if test(*keys))
    keys: Sequence[str] | None = next(present, None)
    if keys is None and options.causal_lm and records.mentions("prompt", "completion"):
        keys = ["prompt"]
        if not _texts(records, options.targets):
            options = replace(options, target="completion")
    labels = label_keys(records, options)
    if keys is None:
        _refuse_chat(records)
        others = [key for key in _texts(records, [*records.first]) if not matches(key, labels)]
        if options.causal_lm and not others:
            others = _texts(records, options.targets)
        keys = others if len(others) == 1 else ["text"]
    used = [*keys, *(options.targets if options.causal_lm else labels)]
    if records.has(*keys):
        report_unused(records, keys, used)
    return replace(options, columns=keys)


def report_unused(records: Records, keys: Sequence[str], also_used: Sequence[str] = ()) -> None:
    if unused := [key for key in records.examples if not matches(key, [*keys, *also_used])]:
        may_be_text = any(isinstance(records.examples[key], str | list | dict) for key in unused)
        logger.log(
            logging.WARNING if may_be_text else logging.INFO,
            "The text is taken from %s, leaving out %s. Choose with the columns option.",
            listing(keys),
            listing(unused),
        )


def _texts(records: Records, keys: Sequence[str]) -> list[str]:
    """Those of the keys that hold text."""
    return [k for k, x in records.examples.items() if isinstance(x, str) and matches(k, keys)]


def _refuse_chat(records: Records) -> None:
    for key, value in records.examples.items():
        if isinstance(value, list) and value and _is_turn(value[0]):
            raise OrtgradError(
                f"{quoted(key)} holds chat messages, which only a language model learns from, "
                "through its chat template. Use the causal_lm loss, or choose another key with "
                "the columns option."
            )


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from", "content"})
