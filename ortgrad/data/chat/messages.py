"""Conversations as data sets spell them, made into one form."""

import json
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.chat.marks import Message
from ortgrad.data.chat.template import Chat

VARIABLE_KEYS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_KEYS = {"from": "role", "value": "content"} | dict.fromkeys(REASONING_KEYS, "reasoning")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
# The value with which each key switches a turn off.
_OFF = {"weight": 0, "train": 0, "training": 0, "loss": 0, "loss_mask": 0, "mask": 1, "masked": 1}
_FORM = 'Give a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


def as_chat(prompt: Any, rest: Any, record: dict[str, Any], place: str) -> Chat:
    """The messages of `prompt` and then of `rest`, of which only the latter can be taught.

    A message has a `role` and a `content`, which is text or, beside `tool_calls`, may be None. It
    may have `reasoning`. Calls are nested as OpenAI's are, with their arguments as they came.
    """
    for value in prompt, rest:
        if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise OrtgradError(f"The messages in {place} are {quoted(value)}. {_FORM}")
    if not (given := prompt + rest):
        raise OrtgradError(f"There are no messages in {place}. Remove that line.")
    # Arrow gives all objects of a column the same keys, so a padded question has null calls too.
    is_padded = any(None in x.values() for x in given) and all(
        x.keys() == side[0].keys() for side in (prompt, rest) for x in side
    )
    subject = "The tools, documents or chat_template_kwargs"
    try:
        variables, messages, taught = _variables(record, is_padded), [], []
        subject = "The system text"
        if system := record.get("system"):
            messages.append(_message({"role": "system", "content": system}, is_padded))
        for n, item in enumerate(given):
            subject = f"Message {n + 1}"
            message = _message(item, is_padded)
            if n == 0 and messages and message["role"] == "system":  # it is in both places
                texts = dict.fromkeys([messages.pop()["content"], message["content"]])
                message["content"] = "\n\n".join(texts)
            if message["role"] == "assistant" and _is_on(message) and n >= len(prompt):
                taught.append(len(messages))
            messages.append(message)
        subject = "A message"
        json.dumps([messages, variables], ensure_ascii=False, default=str).encode()
    except (ValueError, TypeError, RecursionError) as error:
        reason = "it is not valid text" if isinstance(error, UnicodeError) else error
        raise OrtgradError(
            f"{subject} in {place} cannot be read: {reason}. Correct or remove that line."
        ) from error
    return Chat(messages, taught, variables)


def _message(given: Message, is_padded: bool) -> Message:
    message: Message = {}
    for key, value in given.items():
        key = _KEYS.get(key := str(key).lower(), key)
        if value is not None and not message.get(key):  # a template would write "None"
            message[key] = value
    if not isinstance(role := message.get("role"), str):
        raise ValueError('it has no role, such as "user" or "assistant"')
    role, content = role.strip().lower(), message.get("content")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in ("function_call", "tool_call"):  # ShareGPT's, which may begin with a thought
        thought, tag, rest = str(content).partition("</think>")
        role, calls, content = "assistant", content, ""
        if thought.lstrip().startswith("<think>"):
            calls, content = rest, thought + tag
    message["role"] = role = _ROLES.get(role, role)
    if calls := _decoded(calls):
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, is_padded) for call in calls]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        if thought := "".join(part.get("thinking") or "" for part in content):
            message["reasoning"] = thought
        content = "".join(part.get("text") or "" for part in content)
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(_unpadded(content, is_padded), ensure_ascii=False)
    elif content is None and not calls and message.keys() & {"reasoning", "tool_responses"}:
        content = ""
    if not (isinstance(content, str) or (content is None and calls)):
        raise ValueError(f"its content {quoted(content)} is not text")
    if not isinstance(message.get("reasoning", ""), str):
        raise ValueError(f"its reasoning {quoted(message['reasoning'])} is not text")
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return isinstance(part.get("thinking" if part.get("type") == "thinking" else "text"), str)


def _call(given: Any, is_padded: bool) -> Message:
    call = _unpadded(_decoded(given), is_padded)
    if isinstance(call, dict) and call.get("function") is None:
        call = {"type": "function", "id": call.get("id"), "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
        raise ValueError(f"its call {quoted(given)} has no name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    call = call | {"function": {"name": name, "arguments": arguments}}
    return {key: value for key, value in call.items() if value is not None}


def _is_on(message: Message) -> bool:
    switches = {key: message[key] for key in message if key in _OFF}
    for key, value in switches.items():
        if value not in (0, 1):
            raise ValueError(f"its {key} is {quoted(value)}, and can only be 0, 1, true or false")
    return all(value != _OFF[key] for key, value in switches.items())


def _variables(record: dict[str, Any], is_padded: bool) -> dict[str, Any]:
    found = {k: _decoded(_unpadded(record[k], is_padded)) for k in VARIABLE_KEYS[1:] if k in record}
    settings = dict(found.pop("chat_template_kwargs", None) or {})
    if (functions := found.pop("functions", None)) and not found.get("tools"):
        found["tools"] = [{"type": "function", "function": function} for function in functions]
    for key, values in found.items():
        if values:
            values = values if isinstance(values, list) else [values]
            settings[key] = [*map(_decoded, values)] if key == "tools" else values
    return {key: value for key, value in settings.items() if value is not None}


def _decoded(value: Any) -> Any:
    """Data sets keep as JSON text what fits no one schema."""
    return json.loads(value.strip() or "null") if isinstance(value, str) else value


def _unpadded(value: Any, is_padded: bool, parent: str = "") -> Any:
    """Without Arrow's nulls. Among a schema's properties, a null can be nothing else."""
    if isinstance(value, list):
        return [_unpadded(item, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    keeps_nulls = not is_padded and parent != "properties"
    return {k: _unpadded(x, is_padded, k) for k, x in value.items() if keeps_nulls or x is not None}
