"""The forms that an example may have, and making tokens and labels of each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.chat.encoder import ChatEncoder
from ortgrad.data.chat.messages import VARIABLE_KEYS, as_chat
from ortgrad.data.chat.template import Chat, TemplateError
from ortgrad.data.fields import Array, Field
from ortgrad.data.language.folder import TokenizerFolder
from ortgrad.data.options import DataOptions
from ortgrad.data.padding import IGNORED, ignored_label
from ortgrad.data.reading import matches
from ortgrad.data.sources.decoding import read_text
from ortgrad.data.sources.records import Records
from ortgrad.data.text.keys import completion_key, report_unused, with_text_keys
from ortgrad.data.text.tokens import Encoder
from ortgrad.graph.names import listing
from ortgrad.settings import Settings, with_options

_CHAT_KEYS = ("messages", "conversations", "conversation")
_MASK_KEYS = ("completion_mask", "assistant_masks")
_CHAT_MAX_LENGTH = 1024


class Example(NamedTuple):
    """One sequence. Its labels are not shifted, and are `IGNORED` where a token does not count."""

    ids: Array
    labels: Array


class Raw(NamedTuple):
    """An example that is checked, but not yet tokenized."""

    value: Any
    place: str


class RecordFormat(ABC):
    """How the records of one data set are read."""

    options: DataOptions
    """With the keys that were found."""
    length: int | None
    """The most tokens that an example keeps."""
    pad_id = 0

    @abstractmethod
    def parse(self, records: Records) -> list[Any]:
        """Each record's value. This is cheap enough to check all of a large data set first."""

    @abstractmethod
    def encode(self, items: Sequence[Raw]) -> tuple[list[Example], int]:
        """The examples, and how many of them were cut."""


def form_of(
    records: Records, ids: Field, target: Field | None, options: DataOptions
) -> RecordFormat:
    """The form that the records show. Without a `target`, they are prompts to be continued."""
    lists = [key for key, value in records.examples.items() if isinstance(value, list)]
    wanted = options.columns or (ids.name, "input_ids", *_CHAT_KEYS, "prompt", *lists)
    for key in (key for key in wanted if matches(key, lists)):
        first = next(iter(records.examples[lists[matches(key, lists)[0]]]), None)
        is_named = options.columns or key in (ids.name, "input_ids")
        if is_named and not isinstance(first, dict):
            return _Ids(records, key, ids, target, options)
        if (
            is_named
            or key in _CHAT_KEYS
            or (isinstance(first, dict) and first.keys() & {"role", "from"})
        ):
            form = _Chats(records, key, ids, target, options)
            if form.sources or options.columns or not records.has("text"):
                return form
    return _Texts(records, ids, target, options)


class _Texts(RecordFormat):
    """Plain text, or a prompt and its completion."""

    def __init__(
        self, records: Records, ids: Field, target: Field | None, options: DataOptions
    ) -> None:
        self.options = options = with_text_keys(records, options)
        self._completion = completion_key(records, options)
        self._encoder = encoder = Encoder(options, ids.size(1))
        self.length, self.pad_id = encoder.length, encoder.pad_id
        self._eos = None
        if target and options.add_eos is not False:
            special = TokenizerFolder(options.tokenizer).special_tokens(encoder.tokenizer)
            self._eos = encoder.tokenizer.token_to_id(special.get("eos_token", ""))
            if options.add_eos and self._eos is None:
                raise OrtgradError(
                    "add_eos needs the end-of-sequence token, which no file beside the tokenizer "
                    "names. Give the folder that holds its tokenizer_config.json."
                )

    def parse(self, records: Records) -> list[Any]:
        keys = [*(self.options.columns or ()), *filter(None, [self._completion])]
        return list(zip(*map(records.texts, keys), strict=True))

    def encode(self, items: Sequence[Raw]) -> tuple[list[Example], int]:
        texts = [item.value for item in items]
        rows, cut = self._encoder.tokenize(texts, completions=self._completion is not None)
        examples = []
        for ids, _, prompt_length, _ in rows:
            has_room = len(ids) < self._encoder.length  # a text that was cut has not ended
            if self._eos is not None and has_room and self._eos not in ids[-1:]:
                ids = np.append(ids, np.int32(self._eos))
            examples.append(
                Example(ids, np.where(np.arange(len(ids)) < prompt_length, IGNORED, ids))
            )
        return examples, cut


