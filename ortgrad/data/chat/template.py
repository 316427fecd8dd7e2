"""A model's chat template, and where in its text the assistant speaks."""

import json
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import require

Message = dict[str, Any]

_SECONDS = 10.0  # for one conversation, which takes a real template under a millisecond
_MARK = "\ue000answer\ue001"  # between private-use characters, which no template looks for


class Chat(NamedTuple):
    messages: list[Message]
    taught: list[int]
    """The assistant's turns that the loss covers."""
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


class TemplateError(OrtgradError):
    """The template fails on a conversation. The message is only the reason."""


class ChatTemplate:
    """Renders conversations in the process of `sandbox.py`, which ends with this object."""

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], added: Iterable[str]
    ) -> None:
        """`sources` has "default", and may have "tool_use". A turn may end with any of `added`."""
        require("jinja2", "text")
        self._sources = sources
        self._variables = {"tools": None, "documents": None, **special_tokens}
        tokens = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        self._end_of_turn = re.compile(rf"\s*(?:{tokens or '(?!)'})")
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandbox.py"), str(_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the trainer, which first ends its step
        )
        weakref.finalize(self, _end, self._process)

    def render(self, chat: Chat, *, generation_prompt: bool = False) -> str:
        own = {"messages": chat.messages, "add_generation_prompt": generation_prompt}
        request = [self._source(chat), self._variables | chat.variables | own]
        line = self._ask(json.dumps(request, default=str))
        if not line:
            raise TemplateError(f"it was stopped (it may run for {_SECONDS:g} seconds)")
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise TemplateError(quoted(answer["error"]))
        return answer["text"]

    def span(self, chat: Chat, text: str, turn: int) -> tuple[int, int]:
        """The characters of the chat's `text` that are a turn's content and end-of-turn token."""
        message = chat.messages[turn]
        only_calls = message.get("tool_calls") and not message["content"]
        if only_calls and "tool_calls" not in self._source(chat):
            raise TemplateError(f"it cannot write the tool calls that make up message {turn + 1}")
        return self._by_replacing(chat, text, turn) or self._by_stopping(chat, text, turn)

    def _source(self, chat: Chat) -> str:
        name = "tool_use" if chat.variables.get("tools") else "default"
        return self._sources.get(name, self._sources["default"])

    def _ask(self, request: str) -> str:
        """The answer's line, which is empty if the process has ended."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                print(request, file=self._process.stdin, flush=True)
                return self._process.stdout.readline()
            except BrokenPipeError:
                return ""
            except KeyboardInterrupt:  # or the next request would get this one's answer
                self._process.kill()
                raise

    def _by_replacing(self, chat: Chat, text: str, turn: int) -> tuple[int, int] | None:
        """What changes when the turn says something else.

        The conversation stays whole, since many templates write its last turns in another way.
        """
        messages = [*chat.messages]
        speaker = {key: value for key, value in messages[turn].items() if key in ("role", "name")}
        messages[turn] = speaker | {"content": _MARK}
        try:
            before, found, after = self.render(chat._replace(messages=messages)).partition(_MARK)
        except TemplateError:  # a tool's answer may need the call that was replaced
            return None
        start, end = len(before), len(text) - len(after)
        if not (found and start <= end and text.startswith(before) and text.endswith(after)):
            return None
        closing = self._end_of_turn.match(text, end)
        return start, closing.end() if closing else end

    def _by_stopping(self, chat: Chat, text: str, turn: int) -> tuple[int, int]:
        """What the turn adds to the generation prompt: for reasoning, and some calls of tools."""
        prompt = self.render(chat._replace(messages=chat.messages[:turn]), generation_prompt=True)
        answered = self.render(chat._replace(messages=chat.messages[: turn + 1])).rstrip()
        if (
            len(prompt) < len(answered)
            and answered.startswith(prompt)
            and text.startswith(answered)
        ):
            return len(prompt), len(answered)
        raise TemplateError(f"its text does not show where message {turn + 1} begins and ends")


def _end(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
