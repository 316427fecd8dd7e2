"""From prompts to tokens, and from tokens to text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.chat.encoder import ChatEncoder
from ortgrad.data.chat.messages import as_chat
from ortgrad.data.chat.speaker import ANSWER, QUESTION
from ortgrad.data.chat.template import Chat, TemplateError
from ortgrad.data.text.tokens import Encoder, Length
from ortgrad.generation.constraints import Constraints
from ortgrad.settings import Settings

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_FORM = 'Give a text, or a list of messages such as [{"role": "user", "content": "..."}].'


class Codec:
    """A model's tokenizer, chat template and stop tokens."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._text = settings, settings.text

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._text, Length(self._text, None))

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._encoder.tokenizer, self._text)

    @cached_property
    def constraints(self) -> Constraints:
        """Text also stops at the token with which training ends an answer."""
        constraints, stops = Constraints.of(self.settings.files), [*self._text.stop_tokens]
        if self._text.definition is None:
            return constraints
        if self._text.chat_templates:
            with suppress(TemplateError):  # the template is then refused for a chat
                self._chats.taught(Chat([QUESTION, ANSWER], [1], {}))
            stops += self._chats.stop_tokens
        ids = map(self._encoder.tokenizer.token_to_id, stops)
        return constraints.stopping_at([id_ for id_ in ids if id_ is not None])

    @property
    def decoder_start(self) -> list[int]:
        """With the tokens that name a language or a task, as in training."""
        text = self._text
        if text.target_problem:
            raise OrtgradError(text.target_problem)
        if not (start := [*text.decoder_start]):
            raise OrtgradError(
                "The decoder needs a token to start from, and no config.json of the model has a "
                'decoder_start_token_id. Give the token with decoder_start, such as "<pad>".'
            )
        prefix = [*(text.target_prefix or ())]
        return prefix if prefix[: len(start)] == start else start + prefix

    def encode(self, prompts: Any) -> list[list[int]]:
        """One text, one list of messages and one record each count as a list of one."""
        if not isinstance(prompts, Iterable) or isinstance(prompts, str | Mapping):
            prompts = [prompts]
        given = list(prompts)
        if given and all(isinstance(x, Mapping) and "role" in x for x in given):
            given = [given]
        return [self.prompt(x, f"prompt {number}") for number, x in enumerate(given, 1)]

    def prompt(self, prompt: Any, place: str) -> list[int]:
        record = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        said = record.get("prompt", record.get("messages"))
        if isinstance(said, str):
            ids, start = self._ids(said, place), self._encoder.prefix
            return ids if ids[: len(start)] == start else start + ids
        if not isinstance(said, list | tuple):
            raise OrtgradError(f"The {place} is {quoted(prompt)}. {_FORM}")
        chat = as_chat([*said], [], record, place)
        if chat.messages[-1]["role"] == "assistant":
            raise OrtgradError(
                f"The chat in {place} ends with the assistant's answer. Leave that message out."
            )
        if not self._text.chat_templates:
            raise OrtgradError(
                f"The {place} holds messages, but the model's files have no chat template. Give a "
                "text, or a file as chat_template."
            )
        try:
            return self._ids(self._chats.prompt(chat).text, place)
        except TemplateError as error:
            raise OrtgradError(
                f"The chat template fails on {place}: {error}. Correct the messages, or give "
                "another file as chat_template."
            ) from error

    def _ids(self, text: str, place: str) -> list[int]:
        tokenizer = self._encoder.tokenizer
        try:
            return list(tokenizer.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # the library raises nothing narrower
            raise OrtgradError(
                f"The tokenizer fails on {place}: {quoted(error)}. Give valid Unicode text."
            ) from error

    def as_served(self, prompt: list[int]) -> list[int]:
        """For a prompt that was tokenized with its answer, which can split its last white space."""
        tokenizer = self._encoder.tokenizer
        count = len([*takewhile(lambda x: tokenizer.decode([x]).isspace(), reversed(prompt))])
        if count < 2:
            return prompt
        ids = self._ids(space := tokenizer.decode(prompt[-count:]), "a prompt")
        return prompt[:-count] + ids if tokenizer.decode(ids) == space else prompt

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens, and without the stop token at the end."""
        ends = len(tokens) and tokens[-1] in self.constraints.eos_token_id
        return str(self._encoder.tokenizer.decode([*tokens[: len(tokens) - bool(ends)]]))

    def spell(self, tokens: Sequence[int]) -> str:
        """The text of CTC's tokens. Without a vocabulary, their numbers."""
        if self._text.definition is not None:
            return str(self._encoder.tokenizer.decode(tokens))
        if not self._letters:
            return " ".join(map(str, tokens))
        return " ".join("".join(self._letters.get(token, "") for token in tokens).split())

    @cached_property
    def _letters(self) -> dict[int, str]:
        spelled = {number: " " if x == "|" else x for x, number in self._text.characters.items()}
        special = self._text.special_tokens
        silent = {*special.values()} - {special.get("unk_token")}
        letters = spelled or dict(enumerate(self.settings.classes or ()))
        return {number: "" if x in silent else x for number, x in letters.items()}

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of `decode` as it grows, in whole characters."""
        so_far, shown = [], ""
        for token in tokens:
            so_far.append(token)
            text = self.decode(so_far).rstrip(_UNFINISHED)
            if len(text) > len(shown) and text.startswith(shown):
                yield text[len(shown) :]
                shown = text
        if rest := self.decode(so_far)[len(shown) :]:
            yield rest
