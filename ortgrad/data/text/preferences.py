"""Preference data in TRL's forms: a chosen and a rejected answer, as texts or as messages."""

import json
import logging
import math
from collections.abc import Sequence
from itertools import takewhile
from numbers import Real
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.batch import fixed_batch_size
from ortgrad.data.chat.encoder import ChatEncoder
from ortgrad.data.chat.messages import VARIABLE_KEYS, as_chat
from ortgrad.data.chat.template import Chat, TemplateError
from ortgrad.data.fields import Array, Locate
from ortgrad.data.padding import IGNORED
from ortgrad.data.part import Part, Request
from ortgrad.data.sources.records import Records, is_empty
from ortgrad.data.text.causal import MOST_CHAT_CHARACTERS, TEMPLATE_BYTES
from ortgrad.data.text.collation import Collator, token_roles
from ortgrad.data.text.keys import is_chat, text_keys
from ortgrad.data.text.tokens import Length, Tokens, load_tokenizer
from ortgrad.graph.names import listing

_PROMPTS = "prompt", "question", "instruction", "conversations", "input"
_ANSWERS = "chosen", "rejected"


class _Example(NamedTuple):
    prompt: str | Chat | None
    wholes: Sequence[str | Chat]  # the prompt with each answer
    margin: float = 0.0

    @property
    def size(self) -> int:
        """Of the longer answer with its prompt, in bytes."""
        return max(len(json.dumps(whole, default=str)) for whole in self.wholes)


class _Encoded(NamedTuple):
    rows: list[Tokens]  # none, if the example is left out
    margin: float


def has_preferences(records: Records) -> bool:
    return records.mentions(*_ANSWERS)


