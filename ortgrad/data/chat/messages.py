"""Conversations as data sets spell them, made into what chat templates expect."""

import json
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.chat.template import Chat, Message

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_FORM = 'Give a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'
VARIABLE_KEYS = ("tools", "documents", "chat_template_kwargs")


def as_chat(prompt: Any, rest: Any, record: dict[str, Any], place: str) -> Chat:
    """The messages of `prompt` and then of `rest`, of which only the latter can be taught."""
    given, following = _messages(prompt, place), _messages(rest, place)
    taught = [
        turn
        for turn, message in enumerate(following, start=len(given))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    chat = Chat(given + following, taught, _variables(record, place))
    if not chat.messages:
        raise OrtgradError(f"There are no messages in {place}. Remove that line.")
    try:
        json.dumps(chat, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:  # half an emoji
        raise OrtgradError(
            f"A message in {place} is not valid text. Correct or remove that line."
        ) from error
    return chat


def _messages(value: Any, place: str) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise OrtgradError(f"The messages in {place} are {quoted(value)}. {_FORM}")
    return [_message(item, f"Message {n} in {place}") for n, item in enumerate(value, start=1)]


def _message(given: Message, subject: str) -> Message:
    # Parquet gives every message every key, and a template would write "None".
    named = ((key.lower(), value) for key, value in given.items() if value is not None)
    message = {_KEYS.get(key, key): value for key, value in named}
    if not isinstance(role := message.get("role"), str):
        raise OrtgradError(f"{subject} has no role. {_FORM}")
    role = role.strip().lower()
    message["role"] = _ROLES.get(role, role)
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise OrtgradError(
            f"{subject} has the content {quoted(content)}, which is not text. Correct or remove "
            "that line."
        )
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _variables(record: dict[str, Any], place: str) -> dict[str, Any]:
    found = {key: record[key] for key in VARIABLE_KEYS if record.get(key)}
    try:  # data sets keep these as JSON text, since they fit no one schema
        found = {k: json.loads(x) if isinstance(x, str) else x for k, x in found.items()}
        settings = dict(found.pop("chat_template_kwargs", {}))
    except (ValueError, TypeError, RecursionError) as error:
        raise OrtgradError(
            f"Cannot read the tools, documents or chat_template_kwargs in {place}: "
            f"{quoted(error)}. Give the first two as lists, and the last as an object."
        ) from error
    return {key: value for key, value in settings.items() if value is not None} | found
