"""A model's chat template, run in a process of its own."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gradient_builders.errors import OrtgradError
from ortgrad.data.chat import marks
from ortgrad.data.chat.marks import Message, Piece
from ortgrad.data.reading import require

_SECONDS = 10.0  # for one rendering, which takes a real template about a millisecond


class Chat(NamedTuple):
    messages: list[Message]
    taught: list[int]
    """The assistant's turns that the loss covers."""
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


class TemplateError(OrtgradError):
    """The template fails on a conversation. The message is only the reason."""


class ChatTemplate:
    """Renders marked chats in the process of `sandbox.py`, which ends with this object."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has "default", and may have "tool_use"."""
        require("jinja2", "text")
        self._variables = {"tools": None, "documents": None, **special_tokens}
        self._sources, self._unsent = sources, json.dumps(dict(sources)) + "\n"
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

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def whole(self, chat: Chat, is_prompt: bool) -> list[Piece] | str:
        """The text that the chat has without its marks, or the template's complaint."""
        marked, real = self._ask(chat, [(len(chat.messages), is_prompt)], unmarked_too=True)
        error = real.get("error", marked.get("error"))
        return marks.located(marked["text"], real["text"]) if error is None else error

    def beginnings(self, chat: Chat, cuts: Sequence[tuple[int, bool]]) -> list[list[Piece]]:
        """For each count of messages, with or without the generation prompt. Empty if it fails."""
        return [marks.pieces(x["text"]) if "text" in x else [] for x in self._ask(chat, cuts)]

    def _ask(
        self, chat: Chat, cuts: Sequence[tuple[int, bool]], unmarked_too: bool = False
    ) -> list[dict[str, str]]:
        name = "tool_use" if chat.variables.get("tools") else "default"
        name = name if name in self._sources else "default"
        one = json.dumps(
            self._variables | chat.variables | {"messages": chat.messages}, default=str
        )
        chats = [one, marks.removed(one)] if unmarked_too else [one]
        request = f'["{name}", [{",".join(chats)}], {json.dumps(cuts)}]\n'
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                self._process.stdin.write(self._unsent + request)
                self._process.stdin.flush()
                self._unsent = ""
                return [json.loads(self._process.stdout.readline()) for _ in chats for _ in cuts]
            except (BrokenPipeError, json.JSONDecodeError):
                raise TemplateError(
                    f"it was stopped (it may run for {_SECONDS:g} seconds)"
                ) from None
            except KeyboardInterrupt:  # or the next request would get this one's answer
                self._process.kill()
                raise


def _end(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