class Preferences(Part):
    """A row for each answer, padded on the right. A reward model also scores single texts.

    For a language model the answers' tokens are the labels. A reward model's target is the margin.
    """

    options = ("columns", "max_length", "causal_lm", "group_by_length", "add_eos", "chat_template")

    def __init__(self, records: Records, request: Request) -> None:
        text, options = request.settings.text, request.options
        self._target, self._is_causal = request.target, options.causal_lm
        self._prompt, self._answers = _keys(records, request)
        self.rows, self._most_rows = len(self._answers), fixed_batch_size(request.fields)
        self._margin = None if self._is_causal else records.key(["margin"])
        self.keys = [*filter(None, [self._prompt, *self._answers, self._margin])]
        self._has_chats = any(_is_messages(records.example(key)) for key in self.keys)
        if self._has_chats and not text.chat_templates:
            raise OrtgradError(
                "The data holds messages, but the model's files have no chat template. Give a "
                "file as chat_template, or the prompts and answers as texts."
            )
        self.keys += VARIABLE_KEYS if self._has_chats else ()
        labels = {self._target: "labels"} if self._target and self._is_causal else {}
        self._collator = Collator(token_roles(request.fields) | labels, text.pad_id, causal=True)
        self._length = Length(text, self._collator.width)
        self._length.side = "right"
        self._tokenizer = load_tokenizer(text)
        self._chats = ChatEncoder(self._tokenizer, text) if self._has_chats else None
        self._bos, eos = (text.special_tokens.get(name, "") for name in ("bos_token", "eos_token"))
        self._eos = "" if options.add_eos is False else eos
        if options.add_eos and not eos:
            raise OrtgradError(
                "add_eos needs the end-of-sequence token, which no file beside the tokenizer "
                "names. Give the folder that holds its tokenizer_config.json."
            )
        self._count = self._dropped = 0

    def parse(self, records: Records) -> list[_Example]:
        read = (lambda key: records.values(key, "columns")) if self._has_chats else records.texts
        prompts = read(self._prompt) if self._prompt else [None] * len(records)
        margins = records.values(self._margin, None) if self._margin else [0] * len(records)
        examples = []
        for row, (prompt, *answers) in enumerate(
            zip(prompts, *map(read, self._answers), strict=True)
        ):
            place = records.locate(row)
            if self._has_chats:
                example = _of_messages(prompt, answers, records[row], place)
            else:
                example = _of_texts(prompt, answers, self._eos)
            examples.append(example._replace(margin=_as_margin(margins[row], place)))
        return examples

    def name(self, value: Any) -> str | None:
        whole = value.wholes[0]
        return whole.removesuffix(self._eos) if self.rows == 1 and isinstance(whole, str) else None

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        self._count += len(values)
        for row in (row for row, x in enumerate(values) if x.size > MOST_CHAT_CHARACTERS):
            raise OrtgradError(
                f"The example in {locate(row)} has over {MOST_CHAT_CHARACTERS} characters. "
                "Shorten it."
            )

    def is_doubtful(self, value: Any) -> bool:
        return bool(value.size + TEMPLATE_BYTES * self._has_chats + 8 > self._length.most)

    def encode(self, values: Sequence[Any], locate: Locate) -> list[_Encoded]:
        def of_row(row: int) -> str:
            return locate(row // self.rows)

        wholes = self._ids([x for value in values for x in value.wholes], of_row, is_prompt=False)
        groups = [wholes[first : first + self.rows] for first in range(0, len(wholes), self.rows)]
        most = self._length.cut_at if self._target else None
        if self._is_causal:
            prompts = self._ids([value.prompt for value in values], locate, is_prompt=True)
            starts = [
                min(_shared(p, x) for x in own) for p, own in zip(prompts, groups, strict=True)
            ]
            fits = [start < (most or math.inf) for start in starts]
            rows = [_labelled(x, n) for n, own in zip(starts, groups, strict=True) for x in own]
        else:
            fits = [max(map(len, own)) <= (most or math.inf) for own in groups]
            rows = [Tokens(np.array(ids, np.int32)) for ids in wholes]
        kept = [row for row in range(len(rows)) if fits[row // self.rows]]

        def of_kept(index: int) -> str:
            return of_row(kept[index])

        cut = self._length.cut([rows[row] for row in kept], of_kept)
        checked = iter(self._collator.checked(cut, of_kept))
        self._dropped += fits.count(False)
        return [
            _Encoded([next(checked) for _ in range(self.rows * does_fit)], value.margin)
            for value, does_fit in zip(values, fits, strict=True)
        ]

    def is_left_out(self, value: Any) -> bool:
        return not value.rows

    def settle(self) -> dict[str, Any]:
        reason = "their prompt alone fills" if self._is_causal else "they are longer than"
        message = (
            f"{self._dropped} of {self._count} pairs are left out, since {reason} max_length "
            f"({self._length.cut_at})."
        )
        if self._dropped == self._count:
            raise OrtgradError(f"{message} Raise max_length (--max-length).")
        if self._dropped:
            logging.getLogger("ortgrad").warning("%s", message)
        return {}

    def length(self, value: Any) -> int:
        return max(len(tokens.ids) for tokens in value.rows)

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        if self.rows > 1 and (most := self._most_rows) and len(values) * self.rows > most:
            raise OrtgradError(
                f"The model was exported for {most} rows, and each pair makes two. Use a batch "
                f"size of {most // 2}, or export a dynamic batch axis."
            )
        batch = self._collator([[tokens] for value in values for tokens in value.rows])
        if self._target and not self._is_causal:
            margins = np.array([value.margin for value in values], self._target.dtype)
            batch[self._target.name] = margins.repeat(self.rows)
        return batch

    def _ids(self, items: Sequence[Any], locate: Locate, *, is_prompt: bool) -> list[list[int]]:
        """A template writes the special tokens itself, and so has a text that starts with one."""
        ids = []
        for row, item in enumerate(items):
            try:
                text = self._chats.text(item, is_prompt) if self._chats and item else item or ""
            except TemplateError as error:
                raise OrtgradError(
                    f"The chat template fails on {locate(row)}: {error}. Correct that line, or "
                    "give another file as chat_template."
                ) from error
            is_bare = not (self._chats or (self._bos and text.startswith(self._bos)))
            ids.append(self._tokenizer.encode(text, add_special_tokens=is_bare).ids)
        return ids


def _keys(records: Records, request: Request) -> tuple[str | None, Sequence[str]]:
    """The key of the prompt, if there is one, and those of the answers."""
    columns = [*(request.options.columns or ())]
    if not request.target and not (len(columns) > 1 or has_preferences(records)):  # to be scored
        if answer := records.mentions("prompt") and records.key(["completion"]):
            return "prompt", [answer]
        chats = [key for key, value in records.examples.items() if is_chat(value)]
        return None, (columns or chats or text_keys(records, ()))[:1]
    if len(columns) in (2, 3):
        return columns[0] if len(columns) == 3 else None, columns[-2:]
    if columns or not has_preferences(records):
        raise OrtgradError(
            'Preference data has the keys "chosen" and "rejected", and perhaps "prompt", but this '
            f"has {listing(columns or records.examples)}. Name the two or three with columns, in "
            "the order prompt, chosen, rejected, or choose another loss (--loss)."
        )
    return records.key([key for key in _PROMPTS if not is_empty(records.example(key))]), _ANSWERS


def _of_texts(prompt: str | None, answers: Sequence[str], eos: str) -> _Example:
    wholes = [(prompt or "") + x + ("" if x.endswith(eos) else eos) for x in answers]
    if prompt is None:  # what both begin with. A last space belongs to the next word
        length = _implicit_length(answers)
        parts = len({x[length : length + 1] for x in answers}) > 1
        prompt = answers[0][:length].removesuffix(" " * parts)
    return _Example(prompt, wholes)


def _of_messages(prompt: Any, given: Sequence[Any], record: Any, place: str) -> _Example:
    answers = [_as_messages(answer, "assistant") for answer in given]
    if not all(map(is_chat, answers)):
        raise OrtgradError(f"An answer in {place} is empty, or no list of messages. Correct it.")
    turns = [] if is_empty(prompt) else _as_messages(prompt, "user")
    first = as_chat([], answers[0], {}, place).messages[0]
    # Many data sets have the prompt as a text, and again at the start of both answers.
    is_repeated = isinstance(prompt, str) and first["role"] != "assistant"
    if not turns or is_repeated or all(x[: len(turns)] == turns for x in answers):
        length = _implicit_length(answers) if is_repeated or not turns else len(turns)
        turns, answers = answers[0][:length], [x[length:] for x in answers]
    wholes = [as_chat(turns, answer, record, place) for answer in answers]
    return _Example(as_chat(turns, [], record, place) if turns else None, wholes)


def _is_messages(value: Any) -> bool:
    return is_chat(value) or is_chat([value])


def _as_messages(value: Any, role: str) -> Any:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [value] if isinstance(value, dict) else value


def _implicit_length(answers: Sequence[Sequence[Any]]) -> int:
    """Of the prompt that both begin with. It leaves each answer something."""
    return max(min(_shared(answers[0], answers[-1]), *(len(x) - 1 for x in answers)), 0)


def _shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, a, b)))


def _labelled(tokens: Sequence[int], start: int) -> Tokens:
    ids = np.array(tokens, np.int32)
    return Tokens(ids, np.where(np.arange(len(ids)) < start, IGNORED, ids))


def _as_margin(value: Any, place: str) -> float:
    try:
        if isinstance(value, Real | str | None) and math.isfinite(margin := float(value or 0)):
            return margin
    except (ValueError, OverflowError):
        pass
    raise OrtgradError(f'"margin" in {place} is {quoted(value)}. Give a number.')
