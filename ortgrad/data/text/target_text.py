"""The text that a model is to write: a translation, a summary or a transcript."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array, Field, Locate, converted
from ortgrad.data.padding import stacked
from ortgrad.data.part import Part, Request
from ortgrad.data.reading import tidy
from ortgrad.data.sources.records import Records
from ortgrad.data.text.collation import Collator
from ortgrad.data.text.tokens import Encoder, Length, Tokens, byte_count, load_tokenizer
from ortgrad.graph.names import listing

DECODER_INPUTS = {"decoder_input_ids": "input_ids", "decoder_attention_mask": "attention_mask"}


def wants_text(fields: Sequence[Field]) -> bool:
    """Whether the model has a decoder, or its loss takes a sequence of tokens for each row."""
    return any(
        field.name in DECODER_INPUTS or (field.target and field.is_integer and _is_sequence(field))
        for field in fields
    )


def _is_sequence(field: Field) -> bool:
    return len(field.shape or ()) == 2 and field.size(1) != 1


class DecoderText(Part):
    """The target is the text's tokens. The decoder reads them one place later, after its start."""

    options = ("target", "max_target_length", "decoder_start")

    def __init__(self, key: str, request: Request) -> None:
        self.keys, self._text = [key], request.settings.text
        if self._text.target_problem:
            raise OrtgradError(self._text.target_problem)
        roles = {f: DECODER_INPUTS[f.name] for f in request.fields if f.name in DECODER_INPUTS}
        self._start = [*self._text.decoder_start] if roles else []
        if roles and not self._start:
            raise OrtgradError(
                "The decoder needs a token to start from, and no config.json of the model has a "
                'decoder_start_token_id. Give the token with decoder_start, such as "<pad>".'
            )
        self._target = request.target
        roles |= {self._target: "labels"} if self._target else {}
        self._collator = Collator(roles, self._text.pad_id)
        self._length = Length(self._text, self._collator.width, "max_target_length")
        self._encoder = Encoder(self._text, self._length)

    def parse(self, records: Records) -> list[str]:
        if not (self._target or records.mentions(self.keys[0])):  # the model is to write it
            return [""] * len(records)
        return records.texts(self.keys[0])

    def is_doubtful(self, value: Any) -> bool:
        return self._length.may_refuse(byte_count([value]) + len(self._start))

    def encode(self, values: Sequence[Any], locate: Locate) -> list[Tokens]:
        encoder, text, rows = self._encoder, self._text, []
        prefix = [*(encoder.prefix if text.target_prefix is None else text.target_prefix)]
        suffix = [*(encoder.suffix if text.target_suffix is None else text.target_suffix)]
        # Whisper's tokenizer puts the start first itself.
        prefix = prefix if prefix[: len(self._start)] == self._start else self._start + prefix
        shift = bool(self._start)
        room = max(self._length.most + shift - len(prefix) - len(suffix), 0)
        bodies = encoder.plain(values)
        self._length.check([len(prefix) + len(ids) + len(suffix) - shift for ids in bodies], locate)
        for ids in bodies:
            kept = ids[max(len(ids) - room, 0) :] if self._length.side == "left" else ids[:room]
            row = np.array(prefix + kept + suffix, np.int32)
            row = row if self._target or len(row) > shift else row.repeat(2)  # the start alone
            rows.append(Tokens(row[: len(row) - shift], row[shift:]))
        return self._collator.checked(rows, locate)

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        batch = self._collator([[tokens] for tokens in values])
        # As in shifting the padded labels, a shorter row's last token is read too.
        for row, tokens in zip(batch.get("decoder_input_ids", ()), values, strict=False):
            row[len(tokens.ids) : len(tokens.ids) + 1] = tokens.labels[-1]
        return batch


class Transcript(Part):
    """A transcript for CTC, which is never cut and gets no special tokens."""

    options = ("target",)

    def __init__(self, key: str, target: Field, request: Request) -> None:
        self.keys, self._target, text = [key], target, request.settings.text
        self._tokenizer = None if text.characters else load_tokenizer(text)
        self._ids, special = {**text.characters}, text.special_tokens
        if (space := special.get("word_delimiter_token", "|")) in self._ids:
            self._ids.setdefault(" ", self._ids[space])
        letters = "".join(token for token in self._ids if len(token) == 1)
        is_upper = text.upper_case or letters.isupper()
        self._case = str.upper if is_upper else str.lower if letters.islower() else str
        self._unknown: Counter[str] = Counter()

    def parse(self, records: Records) -> list[str]:
        """In the vocabulary's letter case, if it has only one."""
        return [self._case(tidy(text)) for text in records.texts(self.keys[0])]

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        for row, text in enumerate(values if self._ids else ()):
            unknown = [char for char in text if char not in self._ids]
            self._unknown.update(unknown)
            if spoken := [char for char in unknown if char.isalnum()]:
                raise OrtgradError(
                    f"The transcript in {locate(row)} has {listing(dict.fromkeys(spoken))}, which "
                    "the model's vocabulary lacks. Spell it with the letters that it has."
                )

    def settle(self) -> dict[str, Any]:
        if self._unknown:
            logging.getLogger("ortgrad").warning(
                "Leaving out %d punctuation marks that are not in the vocabulary: %s.",
                self._unknown.total(),
                listing([char for char, _ in self._unknown.most_common()], most=12),
            )
        return {}

    def encode(self, values: Sequence[Any], locate: Locate) -> list[Array]:
        if self._tokenizer:
            ids = [
                row.ids for row in self._tokenizer.encode_batch(values, add_special_tokens=False)
            ]
        else:
            kept = (tidy("".join(filter(self._ids.__contains__, text))) for text in values)
            ids = [[self._ids[char] for char in text] for text in kept]
        rows, target = [np.array(row, np.int64) for row in ids], self._target
        for index, row in enumerate(rows):
            converted(row, target, lambda _, index=index: locate(index))  # type: ignore[misc]
            if len(row) > (target.size(1) or len(row)):
                raise OrtgradError(
                    f"The text in {locate(index)} has {len(row)} tokens, but "
                    f"{quoted(target.name)} holds {target.size(1)}. Split that recording."
                )
        return rows

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        return {self._target.name: stacked(values, self._target)}
