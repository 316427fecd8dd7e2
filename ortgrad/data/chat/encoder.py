"""Making tokens of a conversation, and marking those that the assistant must write."""

from typing import Any

import numpy as np

from ortgrad.data.chat.template import Chat, ChatTemplate
from ortgrad.data.fields import Array
from ortgrad.settings import TextSettings


class ChatEncoder:
    """Raises `TemplateError` for a conversation that the template cannot say.

    Attributes:
        stop_tokens: Those that have been taught to end a turn so far.
    """

    def __init__(self, tokenizer: Any, settings: TextSettings) -> None:
        """`tokenizer` neither truncates nor pads."""
        self._tokenizer, special = tokenizer, settings.special_tokens
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        ends = filter(str.strip, [*added, *special.values()])
        self._template = ChatTemplate(settings.chat_templates, special, ends)
        self.stop_tokens: list[str] = []

    def taught(self, chat: Chat) -> tuple[Array, Array]:
        """The ids, and whether each counts in the loss."""
        text = self._template.render(chat)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        counts = np.zeros(len(starts), bool)
        for turn in chat.taught:
            start, end = self._template.span(chat, text, turn)
            counts |= (ends > start) & (starts < end)
        return np.array(encoding.ids, np.int32), counts

    def prompt(self, chat: Chat) -> Array:
        """The ids for predicting: an unanswered chat ends with the generation prompt."""
        is_open = chat.messages[-1]["role"] != "assistant"
        text = self._template.render(chat, generation_prompt=is_open)
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
