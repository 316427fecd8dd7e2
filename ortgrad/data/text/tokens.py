"""Turning texts into tokens, cut as the model's own tokenizer would cut them."""

import logging
import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Array
from ortgrad.data.options import DataOptions
from ortgrad.guard import protect

_ENCODED_AT_ONCE = 1 << 18  # characters; a token takes a few hundred bytes until it is stored


class Tokens(NamedTuple):
    """One sequence."""

    ids: Array
    type_ids: Array
    prompt_length: int
    """How many of the first tokens are given, and not to be predicted."""
    ends: Array | None = None
    """Where in the text each token ends, or 0 for an added one. Kept only if it is asked for."""


class Encoder:
    """The tokenizer that the options name, with its way of cutting and padding."""

    def __init__(
        self,
        options: DataOptions,
        fixed_length: int | None,
        *,
        with_ends: bool = False,
        usual_length: int = 512,
    ) -> None:
        self._with_ends = with_ends
        self.tokenizer = tokenizer = load_tokenizer(options.tokenizer)
        truncation, padding = tokenizer.truncation or {}, tokenizer.padding or {}
        own_length = truncation.get("max_length", usual_length)
        self.length = length = options.max_length or fixed_length or own_length
        shortest = tokenizer.num_special_tokens_to_add(True) + 1
        if not shortest <= length <= (fixed_length or length):
            limit = f" and at most the model's {fixed_length}" if fixed_length else ""
            raise OrtgradError(f"max_length is {length}. Give at least {shortest}{limit}.")
        self.side = truncation.get("direction", "right")
        self._pair_strategy = truncation.get("strategy", "longest_first")
        pad_ids = [padding.get("pad_id"), *map(tokenizer.token_to_id, ("[PAD]", "<pad>"))]
        self.pad_id = next((pad_id for pad_id in pad_ids if pad_id is not None), 0)
        self.pads_left = padding.get("direction") == "left"
        tokenizer.no_padding()

    def encode(self, texts: Sequence[Sequence[str]]) -> list[Tokens]:
        """Each item is one text or a pair."""
        rows, cut = self.tokenize(texts)
        if cut:
            message = "%d of %d texts are cut to %d tokens (max_length), on the %s."
            logging.getLogger("ortgrad").warning(message, cut, len(rows), self.length, self.side)
        return rows

    def tokenize(
        self, texts: Sequence[Sequence[str]], *, completions: bool = False
    ) -> tuple[list[Tokens], int]:
        """Also counts the cut texts. With `completions`, a second text continues the first."""
        is_pair = len(texts[0]) == 2 and not completions
        strategy = self._pair_strategy if is_pair else "longest_first"
        room = self.length - self.tokenizer.num_special_tokens_to_add(is_pair)
        rows, cut = [], 0
        try:
            for chunk in _chunks(texts):
                self.tokenizer.no_truncation()
                parts = list(self._continued(chunk) if completions else self._separate(chunk))
                self.tokenizer.enable_truncation(
                    self.length, strategy=strategy, direction=self.side
                )
                for encodings, given in parts:
                    excess = max(sum(map(len, encodings)) - room, 0)
                    rows.append(self._finished(encodings, given - excess * (self.side == "left")))
                    cut += bool(excess)
        except Exception as error:  # the library raises nothing narrower
            raise OrtgradError(
                f"The tokenizer fails on the text: {quoted(error)}. Use the model's own tokenizer, "
                "and a max_length that it can cut to."
            ) from error
        return rows, cut

    def _bare(self, texts: Sequence[Any]) -> list[Any]:
        return list(self.tokenizer.encode_batch(texts, add_special_tokens=False))

    def _separate(self, chunk: Sequence[Sequence[str]]) -> Iterator[tuple[Sequence[Any], int]]:
        sides = [self._bare([texts[0] for texts in chunk])]
        if len(chunk[0]) == 2:  # after an empty text, so that it has a second text's type ids
            sides.append(self._bare([("", texts[1]) for texts in chunk]))
        return ((encodings, 0) for encodings in zip(*sides, strict=True))

    def _continued(self, chunk: Sequence[Sequence[str]]) -> Iterator[tuple[Sequence[Any], int]]:
        prompts = self._bare([prompt for prompt, _ in chunk])
        wholes = self._bare([prompt + completion for prompt, completion in chunk])
        for prompt, whole, (text, completion) in zip(prompts, wholes, chunk, strict=True):
            given = sum(takewhile(bool, map(operator.eq, prompt.ids, whole.ids)))
            # A last space belongs to the next word's token, but two words must not become one.
            if given < len(prompt) and not text[-1].isspace():
                whole, given = Encoding.merge([prompt, *self._bare([completion])]), len(prompt)
            yield [whole], given

    def _finished(self, encodings: Sequence[Any], given: int) -> Tokens:
        # The library keeps every piece that it cuts off, and of a pair every combination of two
        # pieces. Cutting twice leaves few. The longer text stays so, as it gets an odd token.
        shortest = min(map(len, encodings))
        for encoding in encodings:
            encoding.truncate(self.length + 1 + (len(encoding) > shortest), direction=self.side)
        whole = self.tokenizer.post_process(*encodings)
        ids, type_ids = np.array([whole.ids, whole.type_ids], np.int32)
        if given <= 0:
            ends = np.array(whole.offsets).reshape(-1, 2)[:, 1] if self._with_ends else None
            return Tokens(ids, type_ids, 0, ends)
        own = np.flatnonzero(np.logical_not(whole.special_tokens_mask))
        return Tokens(ids, type_ids, int(own[given]) if given < len(own) else len(ids))


def _chunks(texts: Sequence[Sequence[str]]) -> Iterator[Sequence[Sequence[str]]]:
    first = size = 0
    for end, item in enumerate(texts, start=1):
        size += sum(map(len, item)) + 1
        if size >= _ENCODED_AT_ONCE or end == len(texts):
            yield texts[first:end]
            first, size = end, 0


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        raise OrtgradError(
            "Text needs the tokenizer option. Give the model's tokenizer.json, or its name on "
            "the Hugging Face hub."
        )
    path = Path(name)
    protect(path, path / "tokenizer.json")
    try:
        if path.exists() or path.suffix == ".json" or path.is_absolute():
            return Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        return Tokenizer.from_pretrained(str(name))
    except Exception as error:  # the library raises nothing narrower
        raise OrtgradError(
            f"Cannot load the tokenizer {quoted(name)}: {quoted(error)}. Give a "
            "tokenizer.json, its folder, or a name on the Hugging Face hub."
        ) from error
