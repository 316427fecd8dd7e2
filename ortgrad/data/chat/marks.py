"""Marks around each part of each message, which show whether and where a template writes it."""

import re
import secrets
from os.path import commonprefix
from typing import Any, NamedTuple

Message = dict[str, Any]

# Digits survive every filter and escape. These are random, so that no text can pose as a mark.
_SIGN = f"~{secrets.randbelow(10**12):012}"
_MARK = re.compile(rf"{_SIGN}(\d{{1,9}})[()]")
_MARKED = re.compile(rf"{_SIGN}(\d{{1,9}})\(([^~]*+(?:(?!{_SIGN})~[^~]*+)*+){_SIGN}\1\)")
THOUGHT = re.compile(r"(\s*<think>|)(.*?)(</think>\s*)(.*)", re.DOTALL)
_WORD = re.compile(r"\w+", re.ASCII)  # which no template escapes
END = -1


class Part(NamedTuple):
    turn: int
    kind: str
    """Its name in an error."""
    text: str
    """With its marks."""
    keys: tuple[str, ...] = ()
    """After a call's name, those of its arguments that hold no text to mark."""


class Piece(NamedTuple):
    """What the template writes itself, and then a part. The last piece has the part `END`."""

    gap: str
    part: int
    body: str


def marked(messages: list[Message]) -> tuple[list[Message], list[Part]]:
    parts: list[Part] = []

    def mark(value: Any, kind: str, keys: tuple[str, ...] = (), always: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: mark(x, kind) for key, x in value.items()}
        if isinstance(value, list):
            return [mark(x, kind) for x in value]
        if not (isinstance(value, str) and ((body := value.strip()) or always)):
            return value
        sign = f"{_SIGN}{len(parts)}"  # inside the white space, which templates often trim
        parts.append(Part(turn, kind, value.replace(body, f"{sign}({body}{sign})", 1), keys))
        return parts[-1].text

    def mark_call(call: Message) -> Message:
        given = call["function"]["arguments"]
        arguments = mark(given, "call's arguments")
        same = [k for k in given if given[k] == arguments[k]] if isinstance(given, dict) else []
        name = mark(
            call["function"]["name"], "call", tuple(filter(_WORD.fullmatch, map(str, same)))
        )
        return call | {"function": call["function"] | {"name": name, "arguments": arguments}}

    result = []
    for turn, given in enumerate(messages):  # noqa: B007
        message, content, thought = dict(given), given["content"], ""
        is_answer = given["role"] == "assistant"
        if is_answer and "</think>" in (content or "") and (found := THOUGHT.match(content)):
            thought, content = found[1] + mark(found[2], "reasoning") + found[3], found[4]
        if content is not None:  # an empty answer is found by its marks too
            always = is_answer and "tool_calls" not in given
            message["content"] = thought + mark(content, "text", always=always)
        for key, kind in ("reasoning", "reasoning"), ("tool_responses", "tool's result"):
            if key in given:
                message[key] = mark(given[key], kind)
        if "tool_calls" in given:
            message["tool_calls"] = [*map(mark_call, given["tool_calls"])]
        result.append(message)
    return result, parts


def removed(text: str) -> str:
    return _MARK.sub("", text) if _SIGN in text else text


def parts_in(value: Any) -> list[int]:
    return [*map(int, _MARK.findall(str(value)))]


def pieces(text: str) -> list[Piece]:
    """A part that has lost a mark was cut, and one that comes again is only quoted."""
    split, gap = [*_MARKED.split(text), str(END), ""], ""
    found: dict[int, Piece] = {}
    for before, part, body in zip(split[::3], map(int, split[1::3]), split[2::3], strict=True):
        gap += removed(before)
        if part in found:
            gap += body
        else:
            found[part], gap = Piece(gap, part, body), ""
    return [*found.values()]


def shared_length(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071


def located(marked_text: str, text: str) -> list[Piece]:
    """The pieces of `text`, whose gaps may differ where a template looks at how a part begins."""
    found, end = [], 0
    for gap, part, body in pieces(marked_text)[:-1]:
        if not body:
            gap = gap[: shared_length(gap, text[end : end + len(gap)])]
        # A short part also occurs by chance, so look for it with what stands before it.
        for size in [len(gap)] if text.startswith(gap + body, end) else [16, 4, 1, 0]:
            before = gap[max(len(gap) - size, 0) :]
            if (at := text.find(before + body, end)) >= 0:
                found.append(Piece(text[end : at + len(before)], part, body))
                end = at + len(before + body)
                break
    return [*found, Piece(text[end:], END, "")]


def grafted(whole: list[Piece], other: list[Piece], wanted: set[int]) -> list[Piece]:
    """`whole`, with each stretch of `other` that has a wanted part between two parts of both."""
    start, before = 0, None
    for end, piece in enumerate(other[:-1], start=1):
        order = [None, *(x.part for x in whole)]
        if piece.part in order:
            at, stretch = order.index(piece.part), other[start:end]
            if order[at - 1] == before and any(x.part in wanted for x in stretch[:-1]):
                whole = [*whole[: at - 1], *stretch, *whole[at:]]
            start, before = end, piece.part
    return whole
