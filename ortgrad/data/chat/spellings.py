"""Other ways to spell a chat, for templates that cannot say it as it is."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from ortgrad.data.chat.marks import Message
from ortgrad.data.chat.template import Chat

Spelling = Callable[[Chat], Chat]


def spellings(chat: Chat) -> Iterator[Chat]:
    """The chat itself, and then its respellings, those with the fewest changes first."""
    yield chat
    useful = [spell for spell in _SPELLINGS if spell(chat) != chat]
    for count in range(1, _MOST_CHANGES + 1):
        for chosen in itertools.combinations(useful, count):
            spelled = chat
            for spell in chosen:
                spelled = spell(spelled)
            yield spelled


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _each(key: str, change: Callable[[Message], Message]) -> Spelling:
    """Changes the messages that have `key`, or that have it as their role."""
    return lambda chat: chat._replace(
        messages=[change(x) if key in x or key == x["role"] else x for x in chat.messages]
    )


def _tools(change: Callable[[Any], Any]) -> Spelling:
    return lambda chat: chat._replace(
        variables={k: change(x) if k == "tools" else x for k, x in chat.variables.items()}
    )


def _nested(tool: Any) -> Any:
    is_flat = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_flat else tool


def _system_in_question(chat: Chat, kept: int) -> Chat:
    """Puts each system text, after the first `kept` messages, before the question that follows."""
    messages: list[Message] = []
    for message in chat.messages:
        if (
            len(messages) > kept
            and message["role"] in ("system", "user")
            and messages[-1]["role"] == "system"
        ):
            message = message | {"content": f"{messages.pop()['content']}\n\n{message['content']}"}
        messages.append(message)
    return chat._replace(messages=messages)


def _numbered(layout: str) -> Spelling:
    """Gives each call an id of this layout, and each result the id and the name of its call."""

    def spell(chat: Chat) -> Chat:
        messages, numbers = [], itertools.count()
        waiting: list[tuple[Any, Message]] = []
        for message in chat.messages:
            if given := message.get("tool_calls"):
                ids = [layout.format(next(numbers), call["function"]["name"]) for call in given]
                calls = [
                    {"type": "function", **x, "id": n} for x, n in zip(given, ids, strict=True)
                ]
                waiting = [(x.get("id"), call) for x, call in zip(given, calls, strict=True)]
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and waiting:
                old, wanted = [x for x, _ in waiting], message.get("tool_call_id")
                _, call = waiting.pop(old.index(wanted) if wanted in old else 0)
                message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
            messages.append(message)
        return chat._replace(messages=messages)

    return spell


def _one_call_a_turn(chat: Chat) -> Chat:
    """Parallel calls take turns with their results, if each has one."""
    messages = [*chat.messages]
    for n in reversed(range(len(messages))):
        calls = messages[n].get("tool_calls", [])
        results = messages[n + 1 : n + 1 + len(calls)]
        if len(calls) > 1 and [x["role"] for x in results] == ["tool"] * len(calls):
            by_id = {result.get("tool_call_id"): result for result in results}
            if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
                results = [by_id[call.get("id")] for call in calls]
            turns = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            turns[0] = messages[n] | {"tool_calls": calls[:1]}
            messages[n : n + 1 + len(calls)] = itertools.chain(*zip(turns, results, strict=True))
    return chat._replace(messages=messages)


_MOST_CHANGES = 3
_SPELLINGS: list[Spelling] = [
    _each("developer", lambda x: x | {"role": "system"}),
    _each("tool_calls", lambda x: x | {"content": x["content"] or None}),
    _each("tool_calls", lambda x: x | {"content": x["content"] or ""}),
    _numbered("call{0:05}"),  # Mistral's have nine characters
    _numbered("functions.{1}:{0}"),  # Kimi's alone name the function
    _tools(lambda tools: [*map(_nested, tools)]),
    _tools(as_text),
    lambda chat: chat._replace(variables={"tools": [], **chat.variables}),
    _one_call_a_turn,
    _each("tool_calls", lambda x: {"tool_plan": x["content"], **x} if x["content"] else x),
    _each("tool", lambda x: x | {"role": "function"}),
    _each("tool", lambda x: x | {"role": "observation"}),
    lambda chat: _system_in_question(chat, kept=1),
    lambda chat: _system_in_question(chat, kept=0),
    _each("content", lambda x: x | {"content": as_parts(x["content"])}),
]
