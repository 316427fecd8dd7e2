"""The text that a model is to write: a translation, a summary or a transcript."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.dataset import Rows
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.model_files import file_beside, settings_beside
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import stacked
from ortgrad.data.reading import tidy
from ortgrad.data.sources.records import Records
from ortgrad.data.text.tokens import Encoder, load_tokenizer
from ortgrad.graph.names import listing

DECODER_IDS = "decoder_input_ids"
DECODER_INPUTS: dict[str, Callable[[Array], Array]] = {
    DECODER_IDS: lambda row: row[:-1],
    "decoder_attention_mask": lambda row: np.ones_like(row[:-1]),
}


def wants_text(fields: Sequence[Field]) -> bool:
    """Whether the model has a decoder, or its loss takes a sequence of tokens for each row."""
    return any(
        field.name == DECODER_IDS or (field.target and field.is_integer and _is_sequence(field))
        for field in fields
    )


def _is_sequence(field: Field) -> bool:
    return len(field.shape or ()) == 2 and field.size(1) != 1


def for_decoder(records: Records, key: str, fields: Sequence[Field], options: DataOptions) -> Rows:
    """The target is the text's tokens. The decoder reads them one place later, after its start."""
    roles = {field: DECODER_INPUTS[field.name] for field in fields if field.name in DECODER_INPUTS}
    has_start = bool(roles)
    roles |= {field: lambda row: row[int(has_start) :] for field in fields if field.target}
    width = next(filter(None, (field.size(1) for field in roles)), None)
    encoder = Encoder(replace(options, max_length=options.max_target_length), width)
    rows = [tokens.ids for tokens in encoder.encode([(text,) for text in records.texts(key)])]
    if has_start:
        rows = _started(rows, options)
    return _rows(rows, roles, records.locate, options, encoder.pad_id)


def _started(rows: Sequence[Array], options: DataOptions) -> list[Array]:
    if options.decoder_start is not None:
        tokenizer = load_tokenizer(options.tokenizer)
        tokenizer.no_padding()
        start = tokenizer.encode(options.decoder_start, add_special_tokens=False).ids
        own_start = tokenizer.encode("a").special_tokens_mask.index(0)
        return [np.concatenate([start, row[own_start:]]) for row in rows]
    start = settings_beside(options.tokenizer, "config.json").get("decoder_start_token_id")
    if not isinstance(start, int):
        raise OrtgradError(
            "The decoder needs a token to start from, and no config.json beside the tokenizer has "
            'a decoder_start_token_id. Give the token with decoder_start, such as "<pad>".'
        )
    return [row if row[:1].tolist() == [start] else np.insert(row, 0, start) for row in rows]


def for_alignment(records: Records, key: str, target: Field, options: DataOptions) -> Rows:
    """A transcript for CTC, which is never cut and gets no special tokens."""
    texts = list(map(tidy, records.texts(key)))
    vocabulary = settings_beside(options.tokenizer, "vocab.json")
    if vocabulary and not file_beside(options.tokenizer, "tokenizer.json"):
        ids = _spelled(texts, vocabulary)
    else:
        tokenizer = load_tokenizer(options.tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        ids = [row.ids for row in tokenizer.encode_batch(texts, add_special_tokens=False)]
    rows = [np.array(row, np.int64) for row in ids]
    return _rows(rows, {target: lambda row: row}, records.locate, options, 0)


def _spelled(texts: Sequence[str], vocabulary: dict[str, int]) -> list[list[int]]:
    """One token for each character, in the vocabulary's letter case, with `|` between words."""
    letters = "".join(token for token in vocabulary if len(token) == 1)
    if letters.isupper() or letters.islower():
        texts = [text.upper() if letters.isupper() else text.lower() for text in texts]
    ids = {" ": vocabulary["|"], **vocabulary} if "|" in vocabulary else vocabulary
    if unknown := Counter(char for text in texts for char in text if char not in ids):
        logging.getLogger("ortgrad").warning(
            "Leaving out %d characters of the transcripts, which are not in the vocabulary: %s.",
            unknown.total(),
            listing([char for char, _ in unknown.most_common()], most=12),
        )
    kept = (tidy("".join(filter(ids.__contains__, text))) for text in texts)
    return [[ids[char] for char in text] for text in kept]


def _rows(
    rows: Sequence[Array],
    roles: dict[Field, Callable[[Array], Array]],
    locate: Locate,
    options: DataOptions,
    pad_id: int,
) -> Rows:
    for index, row in enumerate(rows):
        for field, part in roles.items():
            tokens = converted(part(row), field, lambda _, index=index: locate(index))  # type: ignore[misc]
            if len(tokens) > (field.size(1) or len(tokens)):
                raise OrtgradError(
                    f"The text in {locate(index)} has {len(tokens)} tokens, but "
                    f"{quoted(field.name)} holds {field.size(1)}. Lower max_target_length."
                )

    def take(indices: Array) -> dict[str, Array]:
        return {
            field.name: stacked(
                [part(rows[index]) for index in indices],
                field,
                pad_id if field.name == DECODER_IDS else None,
            )
            for field, part in roles.items()
        }

    return Rows(take, np.arange(len(rows)), options, in_memory=True)
