"""Getting a template to say every part of a chat."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from gradient_builders.errors import quoted
from ortgrad.data.chat import marks
from ortgrad.data.chat.marks import Message, Part, Piece
from ortgrad.data.chat.messages import REASONING_KEYS
from ortgrad.data.chat.spellings import as_parts, as_text, spellings
from ortgrad.data.chat.template import Chat, ChatTemplate, TemplateError

THINK = ("<think>\n", "\n</think>\n\n")
QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
_THINKING = {"enable_thinking": True, "thinking": True}
_ARGUMENTS = {"key": "value"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "K"}}}
_TOOL = {"name": "f", "description": "F", "parameters": _SCHEMA | {"required": ["key"]}}
_PRINTED_PART = re.compile(r"""type["']: ?["'](text|thinking)["'], ?["']\1["']""")
_TAGS = re.compile(r"([<[][^<[]*[]>]\w*\s*)\ue000(\s*[<[][^<[]*?[]>]\s*)")


class Said(NamedTuple):
    chat: Chat
    """As the template was given it, with marks."""
    parts: list[Part]
    pieces: list[Piece]
    thought: Part | None = None
    """The last answer's reasoning, if the template leaves it out."""

    @property
    def text(self) -> str:
        return "".join([gap + body for gap, _, body in self.pieces])


class Reasoning(NamedTuple):
    """How a template takes reasoning. Without a key, it takes it inline."""

    key: str | None = None
    tags: tuple[str, ...] = THINK
    reads_inline: bool = True


class Speaker:
    """Probes the template once for what it gets wrong in silence, and respells for the rest."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def say(self, chat: Chat, is_prompt: bool = False) -> Said:
        given = [self._with_readable_calls(x) if "tool_calls" in x else x for x in chat.messages]
        messages, parts = marks.marked(given)
        for n, message in enumerate(messages):
            if message["role"] == "developer" and not self._template.mentions("developer"):
                message["role"] = "system"
            elif "reasoning" in message or "</think>" in (message["content"] or ""):
                messages[n] = _with_reasoning(message, self.reasoning)
        try:
            return self._search(chat._replace(messages=messages), parts, is_prompt)
        except TemplateError as error:
            if any("tool_calls" in x for x in messages) and not self.probe(self.calling()):
                raise TemplateError(f"it cannot write the tool calls ({error})") from None
            raise

    def calling(self, content: str | None = "", arguments: Any = None) -> Message:
        """A turn with a call, for probing."""
        function = {"name": "f", "arguments": arguments or self._arguments(_ARGUMENTS)}
        call = {"type": "function", "function": function}
        return ANSWER | {"content": content, "tool_calls": [call]}

    def probe(self, *given: Message, how: Reasoning | None = None) -> Said | None:
        """What the template makes of a question and these messages, if it can say them."""
        messages, parts = marks.marked([QUESTION, *given])
        variables: dict[str, Any] = dict(_THINKING if how else {})
        if "tool_calls" in given[0]:
            variables["tools"] = [{"type": "function", "function": _TOOL}]
        with suppress(TemplateError):
            messages = [_with_reasoning(x, how) if how else x for x in messages]
            return self._search(Chat(messages, [1], variables), parts, is_prompt=False)
        return None

    def _search(self, chat: Chat, parts: list[Part], is_prompt: bool) -> Said:
        # Templates drop the reasoning of earlier turns on purpose, as they do in serving.
        last = chat.taught[-1] if chat.taught and not is_prompt else None
        needed = {n for n, x in enumerate(parts) if x.kind != "reasoning" or x.turn == last}
        error, fewest, may_think = "", None, self._template.mentions("thinking")
        for spelled in spellings(chat):
            pieces = self._template.whole(spelled, is_prompt)
            if isinstance(pieces, str):
                error = error or pieces
                continue
            if _is_garbled(spelled, pieces):
                continue
            missing = _missing(needed, parts, pieces)
            if may_think and any(parts[n].kind == "reasoning" for n in missing):
                thinking = spelled._replace(variables=_THINKING | spelled.variables)
                if not isinstance(other := self._template.whole(thinking, is_prompt), str):
                    spelled, pieces, missing = thinking, other, _missing(needed, parts, other)
            count = len(parts) + 1
            while 0 < len(missing) < count:
                count, pieces = len(missing), self._restored(spelled, pieces, missing)
                missing = _missing(needed, parts, pieces)
            lost = [parts[n] for n in sorted(missing)]
            if [part.kind for part in lost] in ([], ["reasoning"]):
                return Said(spelled, parts, pieces, *lost)
            fewest = min(fewest or lost, lost, key=len)
        if fewest is None:
            raise TemplateError(quoted(error))
        part = min(fewest, key=lambda x: (x.turn, x.kind == "reasoning", x.kind != "call"))
        message = f"message {part.turn + 1} ({quoted(chat.messages[part.turn]['role'])})"
        raise TemplateError(f"it leaves out the {part.kind} of {message}")

    def _restored(self, chat: Chat, pieces: list[Piece], missing: set[int]) -> list[Piece]:
        """Some parts are written only in a prompt, or only while their turn is the last."""
        turns = [*enumerate(chat.messages)]
        cuts = [(n, True) for n, x in turns if x["role"] == "assistant"][-1:]
        cuts += [(n + 1, False) for n, x in turns if min(missing) in marks.parts_in(x)][:1]
        for other in self._template.beginnings(chat, cuts):
            pieces = marks.grafted(pieces, other, missing)
        return pieces

    def _with_readable_calls(self, message: Message) -> Message:
        if message["content"] is None and not self._takes_null:
            message = message | {"content": ""}
        calls = [x | {"function": dict(x["function"])} for x in message["tool_calls"]]
        for call in calls:
            call["function"]["arguments"] = self._arguments(call["function"]["arguments"])
        return message | {"tool_calls": calls}

    @cached_property
    def _takes_null(self) -> bool:
        null, empty = (self._text(self.calling(content)) for content in (None, ""))
        return bool(null) and all(null.count(x) <= empty.count(x) for x in ("None", "null"))

    @cached_property
    def _arguments(self) -> Any:
        """What makes a call's arguments such that they are neither quoted nor Python's."""
        text = as_text(_ARGUMENTS)
        of_object, of_text = (self._text(self.calling("", x)) for x in (_ARGUMENTS, text))
        if text in of_text and (not of_object or repr(_ARGUMENTS) in of_object):
            return as_text
        return (lambda arguments: arguments) if of_object == of_text else _as_object

    @cached_property
    def reasoning(self) -> Reasoning:
        keys = [*filter(self._template.mentions, REASONING_KEYS), "content"]
        for turn, key in ((turn, key) for turn in (ANSWER, self.calling()) for key in keys):
            said = self.probe(turn | {"reasoning": "\ue000"}, how=(how := Reasoning(key)))
            if said and not said.thought:
                inline = self._text(turn | {"content": "R".join(THINK) + turn["content"]}, how)
                is_same = inline.count("</think>") == said.text.count("</think>") > 0
                tags = _TAGS.search(said.text)
                return Reasoning(key, tags.groups() if tags else THINK, is_same)
        # Inline, it would follow the template's own tags. Under an unread key it is put back.
        return Reasoning("reasoning" if "<think>" in self._text(ANSWER) else None)

    def _text(self, message: Message, how: Reasoning | None = None) -> str:
        return said.text if (said := self.probe(message, how=how)) else ""


def _with_reasoning(given: Message, how: Reasoning) -> Message:
    message = dict(given)
    thought, content = message.pop("reasoning", ""), message["content"] or ""
    found = content.lstrip().startswith("<think>") and marks.THOUGHT.match(content)
    if found and not (thought or how.reads_inline) and message["role"] == "assistant":
        thought, content = found[2].strip(), found[4]
        message["content"] = content
    if not thought.strip():
        return message
    if how.key == "content":
        part = {"type": "thinking", "thinking": thought}
        return message | {"content": [part, *as_parts(content)]}
    if how.key:
        return message | {how.key: thought}
    return message | {"content": thought.strip().join(THINK) + content}


def _is_garbled(chat: Chat, pieces: list[Piece]) -> bool:
    """Whether the template took a respelling without complaint, and without understanding it."""
    tools = chat.variables.get("tools")
    if isinstance(tools, str) and not any(tools in piece.gap for piece in pieces):
        return True
    has_parts = any(isinstance(message["content"], list) for message in chat.messages)
    return has_parts and any(_PRINTED_PART.search(piece.gap) for piece in pieces)


def _missing(needed: set[int], parts: list[Part], pieces: list[Piece]) -> set[int]:
    missing = needed.difference([piece.part for piece in pieces])
    for n, piece in enumerate(pieces[:-1]):
        for key in parts[piece.part].keys if piece.part in needed else ():
            word = re.compile(rf"(?<!\w){re.escape(key)}(?!\w)")
            if not any(word.search(later.gap) for later in pieces[n:]):
                missing.add(piece.part)
    return missing


def _as_object(given: Any) -> Any:
    arguments = given
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some data sets encode them twice
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict | None):
        raise TemplateError(f"it needs a call's arguments as a JSON object, not {quoted(given)}")
    return arguments or {}
