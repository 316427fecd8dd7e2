"""The examples of a causal language model: ready token ids, chats, completions and plain text."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.chat.encoder import ChatEncoder, Rendered
from ortgrad.data.chat.messages import VARIABLE_KEYS, as_chat
from ortgrad.data.chat.template import Chat, TemplateError
from ortgrad.data.fields import Array, Locate
from ortgrad.data.padding import IGNORED, ignored_label
from ortgrad.data.part import Part, Request
from ortgrad.data.reading import matches
from ortgrad.data.sources.records import Records
from ortgrad.data.text.collation import Collator, packed, token_roles
from ortgrad.data.text.keys import instruction_keys, is_chat, joined, text_keys
from ortgrad.data.text.tokens import Encoder, Length, Tokens, byte_count, load_tokenizer
from ortgrad.graph.names import listing

_CHAT_KEYS = ("messages", "conversations", "conversation", "prompt")
_MASK_KEYS = ("attention_mask", "completion_mask", "assistant_masks")
MOST_CHAT_CHARACTERS = 1 << 20  # a chat is tokenized whole, wherever it is cut
TEMPLATE_BYTES = 1024  # what a template is taken to add at most, in choosing the chats to try


def causal_part(records: Records, request: Request) -> Part:
    """The first form that the records show. Without a target, they are prompts to continue."""
    options, has_template = request.options, bool(request.settings.text.chat_templates)
    roles = token_roles(request.fields)
    key = records.key(
        options.columns or [*(f.name for f in roles if roles[f] == "input_ids"), "input_ids"]
    )
    if key and isinstance(value := records.examples[key], list) and not is_chat(value):
        return _Ids(records, key, request)
    prompt, answer = _named_keys(records, request)
    candidates = prompt[:1] or (*_CHAT_KEYS, *records.examples)
    key = next((key for key in candidates if is_chat(records.example(key))), None)
    if key and (has_template or prompt or not records.has("text")):
        answers = [*prompt[1:], answer, records.key(["completion"]) if key == "prompt" else None]
        return _Chats([key, *filter(None, answers)][:2], request)
    if not prompt and (prompt := instruction_keys(records)):
        answer = answer or records.key(("output", "response")) or "output"
    elif not prompt and records.mentions("prompt") and not records.has("text"):
        prompt, answer = ["prompt"], answer or "completion"
    elif not (prompt or records.mentions(*(prompt := text_keys(records, options.targets)))):
        prompt, answer = [answer] if answer else prompt, None  # the target is the only text
    if not (request.target or records.mentions(answer or "")):
        answer = None
    if prompt[0].lower() != "instruction":
        return _Texts(prompt, answer, request)
    if has_template:
        return _Instructions(prompt, answer, request)
    return _Texts(["system", *prompt], answer, request, joins=True)


def _named_keys(records: Records, request: Request) -> tuple[list[str], str | None]:
    """Those of the prompt and of the completion, as far as the user has given them."""
    columns, targets = [*(request.options.columns or ())], request.options.targets
    answer = records.key(targets)
    if targets and not answer and targets != [f.name for f in request.fields if f.target]:
        raise OrtgradError(
            f"target names {listing(targets)}, which the data lacks. Name the key of the "
            "completion, or leave out target."
        )
    prompt = [key for key in columns if not matches(key, targets)]
    return (prompt, answer) if prompt or not columns else (columns, None)


class _Causal(Part):
    """Pads on the right, or a model would learn to predict its first token from padding.

    Labels are not shifted.
    """

    options: Sequence[str] = (
        "columns",
        "target",
        "max_length",
        "causal_lm",
        "group_by_length",
        "packing",
    )

    def __init__(self, request: Request) -> None:
        self._text, self._target = request.settings.text, request.target
        roles = token_roles(request.fields) | ({self._target: "labels"} if self._target else {})
        self._collator = Collator(roles, self._text.pad_id, causal=True)
        self._length = Length(self._text, self._collator.width)
        self._packs = request.options.packing and self._target
        self._teaches = self._has_idle = False
        self._untried = 0  # of large data, most examples are not encoded on opening

    @abstractmethod
    def _sequences(self, values: Sequence[Any], locate: Locate) -> list[Tokens]: ...

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        self._untried += len(values)

    def encode(self, values: Sequence[Any], locate: Locate) -> list[Tokens]:
        rows = self._collator.checked(self._sequences(values, locate), locate)
        self._untried -= len(rows)
        if self._target:
            idle = [n for n, row in enumerate(rows) if (row.labels[1:] == IGNORED).all()]  # type: ignore[index]
            self._teaches |= len(idle) < len(rows)
            if idle and self._teaches and not self._has_idle:
                logging.getLogger("ortgrad").warning(
                    "%d of %d completions are empty or wholly cut off by max_length, and teach "
                    "nothing. The first is in %s.",
                    *(len(idle), len(rows), locate(idle[0])),
                )
            self._has_idle |= bool(idle)
        return rows

    def settle(self) -> dict[str, Any]:
        if self._has_idle and not (self._teaches or self._untried):
            raise OrtgradError(
                "There is nothing to learn: every answer is empty, or is cut off by max_length "
                f"({self._length.cut_at}). Raise max_length (--max-length), and check an example "
                "with preview."
            )
        return {}

    def length(self, value: Any) -> int:
        return len(value.ids)

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        length = self._length.cut_at or self._collator.width
        return self._collator(packed(values, length) if self._packs else [[x] for x in values])


def _refuse_bad_answers(records: Records) -> None:
    """Unpaired preference data marks the answers that a model should not give."""
    if not records.mentions("label"):
        return
    for row, label in enumerate(records.values("label", None)):
        if label is False or (isinstance(label, str) and label.strip().lower() == "false"):
            raise OrtgradError(
                f'The answer in {records.locate(row)} has the "label" false, and would be taught '
                "as a good one. Keep only the lines whose label is true."
            )


class _Texts(_Causal):
    """Plain text, a pair of texts, or a prompt of one or more keys and its completion."""

    options = (*_Causal.options, "add_eos")

    def __init__(
        self, prompt: Sequence[str], answer: str | None, request: Request, *, joins: bool = False
    ) -> None:
        super().__init__(request)
        self.keys, self._prompt, self._answer = [*prompt, *filter(None, [answer])], prompt, answer
        self._joins = joins or bool(answer and prompt[1:])
        if len(prompt) > 2 and not self._joins:
            raise OrtgradError(f"columns names {listing(prompt)}. Give the completion as target.")
        self._encoder, self._eos = Encoder(self._text, self._length), None
        if self._target and request.options.add_eos is not False:
            eos = self._text.special_tokens.get("eos_token", "")
            self._eos = self._encoder.tokenizer.token_to_id(eos)
            if request.options.add_eos and self._eos is None:
                raise OrtgradError(
                    "add_eos needs the end-of-sequence token, which no file beside the tokenizer "
                    "names. Give the folder that holds its tokenizer_config.json."
                )

    def parse(self, records: Records) -> list[Any]:
        columns = (
            [[f"{text}\n\n" for text in joined(records, self._prompt)]]
            if self._joins
            else [*map(records.texts, self._prompt)]
        )
        if self._answer:
            _refuse_bad_answers(records)
            columns.append(records.texts(self._answer))
        return list(zip(*columns, strict=True))

    def name(self, value: Any) -> str:
        return str(value[0])

    def is_doubtful(self, value: Any) -> bool:
        return self._length.may_refuse(byte_count(value))

    def _sequences(self, values: Sequence[Any], locate: Locate) -> list[Tokens]:
        start, rows = self._encoder.prefix, []
        for ids, labels, *_ in self._encoder.encode(values, locate, completions=bool(self._answer)):
            labels = ids if labels is None else labels
            has_room = len(ids) < self._length.most  # a text that was cut has not ended
            if start and ids[len(start) : 2 * len(start)].tolist() == start:  # it had its own
                ids, labels = ids[len(start) :], labels[len(start) :]
            if self._eos is not None and has_room and self._eos not in ids[-1:]:
                ids, labels = (np.append(x, np.int32(self._eos)) for x in (ids, labels))
            rows.append(Tokens(ids, labels))
        return rows


class _Chats(_Causal):
    """Messages, or a prompt's messages and a completion's."""

    options = (*_Causal.options, "chat_template", "stop_tokens")

    def __init__(self, keys: Sequence[str], request: Request) -> None:
        super().__init__(request)
        if not self._text.chat_templates:
            raise OrtgradError(
                f"{quoted(keys[0])} holds messages, but the model's files have no chat template. "
                "Give the folder that holds its tokenizer_config.json or chat_template.jinja as "
                "tokenizer, or a file as chat_template."
            )
        self._own, self.keys = keys, [*keys, *VARIABLE_KEYS]
        self._chats = ChatEncoder(load_tokenizer(self._text), self._text)
        self._given_stops = request.options.stop_tokens or ()
        self._tried: set[int] = set()

    def _messages(self, records: Records) -> list[tuple[Any, Any]]:
        """Those that are given, and those that follow."""
        *prompts, rests = (records.values(key, "columns") for key in self._own)
        return list(zip(prompts[0] if prompts else [[]] * len(rests), rests, strict=True))

    def parse(self, records: Records) -> list[Chat]:
        _refuse_bad_answers(records)
        pairs = enumerate(self._messages(records))
        return [as_chat(*pair, records[row], records.locate(row)) for row, pair in pairs]

    def name(self, value: Any) -> str | None:
        """The last question."""
        return next((x["content"] for x in value.messages[::-1] if x["role"] == "user"), None)

    def survey(self, values: Sequence[Any], locate: Locate) -> None:
        super().survey(values, locate)
        for row, chat in enumerate(values):
            if self._target and not chat.taught:
                raise OrtgradError(
                    f"The chat in {locate(row)} has no answer to learn from. Give one the role "
                    '"assistant", or remove that line.'
                )
            if _size(chat) > MOST_CHAT_CHARACTERS:
                raise OrtgradError(
                    f"The chat in {locate(row)} has over {MOST_CHAT_CHARACTERS} characters. "
                    "Split it."
                )

    def is_doubtful(self, value: Any) -> bool:
        # What a template refuses is mostly the order of the roles, so each order is tried.
        roles = hash(tuple((x["role"], *x) for x in value.messages))
        is_new = roles not in self._tried
        self._tried.add(roles)
        return is_new or self._length.may_refuse(len(str(value).encode()) + TEMPLATE_BYTES)

    def settle(self) -> dict[str, Any]:
        new = [token for token in self._chats.stop_tokens if token not in self._text.stop_tokens]
        return super().settle() | ({"stop_tokens": [*self._given_stops, *new]} if new else {})

    def _sequences(self, values: Sequence[Any], locate: Locate) -> list[Tokens]:
        rows = [
            Tokens(ids, np.where(counts, ids, IGNORED) if self._target else None)
            for ids, counts in self._chats.encode(self._rendered(values, locate))
        ]
        return self._length.cut(rows, locate)

    def _rendered(self, chats: Sequence[Chat], locate: Locate) -> Iterator[Rendered]:
        for row, chat in enumerate(chats):
            try:
                yield self._chats.taught(chat) if self._target else self._chats.prompt(chat)
            except TemplateError as error:
                raise OrtgradError(
                    f"The chat template fails on {locate(row)}: {error}. Correct that line, or "
                    "give another file as chat_template."
                ) from error


def _size(chat: Chat) -> int:
    return sum(len(str(message.get("content"))) for message in chat.messages)


class _Instructions(_Chats):
    """Alpaca's form, as the chat that the model will be served with."""

    def __init__(self, prompt: Sequence[str], answer: str | None, request: Request) -> None:
        super().__init__([*prompt, *filter(None, [answer]), "history"], request)
        self._prompt, self._answer = prompt, answer

    def _messages(self, records: Records) -> list[tuple[Any, Any]]:
        answers = records.texts(self._answer) if self._answer else [None] * len(records)
        rows = zip(
            records.values("history", None), joined(records, self._prompt), answers, strict=True
        )
        chats = []
        for row, (history, *last) in enumerate(rows):
            turns = (
                [*history, last]
                if isinstance(history, list)
                else [history, last]
                if history
                else [last]
            )
            if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
                raise OrtgradError(
                    f'"history" in {records.locate(row)} is {quoted(history)}. Give a list of '
                    "pairs of a question and its answer."
                )
            pairs = (
                pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True)
            )
            chats.append([{"role": role, "content": x} for role, x in pairs if x is not None])
        return [([], chat) for chat in chats]