class _Chats(RecordFormat):
    """Messages, or a prompt's messages and a completion's."""

    def __init__(
        self, records: Records, key: str, ids: Field, target: Field | None, options: DataOptions
    ) -> None:
        self.options, self._is_prompt = options, target is None
        others = [*(options.columns or ())[1:], *options.targets]
        others += ["completion"] if key == "prompt" else []
        self._keys = [key, *[other for other in others if records.mentions(other)][:1]]
        self._encoder = encoder = Encoder(options, ids.size(1), usual_length=_CHAT_MAX_LENGTH)
        self.length, self.pad_id = encoder.length, encoder.pad_id
        encoder.tokenizer.no_truncation()
        self._tried: set[int] = set()
        self._folder = TokenizerFolder(options.tokenizer)
        self.sources = self._folder.chat_templates()
        if options.chat_template is not None:
            self.sources = {"default": read_text(Path(options.chat_template))}
        if self.sources and options.columns is None:
            report_unused(records, self._keys, VARIABLE_KEYS)

    @cached_property
    def _chats(self) -> ChatEncoder:
        text = with_options(Settings(), vars(self.options)).text
        special = self._folder.special_tokens(self._encoder.tokenizer)
        text = replace(text, chat_templates=self.sources, special_tokens=special)
        return ChatEncoder(self._encoder.tokenizer, text)

    def parse(self, records: Records) -> list[Any]:
        if not self.sources:
            raise OrtgradError(
                f"{quoted(self._keys[0])} holds messages, but there is no chat template beside "
                f"the tokenizer {quoted(self.options.tokenizer)}. Give the folder that holds its "
                "tokenizer_config.json or chat_template.jinja, or a file as chat_template."
            )
        *prompts, rests = (records.values(key, "columns") for key in self._keys)
        chats = [
            as_chat(prompts[0][row] if prompts else [], rest, records[row], records.locate(row))
            for row, rest in enumerate(rests)
        ]
        for row, chat in enumerate(chats):
            if not (chat.taught or self._is_prompt):
                raise OrtgradError(
                    f"The chat in {records.locate(row)} has no answer to learn from. Give one the "
                    'role "assistant", or remove that line.'
                )
            # What a template refuses is mostly the order of the roles, so try each order early.
            roles = hash(tuple((x["role"], *x) for x in chat.messages))
            if roles not in self._tried:
                self._tried.add(roles)
                self.encode([Raw(chat, records.locate(row))])
        return chats

    def encode(self, items: Sequence[Raw]) -> tuple[list[Example], int]:
        examples, cut = [], 0
        for chat, place in items:
            try:
                ids, labels = self._whole(chat)
            except TemplateError as error:
                raise OrtgradError(
                    f"The chat template fails on {place}: {error}. Correct that line, or give "
                    "another file as chat_template."
                ) from error
            length = self._encoder.length
            kept = slice(-length, None) if self._encoder.side == "left" else slice(length)
            examples.append(Example(ids[kept].copy(), labels[kept].copy()))
            cut += len(ids) > length
        return examples, cut

    def _whole(self, chat: Chat) -> Example:
        if self._is_prompt:
            return Example(ids := self._chats.prompt(chat), np.full_like(ids, IGNORED))
        ids, counts = self._chats.taught(chat)
        return Example(ids, np.where(counts, ids, IGNORED))


class _Ids(RecordFormat):
    """Tokens that are ready, with labels or masks. Padding that they come with is taken off."""

    def __init__(
        self, records: Records, key: str, ids: Field, target: Field | None, options: DataOptions
    ) -> None:
        self.options, width = options, ids.size(1)
        self.length = options.max_length or width
        if width and self.length and self.length > width:
            raise OrtgradError(f"max_length is {self.length}. Give at most the model's {width}.")
        named = [*options.targets, *([target.name] if target else []), "labels", "label"]
        self._ignored = ignored_label(target) if target else IGNORED
        self._key, self._label_keys = key, [*filter(records.mentions, named)][:1]
        self._mask_keys = [*filter(records.mentions, ("attention_mask", *_MASK_KEYS))]
        if options.columns is None:
            report_unused(records, [key, *self._label_keys, *self._mask_keys])

    def parse(self, records: Records) -> list[Any]:
        keys = [self._key, *self._label_keys, *self._mask_keys]
        examples = []
        for row, values in enumerate(
            zip(*(records.values(k, "columns") for k in keys), strict=True)
        ):
            place = records.locate(row)
            lists = {key: _integers(x, key, place) for key, x in zip(keys, values, strict=True)}
            if len({len(x) for x in lists.values()}) > 1:
                raise OrtgradError(
                    f"{listing(lists)} differ in length in {place}. Give each one value for every "
                    "token, with the labels not shifted."
                )
            ids = lists[self._key]
            labels = lists[self._label_keys[0]] if self._label_keys else ids
            counts = (labels != self._ignored) & np.all([lists[k] for k in self._mask_keys], axis=0)
            real = lists.get("attention_mask", np.ones_like(ids)) != 0
            examples.append(Example(ids[real], np.where(counts, labels, IGNORED)[real]))
        return examples

    def encode(self, items: Sequence[Raw]) -> tuple[list[Example], int]:
        whole: list[Example] = [item.value for item in items]
        kept = [Example(ids[: self.length], labels[: self.length]) for ids, labels in whole]
        return kept, sum(len(a.ids) < len(b.ids) for a, b in zip(kept, whole, strict=True))


def _integers(value: Any, key: str, place: str) -> Array:
    if isinstance(value, list) and set(map(type, value)) <= {int, bool}:
        array = np.array(value)
        if np.abs(array.astype(float)).max(initial=0) < 2**31:
            return array.astype(np.int32)
    raise OrtgradError(
        f"{quoted(key)} in {place} is {quoted(value)}. Give a list of whole numbers, one for each "
        "token."
    )
