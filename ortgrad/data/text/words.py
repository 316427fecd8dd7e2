"""Words with a label each, as in named entities or parts of speech."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.arrays import from_arrays
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, converted
from ortgrad.data.labels import encode_labels, single_target
from ortgrad.data.model_files import settings_beside
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import ignored_label
from ortgrad.data.sources.records import Records
from ortgrad.data.text.texts import TokenInputs

_WORDS = ("tokens", "words")
_LABELS = ("ner_tags", "tags", "labels", "label", "target")


def words_key(records: Records, options: DataOptions) -> str | None:
    """The key that holds a list of words, if the lines have one."""
    key = records.key(options.columns or _WORDS)
    words = records.examples.get(key or "")
    is_list = isinstance(words, list) and all(isinstance(word, str) for word in words)
    has_labels = isinstance(records.examples.get(_labels_key(records, options)), list)
    # Lines with a text and one label may hold its tokens too.
    return key if is_list and (has_labels or not records.has("text")) else None


def _labels_key(records: Records, options: DataOptions) -> str:
    return records.key(options.targets or _LABELS) or [*options.targets, "tags"][0]


def read_words(records: Records, key: str, fields: Sequence[Field], options: DataOptions) -> Rows:
    """A word's first token gets its label. The other tokens do not count."""
    sentences = _lists(records, key, "columns", str)
    target, labels_key = single_target(fields, "A list of words"), _labels_key(records, options)
    if target and target.optional and not records.has(labels_key):
        target = None
    labels: list[Array] = []
    if target:
        labels, options = _labels(records, labels_key, sentences, target, options)
        if len(fields) == 1:  # enough to count the classes, while there is no model
            return from_arrays({target.name: np.concatenate(labels)}, fields, options)

    texts = [(" ".join(words),) for words in sentences]
    inputs = TokenInputs(fields, options, texts, records.locate, with_ends=True)
    aligned: list[Array] = []
    if target:
        for words, own, tokens in zip(sentences, labels, inputs.tokens, strict=True):
            assert tokens.ends is not None
            aligned.append(_aligned(words, own, tokens.ends, ignored_label(target)))

    def take(indices: Array) -> dict[str, Array]:
        batch = inputs.take(indices)
        if target:
            batch[target.name] = inputs.padded([aligned[i] for i in indices], target)
        return batch

    return Rows(take, np.arange(len(records)), options, in_memory=True)


def _aligned(words: Sequence[str], labels: Array, ends: Array, ignored: int) -> Array:
    """The labels by token. `ends` tells where each token ends in the joined words."""
    word_starts = np.cumsum([0, *(len(word) + 1 for word in words)])
    tokens = np.flatnonzero(ends)
    # By its last character, since a token may begin with the space before its word.
    last = ends[tokens] - 1
    owners = np.searchsorted(word_starts, last, "right") - 1
    is_in_word = last < word_starts[owners + 1] - 1
    owners, first = np.unique(owners[is_in_word], return_index=True)
    result = np.full(len(ends), ignored)
    result[tokens[is_in_word][first]] = labels[owners]
    return result


def _labels(
    records: Records, key: str, sentences: Sequence[list[str]], target: Field, options: DataOptions
) -> tuple[list[Array], DataOptions]:
    if not target.is_integer or len(target.shape or (0, 0)) != 2:
        raise OrtgradError(
            "The data has a label for each word, but the loss does not take a class for each "
            'token. Use cross_entropy, and give a new head pooling="none" (--pooling none).'
        )
    lists = _lists(records, key, "target", str | int)
    for row, (words, own) in enumerate(zip(sentences, lists, strict=True)):
        if len(words) != len(own):
            raise OrtgradError(
                f"There are {len(words)} words and {len(own)} labels in {records.locate(row)}. "
                "Give each word one label."
            )
    ends = np.cumsum(list(map(len, lists)))

    def locate(word: int) -> str:
        return records.locate(int(np.searchsorted(ends, word, "right")))

    names = list(map(str, chain(*lists)))
    classes = options.classes or _published_classes(names, target, options)
    numbers, classes = encode_labels(names, target, classes, locate)
    return np.split(converted(numbers, target, locate), ends[:-1]), replace(
        options, classes=classes
    )


def _published_classes(
    names: Sequence[str], target: Field, options: DataOptions
) -> list[str] | None:
    """A model that was trained on these labels already has them in an order of its own."""
    known = settings_beside(options.tokenizer, "config.json").get("id2label") or {}
    classes = [str(known.get(str(number))) for number in range(len(known))]
    fits = len(classes) == len(target.valid or classes) and set(names) <= set(classes)
    return classes if fits else None


def _lists(records: Records, key: str, option: str, kind: object) -> list[list[str]]:
    values = records.values(key, option)
    for row, value in enumerate(values):
        if not (value and isinstance(value, list) and all(isinstance(x, kind) for x in value)):  # type: ignore[arg-type]
            raise OrtgradError(
                f"{quoted(key)} in {records.locate(row)} is {quoted(value)}. Give a list with an "
                "entry for each word."
            )
    return values