class _Ids(_Causal):
    """Tokens that are ready, with labels or masks. Padding that they come with is taken off."""

    def __init__(self, records: Records, key: str, request: Request) -> None:
        super().__init__(request)
        named = [*request.options.targets, *([self._target.name] if self._target else [])]
        self._labels = records.key([*named, "labels", "label"]) or key
        self._masks = [*filter(records.mentions, _MASK_KEYS)]
        self.keys = [*dict.fromkeys([key, self._labels, *self._masks])]

    def parse(self, records: Records) -> list[Tokens]:
        ignored, rows = ignored_label(self._target) if self._target else IGNORED, []
        columns = (records.values(key, "columns") for key in self.keys)
        for row, values in enumerate(zip(*columns, strict=True)):
            place = records.locate(row)
            lists = {
                key: _integers(x, key, place) for key, x in zip(self.keys, values, strict=True)
            }
            if len({len(x) for x in lists.values()}) > 1:
                raise OrtgradError(
                    f"{listing(lists)} differ in length in {place}. Give each one value for every "
                    "token, with the labels not shifted."
                )
            ids, labels = lists[self.keys[0]], lists[self._labels]
            counts = (labels != ignored) & np.all([lists[key] for key in self._masks], axis=0)
            real = lists.get("attention_mask", np.ones_like(ids)) != 0
            rows.append(Tokens(ids[real], np.where(counts, labels, IGNORED)[real]))
        return rows

    def is_doubtful(self, value: Any) -> bool:
        return True

    def _sequences(self, values: Sequence[Any], locate: Locate) -> list[Tokens]:
        return self._length.cut(values, locate)


def _integers(value: Any, key: str, place: str) -> Array:
    if isinstance(value, list) and set(map(type, value)) <= {int, bool}:
        array = np.array(value)
        if np.abs(array.astype(float)).max(initial=0) < 2**31:
            return array.astype(np.int32)
    raise OrtgradError(
        f"{quoted(key)} in {place} is {quoted(value)}. Give a list of whole numbers, one for each "
        "token."
    )
